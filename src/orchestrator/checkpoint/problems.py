"""`held_out/`, which with `buffer/` lets a run resume whatever has become of its data."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from datasets import Dataset

from ...buffers.storage.writing import ExportedRows, write_folder
from ...core.stateful import Slot, Snapshot

HELD_OUT = "held_out"


@dataclass(frozen=True)
class HeldOutPart:
    rows: Mapping[str | None, Dataset]
    """By environment. The only one of a run goes by None."""

    def snapshot(self) -> Snapshot:
        def write(slot: Slot) -> None:
            for name, dataset in self.rows.items():
                write_folder(ExportedRows.whole(dataset), _folder(slot.root, name))

        return write

    def restore(self, slot: Slot) -> None:
        """They are read before the task is built."""


def read_held_out(checkpoint: Path, name: str | None) -> Dataset | None:
    return read_rows(_folder(checkpoint, name))


def read_rows(folder: Path) -> Dataset | None:
    return Dataset.load_from_disk(str(folder.absolute()), keep_in_memory=False) if folder.is_dir() else None


def _folder(checkpoint: Path, name: str | None) -> Path:
    return checkpoint / HELD_OUT / (f"env_{name}" if name else "")
