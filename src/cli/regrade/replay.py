"""Making a logged rollout an episode again, and scoring it."""

import asyncio
import copy
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ...core.concurrency import call_user_code, gather_or_cancel
from ...core.errors import RunError, UserError
from ...core.plugins import describe_error
from ...core.records import Message, Problem, Score
from ...core.seeds import derive_seed
from ...data.problems import Catalog, ProblemSet
from ...model.chat.template import Tools
from ...model.chat.turns import Turn
from ...model.tokenizer import ChatTokenizer
from ...orchestrator.batches.examples import turns_in
from ...orchestrator.clients.connection import NoRoom
from ...orchestrator.environments.agent import AgentEnvironment
from ...orchestrator.environments.base import Environment, Episode
from ...orchestrator.environments.players import has_turns
from ...orchestrator.environments.qa import QAEnvironment, attempt_of
from ...orchestrator.environments.task import Task
from ...orchestrator.rewards.functions import GraderError
from ...orchestrator.rewards.rubric import Rubric
from ...orchestrator.rollouts.sampler import NoReward, read_verdict
from ..logged import LoggedGroup, LoggedRollout


@dataclass(frozen=True, slots=True)
class Skipped:
    """The rollout cannot be scored again."""

    why: str


@dataclass(frozen=True, slots=True)
class Failed:
    """The new reward gave it no score."""

    message: str


Outcome = Score | Skipped | Failed


@dataclass(frozen=True, slots=True)
class Regraded:
    old: LoggedRollout
    new: Outcome

    @property
    def reward(self) -> float | None:
        return self.new.reward if isinstance(self.new, Score) else None


@dataclass(frozen=True, slots=True)
class RegradedGroup:
    logged: LoggedGroup
    problem: Problem | None
    rollouts: Sequence[Regraded]


class Finder:
    """Finds a logged group's problem. Correcting a row that has no id changes its id, but not its prompt."""

    def __init__(self, problems: ProblemSet | None) -> None:
        self._catalog = None if problems is None else Catalog(problems)

    def find(self, group: LoggedGroup) -> Problem | None:
        if self._catalog is None:
            return None
        row = group.rollouts[0].row
        with suppress(KeyError):
            problem = self._catalog.problem(self._catalog.index.row(group.problem_id))
            if problem.prompt == row.get("prompt"):
                return problem
        at = self._by_prompt.get(derive_seed(repr((row.get("environment"), row.get("prompt")))))
        return None if at is None else self._catalog.problem(at)

    @cached_property
    def _by_prompt(self) -> dict[int, int | None]:
        """None for a prompt that several rows have."""
        rows: dict[int, int | None] = {}
        for at, problem in enumerate(
            map(self._catalog.problem, range(len(self._catalog))) if self._catalog else ()
        ):
            key = derive_seed(repr((problem.environment, problem.prompt)))
            rows[key] = None if key in rows else at
        return rows


