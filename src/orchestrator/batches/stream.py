"""The streaming schedule: sampling never stops for a batch, which takes the groups that finish first."""

import asyncio
import logging
import math
from dataclasses import dataclass, replace

from ...buffers.base import Buffer
from ...core.records import Origin, Problem
from ..config import OrchestratorConfig
from ..rollouts.sampler import RolloutSampler
from .queue import BatchQueue, Draw

logger = logging.getLogger(__name__)

_WORRYING_STALE_SHARE = 0.2
_BATCHES_TO_JUDGE = 5


@dataclass(frozen=True)
class _Flight:
    task: asyncio.Task[None]
    version: int
    """The oldest weights that may sample a token of the group."""


class BatchStream(BatchQueue):
    """The loop asks for each batch only as its step begins, so that is when staleness is judged.

    A draw stays pending until its group is in the buffer, and moves there without an `await`. So any
    snapshot holds each draw once, and either schedule can resume from it.
    """

    def __init__(
        self,
        config: OrchestratorConfig,
        buffer: Buffer,
        sampler: RolloutSampler,
        *,
        seed: int,
        async_level: int,
        last_step: int,
        advantage: str | None = "grpo",
        grader: int | None = None,
    ) -> None:
        super().__init__(
            config, buffer, sampler, seed=seed, async_level=async_level, advantage=advantage, grader=grader
        )
        # One batch more than the exact schedule has under way, so that none must wait for its slowest group.
        self._depth = min(async_level + 1, self._max_age)
        self._most_flights = math.ceil(config.client.max_concurrent / config.rollouts_per_example)
        self._last_step = last_step
        self._flights: dict[Draw, _Flight] = {}
        self._landed = asyncio.Event()
        self._error: Exception | None = None
        self._origin = Origin()
        self._oldest = 0
        """The oldest version that the next batch accepts."""
        self._released = self._stale = 0
        self._has_warned = False

    async def sample_batch(self, step: int, origin: Origin) -> None:
        wanted, self._step = self._config.groups_per_batch, step
        self._origin, self._oldest = origin, step - 1 - self._max_age
        while not (self._is_full() or self._filling.released):
            self._top_up()
            if not self._flights:
                break
            self._landed.clear()
            await self._landed.wait()
        pending = self._filling.pending
        self._release(step, wanted)
        self._filling = replace(self._filling, pending=pending)
        self._watch_staleness()
        self._oldest += 1
        if step < self._last_step:
            self._top_up()
        else:
            await self.close()

    async def close(self) -> None:
        """Stop sampling. What was in flight stays pending."""
        tasks = [flight.task for flight in self._flights.values()]
        self._flights.clear()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _is_full(self) -> bool:
        if self._error is not None:
            raise self._error
        self._note_dropped(self._buffer.expire(self._oldest))
        return self._buffer.draws_needed(self._config.groups_per_batch) == 0

    def _top_up(self) -> None:
        room = self._most_flights - len(self._flights)
        for draw in [draw for draw in self._filling.pending if draw not in self._flights][:room]:
            self._launch(draw, self._buffer.problem(draw.problem_id))
        wanted = self._config.groups_per_batch
        needed = max(self._buffer.draws_needed(wanted * self._depth), self._buffer.draws_needed(wanted))
        # A group that is already too old runs on, since its rewards still teach the buffer, but is replaced.
        count = min(
            needed - sum(flight.version >= self._oldest for flight in self._flights.values()),
            self._most_flights - len(self._flights),
            math.ceil(wanted * self._config.buffer.max_draws_factor) - self._filling.draws,
        )
        for draw, problem in self._draw(count).items():
            self._launch(draw, problem)

    def _launch(self, draw: Draw, problem: Problem) -> None:
        task = asyncio.create_task(self._fly(draw, problem, self._origin))
        self._flights[draw] = _Flight(task, self._origin.policy_version)

    async def _fly(self, draw: Draw, problem: Problem, origin: Origin) -> None:
        try:
            group = await self._sample_group(draw, problem, origin)
            if self._error is not None or self._flights.pop(draw, None) is None:
                return
            self._failures.check([group])
            self._hand_to_buffer([draw], [group])
            self._note_dropped(self._buffer.expire(self._oldest))
            self._top_up()
        except Exception as error:
            # Raised when the loop next asks for a batch: the step in training counts all the same.
            self._error = self._error or error
        finally:
            self._landed.set()

    def _watch_staleness(self) -> None:
        batch = self.batches[-1]
        self._released += batch.groups
        self._stale += batch.dropped.get("stale", 0)
        total = self._released + self._stale
        is_telling = self._released >= _BATCHES_TO_JUDGE * self._config.groups_per_batch
        if is_telling and self._stale > _WORRYING_STALE_SHARE * total and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%d of %d groups finished too late to be trained, which favours short answers. "
                "Raise --buffer.max-age from %d.",
                *(self._stale, total, self._max_age),
            )
