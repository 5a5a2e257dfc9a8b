"""What a part of a run offers in order to be checkpointed."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol


@dataclass(frozen=True)
class Slot:
    """A part's place in a checkpoint."""

    root: Path
    """The checkpoint's folder, for what users open themselves: `model/`, `buffer/`, `progress.json`."""
    name: str

    @property
    def state(self) -> Path:
        """The folder for the rest of the part's state. Whoever writes there creates it."""
        return self.root / "state" / self.name


Snapshot = Callable[[Slot], None]
"""Writes the state as it was when the snapshot was taken. Runs on another thread while the run goes on."""


class Stateful(Protocol):
    def snapshot(self) -> Snapshot:
        """Copy whatever may change, and no more: the run waits for this."""

    def restore(self, slot: Slot) -> None:
        """Take on the saved state, in place."""


def json_snapshot(text: str) -> Snapshot:
    """The snapshot of a part whose whole state is one JSON document."""

    def write(slot: Slot) -> None:
        slot.state.mkdir(parents=True, exist_ok=True)
        (slot.state / "state.json").write_text(text, encoding="utf-8")

    return write


def read_json_snapshot(slot: Slot) -> str:
    return (slot.state / "state.json").read_text(encoding="utf-8")
