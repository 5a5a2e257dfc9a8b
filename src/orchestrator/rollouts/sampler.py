"""From requests to scored rollouts. Whatever goes wrong with one of them becomes its `error`."""

import asyncio
import copy
import logging
import math
import random
import reprlib
import traceback
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from ...core.concurrency import call_user_code, gather_or_cancel
from ...core.errors import RunError, UserError
from ...core.records import (
    LARGEST_REWARD,
    Failure,
    FailureKind,
    Message,
    Origin,
    Reading,
    Rollout,
    RolloutRequest,
    Score,
)
from ...core.seeds import derive_seed
from ...core.text import printable
from ...model.chat.template import Tools
from ...model.chat.turns import Turn
from ...model.tokenizer import ChatTokenizer
from ..agents.base import AgentFailed
from ..clients.client import InferenceClient
from ..clients.connection import Completer, NoRoom, RequestFailed
from ..environments.agent import AgentEnvironment
from ..environments.base import Environment, Episode
from ..environments.task import EnvironmentSet
from ..rewards.functions import GraderError, reason_in, summed_notice
from .agent_player import AgentPlayer, AgentRecord
from .dialogue import Dialogue, TokenDialogue

logger = logging.getLogger(__name__)

_LONGEST_REMARK = 2000


class NoReward(Exception):
    """A verdict that is not a finite number."""


@dataclass
class _RolloutState:
    """A rollout in the making."""

    request: RolloutRequest
    dialogue: Dialogue
    episode: Episode
    opening: int = 0
    """How many messages came before the model's first turn."""
    score: Score | None = None
    failure: Failure | None = None
    agent: AgentRecord | None = None


