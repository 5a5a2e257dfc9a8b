"""The model's weights for a server: in its precision, a layer at a time, through shared memory or a file."""

import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..model.files.shards import gather, is_sharded
from ..model.files.source import WEIGHTS_FILE
from ..model.files.stored_names import by_layer
from ..model.files.tensor_files import FileLayout, size_of
from ..model.original import Original
from ..model.weights import named_weights


@dataclass(frozen=True)
class HandOver:
    """How a run's servers take its weights. Only `slot` may change from one version to the next."""

    dtype: Literal["float32", "bfloat16"] = "float32"
    """Of the matrices. Vectors stay as they are."""
    as_published: bool = True
    """Whether it is a whole folder in the form of the source, or only the tensors as they are in memory."""
    slot: int | None = None
    """Which shared memory to write over, or None for a file."""


class WeightWriter:
    """Every rank calls it, since a sharded tensor must be gathered. The first rank writes."""

    def __init__(self, model: PreTrainedModel, original: Original, rank: int) -> None:
        self._model, self._original, self._rank = model, original, rank
        self._shared: dict[int, _SharedFile] = {}
        self._layouts: dict[tuple[str, bool], FileLayout] = {}

    def write(self, folder: Path, how: HandOver) -> None:
        weights = named_weights(self._model)
        tensors = self._whole_tensors(weights, how)
        if self._rank > 0:
            for _ in tensors:
                pass
            return
        layout = self._layout(weights, how)
        file = folder / (self._original.file_name() if how.as_published else WEIGHTS_FILE)
        if how.as_published:
            self._original.write_rest(folder, {file.name: layout.sizes}, how.dtype)
        else:
            self._original.write_config(folder, how.dtype)
        file.unlink(missing_ok=True)
        if how.slot is not None and how.slot not in self._shared:
            with suppress(OSError):  # A sandbox may forbid it, and then a file will do.
                self._shared[how.slot] = _SharedFile(layout)
        if how.slot not in self._shared:
            return layout.write(file, tensors)
        shared = self._shared[how.slot]
        for name, tensor in tensors:
            shared.tensors[name].copy_(tensor)
        file.symlink_to(shared.path)

    def _layout(self, weights: dict[str, Tensor], how: HandOver) -> FileLayout:
        if (key := (how.dtype, how.as_published)) not in self._layouts:
            empty = {
                name: torch.empty(tensor.shape, dtype=_sent_as(tensor, how), device="meta")
                for name, tensor in weights.items()
            }
            self._layouts[key] = self._original.layout(empty) if how.as_published else FileLayout(empty)
        return self._layouts[key]

    def _whole_tensors(self, weights: dict[str, Tensor], how: HandOver) -> Iterator[tuple[str, Tensor]]:
        """By layers, because a model's published files may join or split the tensors of one."""
        converts = how.as_published and self._rank == 0
        for names in by_layer(weights):
            layer = {name: _whole(weights[name], how) for name in names}
            yield from self._original.names.convert(layer) if converts else layer.items()
        if converts:
            yield from self._original.copied.items()


def _sent_as(tensor: Tensor, how: HandOver) -> torch.dtype:
    return getattr(torch, how.dtype) if tensor.dim() > 1 and tensor.is_floating_point() else tensor.dtype


def _whole(tensor: Tensor, how: HandOver) -> Tensor:
    """What must travel is rounded first. What lies here already is rounded as it is copied into place."""
    is_here = tensor.is_cpu and not is_sharded(tensor)
    return tensor if is_here else gather(tensor.to(_sent_as(tensor, how)))


class _SharedFile:
    """A file in memory. It has no name, so it ends with this process, and /dev/shm's size is no limit."""

    def __init__(self, layout: FileLayout) -> None:
        open_files = Path("/proc/self/fd").resolve()
        # Linux keeps the open files of a process with raised privileges from its own children too.
        if not hasattr(os, "memfd_create") or open_files.stat().st_uid != os.geteuid():
            raise OSError("No other process could open it.")
        descriptor = os.memfd_create("rl-weights")
        weakref.finalize(self, os.close, descriptor)
        self.path = open_files / str(descriptor)
        os.ftruncate(descriptor, layout.size)
        pages = mmap.mmap(descriptor, layout.size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        pages.write(layout.header)
        content = torch.frombuffer(pages, dtype=torch.uint8)
        self.tensors = {
            name: content[layout.starts[name] :][: size_of(tensor)].view(tensor.dtype).view(tensor.shape)
            for name, tensor in layout.tensors.items()
        }
