"""Bounded stores of token-level experience, which can be saved and restored."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor
from torch.utils.data import DataLoader

from rlcore.errors import UserError
from rlcore.stateful import Slot, Snapshot
from trainer.elements import ILQLBatch, ILQLElement, PPORLBatch, PPORLElement
from trainer.pipelines import BasePipeline, Prepare

T = TypeVar("T")


class BaseRolloutStore(BasePipeline[T]):
    """Holds the latest `capacity` elements, or with -1 all of them. Do not change an element once pushed."""

    element_type: type[T] | None = None
    """A dataclass of tensors and JSON values. A store that names one takes no other, and can be saved."""

    def __init__(self, capacity: int = -1) -> None:
        if capacity < 1 and capacity != -1:
            raise ValueError(f"capacity must be 1 or more, or -1 for no limit, not {capacity}.")
        self.capacity = capacity
        self.history: list[T] = []

    def __len__(self) -> int:
        return len(self.history)

    def __getitem__(self, index: int) -> T:
        return self.history[index]

    def push(self, exps: Iterable[T]) -> None:
        """Add elements. Beyond the capacity, the oldest go."""
        added = list(exps)
        for element in added:
            if self.element_type is not None and not isinstance(element, self.element_type):
                raise TypeError(
                    f"The store holds {self.element_type.__name__}, not {type(element).__name__}."
                )
        self.history += added
        if self.capacity != -1:
            del self.history[: -self.capacity]

    def clear_history(self) -> None:
        self.history = []

    def save(self, folder: Path | str) -> None:
        _write(self.history, self._saved_type(), Path(folder))

    def load(self, folder: Path | str) -> None:
        """Hold what `save` wrote, and nothing else."""
        try:
            elements = _read(self._saved_type(), Path(folder))
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise UserError(f"Cannot read the store in {folder}: {error}") from error
        self.clear_history()
        self.push(elements)

    def snapshot(self) -> Snapshot:
        elements, kind = list(self.history), self._saved_type()
        return lambda slot: _write(elements, kind, slot.state)

    def restore(self, slot: Slot) -> None:
        self.load(slot.state)

    def _saved_type(self) -> type[T]:
        if self.element_type is None:
            raise TypeError(f"{type(self).__name__} needs an element_type to be saved or loaded.")
        return self.element_type


class PPORolloutStorage(BaseRolloutStore[PPORLElement]):
    element_type = PPORLElement

    def __init__(self, pad_token_id: int, capacity: int = -1) -> None:
        super().__init__(capacity)
        self.pad_token_id = pad_token_id

    def collate(self, elements: list[PPORLElement]) -> PPORLBatch:
        return PPORLBatch.collate(self.pad_token_id, elements)


class ILQLRolloutStorage(BaseRolloutStore[ILQLElement]):
    element_type = ILQLElement

    def collate(self, elements: list[ILQLElement]) -> ILQLBatch:
        return ILQLBatch.collate(elements)

    def create_loader(
        self,
        batch_size: int,
        shuffle: bool = True,
        prep_fn: Prepare | None = None,
        num_workers: int = 0,
        *,
        drop_last: bool = True,
        seed: int | None = None,
        start: int = 0,
    ) -> DataLoader[ILQLElement]:
        """As for any pipeline, but by default it shuffles and leaves out a short last batch."""
        return super().create_loader(
            batch_size, shuffle, prep_fn, num_workers, drop_last=drop_last, seed=seed, start=start
        )


def _write(elements: Sequence[Any], kind: Any, folder: Path) -> None:
    """The tensors of one field and type lie end to end, since a file's list of tensors has a size limit."""
    runs: dict[str, list[Tensor]] = {}
    rows = []
    for element in elements:
        row: dict[str, Any] = {"values": {}, "tensors": {}}
        for name in (field.name for field in fields(kind)):
            value = getattr(element, name)
            if isinstance(value, Tensor):
                run = f"{name}:{value.dtype}"
                runs.setdefault(run, []).append(value.detach().cpu().flatten())
                row["tensors"][run] = list(value.shape)
            else:
                row["values"][name] = value
        rows.append(row)
    folder.mkdir(parents=True, exist_ok=True)
    joined = {run: torch.cat(parts) for run, parts in runs.items()}
    (folder / "elements.safetensors").write_bytes(save(joined))
    (folder / "elements.json").write_text(json.dumps({"type": kind.__name__, "rows": rows}), encoding="utf-8")


def _read(kind: type[T], folder: Path) -> list[T]:
    saved = json.loads((folder / "elements.json").read_bytes())
    if saved["type"] != kind.__name__:
        raise ValueError(f"it holds {saved['type']}, not {kind.__name__}.")
    runs = load((folder / "elements.safetensors").read_bytes())
    taken = dict.fromkeys(runs, 0)

    def take(run: str, shape: list[int]) -> Tensor:
        start = taken[run]
        taken[run] += torch.Size(shape).numel()
        if taken[run] > len(runs[run]):
            raise ValueError("its two files do not belong together.")
        return runs[run][start : taken[run]].view(shape)

    return [
        kind(**row["values"], **{run.split(":")[0]: take(run, size) for run, size in row["tensors"].items()})
        for row in saved["rows"]
    ]