class Sampler:
    """Plays and scores episodes. `timeout` bounds each stretch of the environment's own code.

    Waiting for the server does not count, since a queue is no fault and requests have their own deadline.
    """

    def __init__(
        self, task: EnvironmentSet, open_dialogue: Callable[[RolloutRequest], Dialogue], timeout: float
    ) -> None:
        self._task = task
        self._open_dialogue = open_dialogue
        self._timeout = timeout
        self._reported: set[tuple[FailureKind, type]] = set()
        self._summed: set[str] = set()
        self._agents: dict[int, AgentPlayer] = {}
        self.on_race: Callable[[str], None] = lambda what: None
        """Hears of whatever timing has decided in a rollout, short of a failure."""

    async def sample_group(
        self, requests: Sequence[RolloutRequest], origin: Origin, *, may_stop: bool = False
    ) -> list[Rollout]:
        """One rollout for each request, in order. The requests are all for the same problem.

        With `may_stop`, only the first half's are returned if those all get the same reward.
        """
        if not requests:
            return []
        environment = self._task.environment(requests[0].problem)
        attempts = [
            _RolloutState(request, self._open_dialogue(request), _episode(request)) for request in requests
        ]
        half, unplayed = math.ceil(len(attempts) / 2), attempts
        # A reward for a whole group may compare its rollouts, so a half would say nothing.
        if may_stop and half > 1 and not environment.scores_groups:
            first, unplayed = attempts[:half], attempts[half:]
            await gather_or_cancel(self._attempt(environment, attempt) for attempt in first)
            rewards = {attempt.score and attempt.score.reward for attempt in first}
            if len(rewards) == 1 and None not in rewards:
                attempts, unplayed = first, []
        await gather_or_cancel(self._attempt(environment, attempt) for attempt in unplayed)
        finished = [attempt for attempt in attempts if attempt.failure is None and attempt.score is None]
        if environment.scores_groups and finished:
            await self._score_together(environment, finished)
        return [_rollout(attempt, origin) for attempt in attempts]

    async def _attempt(self, environment: Environment, attempt: _RolloutState) -> None:
        player = self._task.player(attempt.request.problem)
        async with self._guard([attempt], "environment_error") as clock:
            if isinstance(environment, AgentEnvironment):
                clock.reschedule(None)
                await self._play_agent(environment, attempt)
            else:
                await player.play_episode(attempt.episode, partial(self._take_turn, attempt, clock))
        if attempt.failure is None and attempt.score is None and not environment.scores_groups:
            async with self._guard([attempt], "reward_error"):
                attempt.score = self._read(
                    environment, await call_user_code(environment.score, attempt.episode)
                )

    async def _play_agent(self, environment: AgentEnvironment, attempt: _RolloutState) -> None:
        if id(environment) not in self._agents:
            self._agents[id(environment)] = AgentPlayer(environment, self._timeout, self.on_race)
        attempt.agent = AgentRecord()
        player = self._agents[id(environment)]
        attempt.score = await player.play(attempt.request, attempt.dialogue, attempt.episode, attempt.agent)

    async def _take_turn(self, attempt: _RolloutState, clock: asyncio.Timeout, tools: Tools) -> bool:
        episode = attempt.episode
        if episode.turns == 0:
            attempt.opening = len(episode.messages)
        clock.reschedule(None)
        try:
            turn = await attempt.dialogue.reply(episode.messages, tools)
        except NoRoom:
            if episode.turns == 0:
                raise
            episode.truncated = True
            return False
        finally:
            clock.reschedule(asyncio.get_running_loop().time() + self._timeout)
        episode.messages.append({"role": "assistant", "content": turn.text})
        episode.completion, episode.completion_ids = turn.text, turn.token_ids
        episode.last_turn, episode.truncated = turn, turn.is_cut_off
        episode.turns += 1
        return True

    async def _score_together(self, environment: Environment, attempts: Sequence[_RolloutState]) -> None:
        async with self._guard(attempts, "reward_error"):
            episodes = [attempt.episode for attempt in attempts]
            verdicts = list(await call_user_code(environment.score_group, episodes))
            if len(verdicts) != len(attempts):
                raise NoReward(f"score_group returned {len(verdicts)} rewards for {len(attempts)} episodes.")
            for attempt, verdict in zip(attempts, verdicts, strict=True):
                async with self._guard([attempt], "reward_error"):
                    attempt.score = self._read(environment, verdict)

    def _read(self, environment: Environment, verdict: object) -> Score:
        who = f"The environment {type(environment).__name__}"
        try:
            score = read_verdict(verdict)
        except NoReward as error:
            raise NoReward(f"{error} {who} gave it.") from None
        if (
            isinstance(verdict, Mapping)
            and len(verdict) > 1
            and "reward" not in verdict
            and who not in self._summed
        ):
            self._summed.add(who)
            logger.warning("%s", summed_notice(who, verdict))
        return score

    @asynccontextmanager
    async def _guard(
        self, attempts: Sequence[_RolloutState], kind: FailureKind
    ) -> AsyncIterator[asyncio.Timeout]:
        """Run a block against the clock. If it fails, so do `attempts`."""
        clock = asyncio.timeout(self._timeout)
        try:
            async with clock:
                yield clock
        except RunError:
            raise
        except Exception as error:
            if clock.expired():
                who = "Scoring" if kind == "reward_error" else "The environment"
                failure = Failure("timeout", f"{who} took more than {self._timeout:g} s.")
            else:
                failure = _failure(error, kind)
            self._report(failure, error, attempts[0].request.problem.id)
            for attempt in attempts:
                attempt.score, attempt.failure = None, failure

    def _report(self, failure: Failure, error: Exception, problem_id: str) -> None:
        if (failure.kind, type(error)) in self._reported:
            return
        self._reported.add((failure.kind, type(error)))
        text = (
            f"A rollout of problem {problem_id} has no reward. More of this kind are only counted.\n"
            f"{failure.kind}: {failure.message}"
        )
        # An agent's own traceback, without ours around it.
        traced = error.__cause__ if isinstance(error, AgentFailed) else error
        if traced is not None and (traced is not error or not isinstance(error, _EXPLAINED)):
            text += "\n" + "".join(traceback.format_exception(traced)).rstrip()
        logger.warning("%s", printable(text))


class RolloutSampler(Sampler):
    """Samples with token ids in and out, so that its rollouts can be trained."""

    def __init__(
        self,
        task: EnvironmentSet,
        completer: Completer,
        tokenizer: ChatTokenizer,
        *,
        seq_len: int,
        timeout: float,
    ) -> None:
        chat = tokenizer.chat
        super().__init__(task, lambda request: TokenDialogue(request, completer, chat, seq_len), timeout)


_EXPLAINED = (NoRoom, RequestFailed, NoReward, GraderError, AgentFailed, UserError, TimeoutError)
"""Errors whose message says it all."""


def _failure(error: Exception, kind: FailureKind) -> Failure:
    if isinstance(error, NoRoom):
        kind = "prompt_too_long"
    elif isinstance(error, RequestFailed):
        kind = "request_failed"
    elif isinstance(error, AgentFailed):
        kind = "agent_error"
    elif isinstance(error, TimeoutError):
        kind = "timeout"
    named = f"{type(error).__name__}: {error}"
    message = str(error) if isinstance(error, _EXPLAINED) and str(error) else named
    return Failure(kind, _remark(message))


def _remark(text: str) -> str:
    return text[:_LONGEST_REMARK].encode(errors="backslashreplace").decode()


