"""Draws problems, samples them into the buffer, and queues the batches that the buffer releases."""

import asyncio
import json
import logging
import math
from collections import Counter
from dataclasses import dataclass, replace
from statistics import fmean

from pydantic import TypeAdapter

from buffers.base import Buffer
from orchestrator.batch import Batch, make_batch
from orchestrator.concurrency import gather_or_cancel
from orchestrator.config import OrchestratorConfig
from orchestrator.failures import FailureWatch
from orchestrator.rollouts import RolloutSampler
from rlcore.errors import RunError
from rlcore.records import Dropped, Group, Origin, Problem, RolloutRequest
from rlcore.seeds import derive_seed
from rlcore.stateful import Slot, Snapshot, json_snapshot, read_json_snapshot
from trainer.config import Algorithm

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Draw:
    number: int
    problem_id: str


@dataclass(frozen=True, slots=True)
class Filling:
    """The batch that is being filled. Empty at a step boundary, and saved for a stop between two."""

    pending: tuple[Draw, ...] = ()
    draws: int = 0
    dropped: tuple[Dropped, ...] = ()
    rewards: tuple[float, ...] = ()


@dataclass(frozen=True, slots=True)
class _Saved:
    draws: int
    batches: tuple[Batch, ...]
    filling: Filling


class BatchQueue:
    samples_the_policy = True

    def __init__(
        self,
        config: OrchestratorConfig,
        buffer: Buffer,
        sampler: RolloutSampler,
        *,
        seed: int,
        async_level: int,
        algorithm: Algorithm = "grpo",
    ) -> None:
        self._config = config
        self._buffer = buffer
        self._sampler = sampler
        self._seed = seed
        self._algorithm = algorithm
        self._max_age = async_level + 1 if config.buffer.max_age is None else config.buffer.max_age
        self._failures = FailureWatch(config.max_failure_rate, config.groups_per_batch)
        self._slots = asyncio.Semaphore(math.ceil(config.client.max_concurrent / config.rollouts_per_example))
        self._filling = Filling()
        self.batches: list[Batch] = []
        self.draws = 0
        """How many draws the run has made."""

    async def sample_batch(self, step: int, origin: Origin) -> None:
        """Queue the batch for `step`, in whole rounds of draws. May be cancelled and called again."""
        wanted = self._config.groups_per_batch
        self._note_dropped(self._buffer.expire(step - 1 - self._max_age))
        while problems := self._pending_problems() or self._draw_round(wanted):
            groups = await self._sample_round(problems, origin)
            self._failures.check(groups)
            rewards = tuple(reward for group in groups for reward in group.rewards)
            self._filling = replace(self._filling, pending=(), rewards=self._filling.rewards + rewards)
            self._hand_to_buffer(groups)
        self._release(step, wanted)

    def take(self) -> Batch:
        return self.batches.pop(0)

    def clear(self) -> None:
        self.batches.clear()
        self._filling = Filling()

    def snapshot(self) -> Snapshot:
        saved = _Saved(self.draws, tuple(self.batches), self._filling)
        return lambda slot: json_snapshot(json.dumps(TypeAdapter(_Saved).dump_python(saved, mode="json")))(
            slot
        )

    def restore(self, slot: Slot) -> None:
        saved = TypeAdapter(_Saved).validate_python(json.loads(read_json_snapshot(slot)))
        self.draws, self.batches, self._filling = saved.draws, list(saved.batches), saved.filling

    def _pending_problems(self) -> dict[Draw, Problem]:
        return {draw: self._buffer.problem(draw.problem_id) for draw in self._filling.pending}

    def _draw_round(self, wanted: int) -> dict[Draw, Problem]:
        allowed = math.ceil(wanted * self._config.buffer.max_draws_factor) - self._filling.draws
        count = min(self._buffer.draws_needed(wanted), allowed)
        if count <= 0:
            return {}
        problems = self._buffer.sample_problems(count)
        drawn = {Draw(number, problem.id): problem for number, problem in enumerate(problems, self.draws)}
        self.draws += len(drawn)
        self._filling = replace(self._filling, pending=tuple(drawn), draws=self._filling.draws + len(drawn))
        return drawn

    async def _sample_round(self, problems: dict[Draw, Problem], origin: Origin) -> list[Group]:
        """The groups in draw order, however they finish."""
        return await gather_or_cancel(self._sample_group(*item, origin) for item in problems.items())

    async def _sample_group(self, draw: Draw, problem: Problem, origin: Origin) -> Group:
        sampling = self._config.sampling
        requests = [
            RolloutRequest(
                problem,
                derive_seed(self._seed, draw.number, index),
                sampling.temperature,
                sampling.max_tokens,
            )
            for index in range(self._config.rollouts_per_example)
        ]
        async with self._slots:
            return Group(draw.number, problem.id, tuple(await self._sampler.sample_group(requests, origin)))

    def _hand_to_buffer(self, groups: list[Group]) -> None:
        try:
            self._note_dropped(self._buffer.update(groups))
        except Exception:
            # The user's own buffer broke half-way. The run saves and ends, and its ledger must add up.
            held = {group.draw for group in self._buffer.held()}
            self._note_dropped([Dropped(group, "buffer_error") for group in groups if group.draw not in held])
            raise

    def _note_dropped(self, dropped: list[Dropped]) -> None:
        self._filling = replace(self._filling, dropped=(*self._filling.dropped, *dropped))

    def _release(self, step: int, wanted: int) -> None:
        release = self._buffer.release(wanted)
        groups, size, filling = release.fresh, len(release.fresh) + len(release.replayed), self._filling
        if not groups:
            # A resume gets a new allowance of draws.
            self._filling = replace(filling, draws=0)
            raise RunError(
                f"Batch {step} has no group to train on after {filling.draws} draws "
                f"(--buffer.max-draws-factor). Dropped: {_describe(filling.dropped)}."
            )
        if size < wanted:
            logger.warning(
                "Batch %d has only %d of %d groups after %d draws (--buffer.max-draws-factor). Dropped: %s.",
                *(step, size, wanted, filling.draws, _describe(filling.dropped)),
            )
        metrics: dict[str, float] = {"draws": filling.draws, **self._buffer.take_metrics()}
        if filling.rewards:
            metrics["reward/sampled_mean"] = fmean(filling.rewards)
        self.batches.append(
            make_batch(
                step, groups, filling.dropped, metrics, self._config, self._algorithm, release.replayed
            )
        )
        self._filling = Filling()


def _describe(dropped: tuple[Dropped, ...]) -> str:
    counts = Counter(drop.reason for drop in dropped)
    return ", ".join(f"{count} {reason}" for reason, count in counts.most_common()) or "none"
