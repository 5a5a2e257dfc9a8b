"""`progress.json`: how far a run has come, and what became of its draws."""

from pydantic import BaseModel

from ..core.stateful import Slot, Snapshot
from .batches.batch import Batch


class Progress(BaseModel):
    step: int = 0
    rollouts_trained: int = 0
    tokens_trained: int = 0
    groups_trained: int = 0
    groups_dropped: dict[str, int] = {}
    evaluated_step: int | None = None
    eval_reward: float | None = None
    """The held-out reward at `evaluated_step`."""
    unreported_row: dict[str, int | float] | None = None
    """This step's metrics, until the callbacks have had them."""

    @property
    def groups_settled(self) -> int:
        return self.groups_trained + sum(self.groups_dropped.values())

    @property
    def present_reward(self) -> float | None:
        """The held-out reward of this very step."""
        return self.eval_reward if self.evaluated_step == self.step else None

    def advance(self, batch: Batch) -> None:
        samples = batch.samples
        self.step = batch.step
        self.rollouts_trained += len(samples)
        self.tokens_trained += sum(sample.rollout.sampled_tokens for sample in samples)
        self.groups_trained += batch.groups
        for reason, count in batch.dropped.items():
            self.drop(count, reason)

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
