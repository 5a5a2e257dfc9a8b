"""`progress.json`: how far a run has come, and what became of its draws."""

import logging
from collections.abc import Mapping

from pydantic import BaseModel

from ..core.records import Failure
from ..core.stateful import Slot, Snapshot
from .batches.batch import Batch

logger = logging.getLogger(__name__)

RECENT_STEPS = 10


class Progress(BaseModel):
    step: int = 0
    rollouts_trained: int = 0
    tokens_trained: int = 0
    groups_trained: int = 0
    groups_dropped: dict[str, int] = {}
    evaluated_step: int | None = None
    eval_reward: float | None = None
    """The held-out reward at `evaluated_step`."""
    eval_grader: int | None = None
    unreported_row: dict[str, int | float] | None = None
    """This step's metrics, until the callbacks have had them."""
    sound_step: int = 0
    """The latest step whose weights have since given a finite gradient."""
    non_finite_steps: list[int] = []
    """Those of the recent steps that were skipped for a loss or gradient that was not finite."""
    timing_failure: str | None = None
    """The first rollout whose result the clock or the network decided. It could happen to others."""

    @property
    def groups_settled(self) -> int:
        return self.groups_trained + sum(self.groups_dropped.values())

    @property
    def present_reward(self) -> float | None:
        """The held-out reward of this very step."""
        return self.eval_reward if self.evaluated_step == self.step else None

    def advance(self, batch: Batch, trained: Mapping[str, float]) -> None:
        samples = batch.samples
        self.step = batch.step
        self.rollouts_trained += len(samples)
        self.tokens_trained += sum(sample.rollout.sampled_tokens for sample in samples)
        self.groups_trained += batch.groups
        for reason, count in batch.dropped.items():
            self.drop(count, reason)
        if not trained.get("skipped"):
            self.sound_step = self.step - 1
        self.non_finite_steps = [step for step in self.non_finite_steps if step > self.step - RECENT_STEPS]
        if trained.get("skipped/non_finite"):
            self.non_finite_steps.append(self.step)

    def note_failure(self, failure: Failure) -> None:
        if failure.kind in ("timeout", "request_failed"):
            cause = "timed out" if failure.kind == "timeout" else "got no answer from the server"
            self.note_race(f"a rollout {cause}")

    def note_race(self, what: str) -> None:
        if self.timing_failure is None:
            self.timing_failure = f"{what} in step {self.step + 1}, which may not happen twice"
            logger.warning("From now on the checkpoints are marked inexact: %s.", self.timing_failure)

    def drop(self, groups: int, reason: str) -> None:
        self.groups_dropped[reason] = self.groups_dropped.get(reason, 0) + groups

    def snapshot(self) -> Snapshot:
        text = self.model_dump_json(indent=1)

        def write(slot: Slot) -> None:
            (slot.root / "progress.json").write_text(text, encoding="utf-8")

        return write

    def restore(self, slot: Slot) -> None:
        for name, value in self.model_validate_json((slot.root / "progress.json").read_bytes()):
            setattr(self, name, value)
