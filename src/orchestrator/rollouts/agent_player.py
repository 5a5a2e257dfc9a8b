"""Plays an episode by running an agent, and decides what its ending is worth."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import openai

from ...core.errors import RunError
from ...core.records import Branch, RolloutRequest, Score, Trace
from ...core.text import printable
from ..agents.base import Access, AgentFailed, AgentKilled, AgentRaised
from ..agents.branches import branch_ends, branches_of, shown_messages, traces_of
from ..agents.recorder import Recorder
from ..environments.agent import AgentEnvironment
from ..environments.base import Episode
from .dialogue import Dialogue
from .prompts import prepare

logger = logging.getLogger(__name__)


@dataclass
class AgentRecord:
    """What an agent did. It is filled in even if the rollout fails."""

    traces: tuple[Trace, ...] = ()
    branches: tuple[Branch, ...] = ()


class AgentPlayer:
    """`timeout` bounds all of the agent's own time in a rollout: all but its waits for the model."""

    def __init__(self, environment: AgentEnvironment, timeout: float, on_race: Callable[[str], None]) -> None:
        self._environment, self._timeout, self._on_race = environment, timeout, on_race
        self._limits = limits = environment.limits
        self._slots = asyncio.Semaphore(limits.max_concurrent) if limits.max_concurrent else nullcontext()
        self._told: set[str] = set()
        self._is_parallel = False

    async def play(
        self, request: RolloutRequest, dialogue: Dialogue, episode: Episode, record: AgentRecord
    ) -> Score | None:
        """Returns `error_reward`, if that takes the place of the environment's score."""
        async with self._slots:
            recorder = Recorder(request, partial(prepare, dialogue), self._limits, self._tell_once)
            with self._environment.endpoint.open(recorder) as access:
                ending = await self._run(episode, access, recorder)
        record.traces, record.branches = traces_of(recorder.calls), branches_of(recorder.calls)
        if recorder.calls:
            _fill(episode, recorder, ending if isinstance(ending, str) else None)
        if isinstance(ending, AgentKilled):
            self._on_race("a signal ended an agent")
        score = self._judge(_without_secrets(ending, access), recorder)
        # Calls that are parallel in one rollout may, by chance, not overlap in another.
        self._is_parallel |= recorder.is_parallel
        if recorder.has_abandoned_call:
            self._on_race("an agent did not wait for one of its calls")
        elif self._is_parallel and (recorder.met_limit or isinstance(ending, Exception)):
            self._on_race("an agent with parallel calls met a limit or raised")
        return score

    async def _run(self, episode: Episode, access: Access, recorder: Recorder) -> str | Exception | None:
        agent = asyncio.create_task(self._environment.run_agent(episode, access))
        either: list[asyncio.Future[Any]] = [agent, recorder.must_end]
        try:
            while not (agent.done() or recorder.must_end.done()):
                if (left := self._timeout - recorder.own_seconds) <= 0:
                    return TimeoutError(
                        f"The agent took more than {self._timeout:g} s, apart from its waits for the model "
                        "(--orchestrator.environment-timeout)."
                    )
                # A wait for the model uses up no time, and must not turn this into a busy loop.
                await asyncio.wait(either, timeout=max(left, 0.05), return_when=asyncio.FIRST_COMPLETED)
            return agent.result() if agent.done() else None
        except Exception as error:
            return error
        finally:
            agent.cancel()
            await asyncio.gather(agent, recorder.close(), return_exceptions=True)

    def _judge(self, ending: str | Exception | None, recorder: Recorder) -> Score | None:
        """Raises if the rollout must have no reward. None leaves it to the environment."""
        # Whatever the agent made of a failure of ours, its answer is not the model's.
        if (failure := recorder.must_end.result()) is not None:
            raise failure
        if isinstance(ending, RunError):
            raise ending
        error = ending if isinstance(ending, Exception) else None
        if not recorder.calls:
            refused = f" Its last call was refused: {recorder.refusal}" if recorder.refusal else ""
            raise recorder.no_room or error or AgentFailed(f"The agent never called the model.{refused}")
        if error is None:
            if recorder.refusal:
                self._tell_once(
                    f"An agent is graded although its call was refused: {recorder.refusal}", "400"
                )
            return None
        # Some frameworks try a refused call again and again, with ever longer pauses.
        is_retrying = isinstance(error, TimeoutError) and recorder.is_over_limit
        if not (isinstance(error, AgentRaised) or is_retrying) or recorder.refusal:
            raise error
        # Of parallel calls, the others are also left behind when one leads to an exception.
        if recorder.has_abandoned_call and (
            not recorder.is_parallel or isinstance(error.__cause__, openai.APITimeoutError | TimeoutError)
        ):
            raise TimeoutError(f"The agent gave up waiting for the model. {error}")
        # Frameworks raise when a call is refused or cut off.
        if recorder.is_over_limit or recorder.no_room or recorder.last_call.is_cut_by_run:
            self._tell_once(f"An agent that met a limit is graded as it stands. {error}", "limit")
            return None
        if self._limits.error_reward is None:
            self._tell_once(
                "If the model's mistakes make the agent raise, set error_reward to train on them.", "advice"
            )
            raise error
        self._tell_once(f"An agent gets error_reward. More of these are only counted. {error}", "raised")
        return Score(self._limits.error_reward, {"agent_raised": 1.0})

    def _tell_once(self, text: str, topic: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            logger.warning("%s", printable(text))


def _fill(episode: Episode, recorder: Recorder, answer: str | None) -> None:
    """The reward sees the longest conversation, or the one whose last message stands for the answer."""
    ends = branch_ends(recorder.calls)
    final = recorder.last_call if answer is None else ends[0]
    episode.messages = shown_messages(final)
    episode.completion = final.sampled.turn.text if answer is None else answer
    episode.last_turn = final.sampled.turn
    episode.completion_ids = final.sampled.completion.token_ids
    episode.turns = len(recorder.calls)
    is_cut = final.reply.finish_reason == "length" or any(call.is_cut_by_run for call in ends)
    episode.truncated |= is_cut or recorder.is_over_limit or recorder.no_room is not None


def _without_secrets(ending: str | Exception | None, access: Access) -> str | Exception | None:
    """An error is saved with its rollout, and must read the same after a resume."""
    if isinstance(ending, AgentFailed):
        ending.args = (str(ending).replace(access.api_key, "KEY").replace(access.base_url, "URL"),)
    return ending