def _episode(request: RolloutRequest) -> Episode:
    # A copy, so that an environment that writes into `info` cannot reach other rollouts.
    problem = copy.deepcopy(request.problem)
    rng = random.Random(derive_seed(request.seed, "episode"))
    return Episode(problem, rng=rng, step=request.step, is_training=request.is_training)


def _rollout(attempt: _RolloutState, origin: Origin) -> Rollout:
    problem, episode, score = attempt.request.problem, attempt.episode, attempt.score
    cut_short = attempt.failure is not None and (
        episode.turns == 0 or attempt.failure.kind == "request_failed"
    )
    messages = () if attempt.agent else _later_messages(attempt)
    plain = Turn.from_text(episode.completion)
    is_plain = (plain.reasoning or "", plain.content) == (episode.reasoning, episode.content)
    return Rollout(
        problem_id=problem.id,
        prompt=problem.prompt,
        completion=_transcript(messages) if messages else episode.completion,
        traces=(attempt.agent or attempt.dialogue).traces,
        branches=attempt.agent.branches if attempt.agent else (),
        temperature=attempt.request.temperature,
        finish_reason="error" if cut_short else "length" if episode.truncated else "stop",
        origin=origin,
        reward=None if score is None else score.reward,
        error=attempt.failure,
        scores={} if score is None else score.parts,
        environment=problem.environment,
        messages=messages,
        reading=None if is_plain else Reading(episode.reasoning, episode.content),
        reason="" if score is None else _remark(score.reason),
        help_tokens=attempt.dialogue.help_tokens,
    )


def _later_messages(attempt: _RolloutState) -> tuple[Message, ...]:
    """As plain text, since an environment may put anything in a message."""
    messages = attempt.episode.messages[attempt.opening :]
    if attempt.episode.turns == 0 or len(messages) < 2:
        return ()
    return tuple(
        {"role": str(each.get("role")), "content": str(each.get("content") or "")}
        | ({"name": str(each["name"])} if each.get("name") else {})
        for each in messages
    )


def _transcript(messages: Sequence[Message]) -> str:
    """The model's first turn, and each later message on a line that names its role."""
    later = (f"[{message['role']}] {message['content']}" for message in messages[1:])
    return "\n".join([messages[0]["content"], *later])


class RoutedSampler(RolloutSampler):
    """Sends all turns of a group to one server, which then computes their shared prompt once."""

    def __init__(
        self,
        task: EnvironmentSet,
        client: InferenceClient,
        tokenizer: ChatTokenizer,
        *,
        seq_len: int,
        timeout: float,
    ) -> None:
        super().__init__(task, client, tokenizer, seq_len=seq_len, timeout=timeout)
        self._client = client
        self.on_failure: Callable[[Failure], None] = lambda failure: None

    async def sample_group(
        self, requests: Sequence[RolloutRequest], origin: Origin, *, may_stop: bool = False
    ) -> list[Rollout]:
        with self._client.one_server():
            rollouts = await super().sample_group(requests, origin, may_stop=may_stop)
        for failure in filter(None, (rollout.error for rollout in rollouts)):
            self.on_failure(failure)
        return rollouts


def read_verdict(verdict: object) -> Score:
    if isinstance(verdict, Exception):
        raise verdict
    if isinstance(verdict, Score):
        return Score(_number(verdict.reward, "The reward"), _logged(verdict.parts), str(verdict.reason or ""))
    if not isinstance(verdict, Mapping) or not verdict:
        return Score(_number(verdict, "The reward"))
    if "reward" in verdict:
        parts = {name: value for name, value in verdict.items() if name != "reward"}
        return Score(_number(verdict["reward"], "The reward"), _logged(parts), reason_in(parts))
    parts = {str(name): _number(value, f"The score {name!r}") for name, value in verdict.items()}
    return Score(_number(sum(parts.values()), "The sum of the scores"), parts)


def _logged(parts: Mapping[str, object]) -> dict[str, float]:
    """Parts that are only logged may be missing from a rollout without costing it its reward."""
    numbers = {str(name): _as_float(value) for name, value in parts.items()}
    return {name: number for name, number in numbers.items() if abs(number) <= LARGEST_REWARD}


def _number(value: object, what: str) -> float:
    number = _as_float(value)
    if not abs(number) <= LARGEST_REWARD:
        raise NoReward(f"{what} is {reprlib.repr(value)}, not a finite number within ±{LARGEST_REWARD:g}.")
    return number


def _as_float(value: object) -> float:
    try:
        return float(value) if hasattr(value, "__float__") and not isinstance(value, str) else math.nan
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return math.nan