class Regrader:
    """`rubric` takes the place of the score of every environment that is not made from a table."""

    def __init__(
        self, task: Task, rubric: Rubric | None, tokenizer: ChatTokenizer, *, seed: int, timeout: float
    ) -> None:
        self._task, self._rubric, self._tokenizer = task, rubric, tokenizer
        self._seed, self._timeout = seed, timeout
        self._train, self._held_out = Finder(task.train), Finder(task.held_out)

    async def regrade(self, group: LoggedGroup) -> RegradedGroup:
        problem = (self._held_out if group.draw is None else self._train).find(group)
        if problem is None:
            gone = Skipped("whose problem is no longer in the data")
            return RegradedGroup(group, None, [Regraded(each, gone) for each in group.rollouts])
        played = await gather_or_cancel(self._play(group, at, problem) for at in range(len(group.rollouts)))
        episodes = [each for each in played if isinstance(each, Episode)]
        scores = iter(await self._score(self._task.environment(problem), episodes) if episodes else ())
        outcomes = (next(scores) if isinstance(each, Episode) else each for each in played)
        return RegradedGroup(
            group, problem, [Regraded(*each) for each in zip(group.rollouts, outcomes, strict=True)]
        )

    async def _play(self, group: LoggedGroup, index: int, problem: Problem) -> Episode | Outcome:
        logged, environment = group.rollouts[index], self._task.environment(problem)
        if _failed_before_grading(logged):
            return Skipped("that failed before they were graded")
        if "agent_raised" in logged.scores and logged.reward is not None:
            return Score(logged.reward, logged.scores)
        if isinstance(environment, AgentEnvironment) and self._rubric is None:
            raise UserError(
                "This environment grades an agent as it runs. To grade its answers, give --reward."
            )
        is_training = group.draw is not None
        names = (group.draw,) if is_training else ("eval", group.problem_id)
        rng = random.Random(derive_seed(derive_seed(self._seed, *names, index), "episode"))
        episode = Episode(
            copy.deepcopy(problem), rng=rng, step=group.step - is_training, is_training=is_training
        )
        said = logged.messages or [{"role": "assistant", "content": logged.completion}]
        if not logged.messages and has_turns(environment):
            said = turns_in(logged.completion)
        try:
            async with asyncio.timeout(self._timeout):
                if logged.branches:
                    self._fill(episode, logged, list(logged.branches[0].messages))
                elif self._rubric or isinstance(environment, QAEnvironment):
                    self._fill(episode, logged, [*await self._opening(episode), *said])
                elif not await self._replay(episode, logged, said):
                    return Skipped("to which the environment now replies differently")
        except RunError:
            raise
        except Exception as error:
            return Failed(describe_error(error))
        return episode

    async def _opening(self, episode: Episode) -> list[Message]:
        async def stop(tools: Tools) -> bool:
            raise NoRoom

        with suppress(NoRoom):
            await self._task.player(episode.problem).play_episode(episode, stop)
        return episode.messages

    def _fill(self, episode: Episode, logged: LoggedRollout, messages: list[Message]) -> None:
        """A reward function sees only the conversation, so no tool has to run again."""
        said = [each["content"] for each in messages if each["role"] == "assistant"]
        turn = (
            logged.last_turn
            if logged.messages or logged.branches or said[-1] == logged.completion
            else Turn.from_text(said[-1])
        )
        episode.messages, episode.turns, episode.truncated = messages, len(said), logged.is_cut_off
        episode.completion, episode.last_turn = turn.text, turn
        episode.completion_ids = self._ids(turn.text, is_cut_off=logged.is_cut_off)

    async def _replay(self, episode: Episode, logged: LoggedRollout, said: list[Message]) -> bool:
        """A score may read the environment's notes, so it plays again. False if it takes another course."""
        chat, opening = self._tokenizer.chat, list[Message]()

        def later() -> list[tuple[str, str]]:
            return [
                (each["role"], str(each.get("content") or "")) for each in episode.messages[len(opening) :]
            ]

        async def take_turn(tools: Tools) -> bool:
            if not episode.turns:
                opening[:] = episode.messages
            at = len(episode.messages) - len(opening)
            if at >= len(said) or later() != course[:at]:
                episode.truncated = True
                return False
            text, is_last = said[at]["content"], at == len(said) - 1
            ids = self._ids(text, is_cut_off=is_last and logged.is_cut_off)
            # The prompt only says whether the template opens a thought.
            turn = chat.read("" if episode.problem.raw_prompt else chat.render(opening, tools), ids, tools)
            turn = replace(turn, text=text, is_cut_off=is_last and logged.is_cut_off)
            episode.messages.append({"role": "assistant", "content": text})
            episode.completion, episode.completion_ids = text, ids
            episode.last_turn, episode.truncated = turn, turn.is_cut_off
            episode.turns += 1
            return True

        course = [(each["role"], each["content"]) for each in said]
        await self._task.player(episode.problem).play_episode(episode, take_turn)
        return later() == course

    def _ids(self, text: str, *, is_cut_off: bool) -> tuple[int, ...]:
        """Logs hold text. The model may have spelled it with other tokens."""
        return (*self._tokenizer.encode(text), *sorted(self._tokenizer.end_token_ids)[: 1 - is_cut_off])

    async def _score(self, environment: Environment, episodes: Sequence[Episode]) -> Sequence[Outcome]:
        verdicts: Any
        if isinstance(environment, QAEnvironment):  # Its graders have their own deadlines.
            verdicts = await environment.score_group(episodes)
        elif self._rubric is not None:
            verdicts = await self._rubric.score([*map(attempt_of, episodes)])
        elif environment.scores_groups:
            verdicts = await self._call(environment.score_group, episodes)
            verdicts = [verdicts] * len(episodes) if isinstance(verdicts, Exception) else list(verdicts)
        else:
            verdicts = await gather_or_cancel(self._call(environment.score, each) for each in episodes)
        if len(verdicts) != len(episodes):
            raise UserError(f"score_group returned {len(verdicts)} rewards for {len(episodes)} episodes.")
        return [*map(_outcome, verdicts)]

    async def _call(self, score: Callable[[Any], Any], given: Any) -> Any:
        try:
            async with asyncio.timeout(self._timeout):
                return await call_user_code(score, given)
        except Exception as error:
            return error


def _outcome(verdict: object) -> Outcome:
    try:
        return read_verdict(verdict)
    except (GraderError, NoReward) as error:
        return Failed(str(error))
    except Exception as error:
        return Failed(describe_error(error))


def _failed_before_grading(logged: LoggedRollout) -> bool:
    if not (error := str(logged.row.get("error") or "")):
        return False
    # An evaluation's samples have the kind in front of the message.
    kind, _, message = (f"{logged.row['status']}: {error}" if "status" in logged.row else error).partition(
        ": "
    )
    return not (
        kind == "reward_error" or (kind == "timeout" and message.startswith(("Scoring", "The reward")))
    )
