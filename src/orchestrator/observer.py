"""How the loop tells a display or a tracker what it is doing. Nothing flows back."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal, Protocol

from orchestrator.batch import Batch

Phase = Literal["sampling", "sampling and training", "training", "evaluating", "saving"]


class Observer(Protocol):
    def on_phase(self, phase: Phase) -> None:
        """What the loop waits for from now on."""

    def on_step(self, batch: Batch, metrics: Mapping[str, float]) -> None:
        """A step's row of metrics, as it was logged."""

    def on_eval_progress(self, done: int, total: int) -> None:
        """In problems."""

    def on_evaluation(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def on_save(self, path: Path) -> None: ...
