"""Draws problems, samples them into the buffer, and queues the batches that the buffer releases."""

import asyncio
import json
import logging
import math
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from pydantic import TypeAdapter

from ...buffers.base import Buffer, Release
from ...buffers.config import GuidedConfig
from ...core.concurrency import gather_or_cancel
from ...core.errors import RunError
from ...core.records import DrawPlan, Dropped, Group, Origin, Problem, RolloutRequest
from ...core.seeds import derive_seed
from ...core.stateful import Slot, Snapshot, json_snapshot, read_json_snapshot
from ..config import OrchestratorConfig
from ..rollouts.sampler import RolloutSampler
from .advantages import AdvantageFunction
from .batch import Batch, Entry, make_batch

logger = logging.getLogger(__name__)


# Enough that one problem which always fails cannot stop a run with small batches.
_MIN_WINDOW = 8


@dataclass(frozen=True, slots=True)
class Draw:
    number: int
    problem_id: str
    plan: DrawPlan = field(default_factory=DrawPlan)


@dataclass(frozen=True, slots=True)
class Filling:
    """The batch that is being filled. Empty at a step boundary, and saved for a stop between two."""

    pending: tuple[Draw, ...] = ()
    draws: int = 0
    dropped: tuple[Dropped, ...] = ()
    rewards: tuple[float, ...] = ()
    released: Release | None = None
    """Out of the buffer already, but the user's advantage function has failed on them."""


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
        advantage: str | None = "grpo",
        grader: int | None = None,
    ) -> None:
        self._config = config
        self._buffer = buffer
        self._sampler = sampler
        self._seed = seed
        self._advantage = AdvantageFunction(advantage) if advantage else None
        if self._advantage:
            self._advantage.check(config.rollouts_per_example)
            if isinstance(config.buffer, GuidedConfig) and config.buffer.stop_early:
                self._advantage.check(math.ceil(config.rollouts_per_example / 2))
        self._grader = grader
        self._max_age = async_level + 1 if config.buffer.max_age is None else config.buffer.max_age
        self._failures = FailureWatch(config.max_failure_rate, config.groups_per_batch)
        self._slots = asyncio.Semaphore(math.ceil(config.client.max_concurrent / config.rollouts_per_example))
        self._filling = Filling()
        self._step = 1
        """The step whose batch is being drawn."""
        self.batches: list[Batch] = []
        self.draws = 0
        """How many draws the run has made."""

    async def sample_batch(self, step: int, origin: Origin) -> None:
        """Queue the batch for `step`, in whole rounds of draws. May be cancelled and called again."""
        wanted, self._step = self._config.groups_per_batch, step
        self._note_dropped(self._buffer.expire(step - 1 - self._max_age))
        while problems := self._pending_problems() or self._draw_round(wanted):
            groups = await self._sample_round(problems, origin)
            self._failures.check(groups)
            self._hand_to_buffer(list(problems), groups)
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
        saved = _read_saved(slot)
        self.draws, self.batches, self._filling = saved.draws, list(saved.batches), saved.filling

    def _pending_problems(self) -> dict[Draw, Problem]:
        return {draw: self._buffer.problem(draw.problem_id) for draw in self._filling.pending}

    def _draw_round(self, wanted: int) -> dict[Draw, Problem]:
        allowed = math.ceil(wanted * self._config.buffer.max_draws_factor) - self._filling.draws
        count = min(self._buffer.draws_needed(wanted), allowed)
        return {} if self._filling.released else self._draw(count)

    def _draw(self, count: int) -> dict[Draw, Problem]:
        """They are pending from now on."""
        problems = enumerate(self._buffer.sample_problems(count) if count > 0 else (), self.draws)
        drawn = {Draw(number, each.id, self._buffer._plan_draw(each)): each for number, each in problems}
        self.draws += len(drawn)
        filling = self._filling
        self._filling = replace(filling, pending=(*filling.pending, *drawn), draws=filling.draws + len(drawn))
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
                self._step - 1,
                stop=tuple(sampling.stop),
                is_training=True,
                help=draw.plan.help,
            )
            for index in range(self._config.rollouts_per_example)
        ]
        async with self._slots:
            sampled = await self._sampler.sample_group(requests, origin, may_stop=draw.plan.may_stop_early)
        return Group(draw.number, problem.id, tuple(sampled))

    def _hand_to_buffer(self, draws: list[Draw], groups: list[Group]) -> None:
        """The draws are no longer pending."""
        size, done, rewards = self._config.rollouts_per_example, set(draws), list(self._filling.rewards)
        for group in (each for each in groups if not each.had_help):
            # A group that stopped early, with equal rewards, counts like a whole one.
            rewards += group.rewards + group.rewards[:1] * (size - len(group.rollouts))
        pending = tuple(draw for draw in self._filling.pending if draw not in done)
        self._filling = replace(self._filling, pending=pending, rewards=tuple(rewards))
        try:
            self._note_dropped(self._buffer.update(groups))
        except Exception:
            # The user's own buffer broke half-way. The run saves and ends, and its ledger must add up.
            held = {group.draw for group in self._buffer.held()}
            self._note_dropped([Dropped(group, "buffer_error") for group in groups if group.draw not in held])
            raise
        for draw, group in zip(draws, groups, strict=True):
            if draw.plan.help and group.rewards and not group.had_help:
                self._buffer._note_empty_help(group)

    def _note_dropped(self, dropped: list[Dropped]) -> None:
        self._filling = replace(self._filling, dropped=(*self._filling.dropped, *dropped))

    def _release(self, step: int, wanted: int) -> None:
        release = self._filling.released or self._buffer.release(wanted)
        groups, size, filling = release.fresh, len(release.fresh) + len(release.replayed), self._filling
        if not groups:
            # A resume gets a new allowance of draws.
            self._filling = replace(filling, draws=0)
            if filling.dropped and all(_was_skipped(drop.group) for drop in filling.dropped):
                error = filling.dropped[-1].group.rollouts[0].error
                raise RunError(
                    f"All {len(filling.dropped)} draws for batch {step} were dropped as prompt_too_long. "
                    f"Raise --orchestrator.seq-len, or shorten the prompts. {error and error.message}"
                )
            raise RunError(
                f"Batch {step} has no group to train on after {filling.draws} draws "
                f"(--buffer.max-draws-factor). Dropped: {_describe(filling.dropped)}."
            )
        if size < wanted:
            logger.warning(
                "Batch %d has only %d of %d groups after %d draws (--buffer.max-draws-factor). Dropped: %s.",
                *(step, size, wanted, filling.draws, _describe(filling.dropped)),
            )
        self._filling = replace(filling, released=release)
        batch = make_batch(step, groups, filling.dropped, self._config, self._advantage, release.replayed)
        metrics = {**batch.metrics, "draws": filling.draws, **self._buffer.take_metrics()}
        if self._grader:
            metrics["grader/batch"] = self._grader
        if filling.rewards and self._config.has_reward:
            metrics["reward/sampled_mean"] = fmean(filling.rewards)
        self.batches.append(replace(batch, metrics=metrics))
        self._filling = Filling()


def _read_saved(slot: Slot) -> _Saved:
    return TypeAdapter(_Saved).validate_python(json.loads(read_json_snapshot(slot)))


def waiting_entries(slot: Slot, next_step: int, held: Iterable[Group]) -> dict[int, list[Entry]]:
    """By step, the scored rollouts in a checkpoint that no step had logged yet. `held` are its buffer's."""
    saved = _read_saved(slot)
    entries = {batch.step: list(batch.entries) for batch in saved.batches}
    released = saved.filling.released.fresh if saved.filling.released else []
    groups = sorted([*held, *released, *(drop.group for drop in saved.filling.dropped)], key=lambda g: g.draw)
    entries[max(entries, default=next_step - 1) + 1] = [
        Entry(group.draw, rollout, None, rollout.error.kind if rollout.error else "held")
        for group in groups
        for rollout in group.rollouts
    ]
    return entries


def _describe(dropped: tuple[Dropped, ...]) -> str:
    counts = Counter(drop.reason for drop in dropped)
    return ", ".join(f"{count} {reason}" for reason, count in counts.most_common()) or "none"


class FailureWatch:
    """Not checkpointed: it decides only when to stop, and a resume deserves a clean slate."""

    def __init__(self, max_rate: float, groups_per_batch: int) -> None:
        self._max_rate = max_rate
        self._window = max(_MIN_WINDOW, groups_per_batch)
        self._recent: deque[Group] = deque(maxlen=self._window)

    def check(self, groups: Sequence[Group]) -> None:
        _report(groups)
        # An overlong prompt is a property of the data, not a sign that something broke.
        self._recent.extend(group for group in groups if not _was_skipped(group))
        rollouts = [rollout for group in self._recent for rollout in group.rollouts]
        errors = [rollout.error for rollout in rollouts if rollout.error]
        if len(self._recent) == self._window and len(errors) > self._max_rate * len(rollouts):
            counts = ", ".join(f"{count} {kind}" for kind, count in Counter(e.kind for e in errors).items())
            raise RunError(
                f"{len(errors)} of the last {len(rollouts)} rollouts got no reward ({counts}), which is over "
                f"--orchestrator.max-failure-rate {self._max_rate:g}. The latest cause: {errors[-1].message}"
            )


def _was_skipped(group: Group) -> bool:
    return all(rollout.error and rollout.error.kind == "prompt_too_long" for rollout in group.rollouts)


def _report(groups: Sequence[Group]) -> None:
    failed = [(rollout.problem_id, rollout.error) for g in groups for rollout in g.rollouts if rollout.error]
    for kind, count in Counter(error.kind for _, error in failed).items():
        problems = list(dict.fromkeys(problem for problem, error in failed if error.kind == kind))
        names = ", ".join(problems[:3]) + (f" and {len(problems) - 3} more" if len(problems) > 3 else "")
        cause = next(error.message for _, error in failed if error.kind == kind)
        logger.warning("%d rollouts of problem %s got no reward (%s): %s", count, names, kind, cause)
