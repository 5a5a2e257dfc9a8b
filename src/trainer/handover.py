"""The model's weights for a server: in its precision, a layer at a time, through shared memory or a file."""

import json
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

from ..model.shards import gather, is_sharded, layer_of
from ..model.source import WEIGHTS_FILE
from ..model.weights import as_stored, config_files, named_weights

_TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


@dataclass(frozen=True)
class HandOver:
    """How a run's servers take its weights. Only `slot` may change from one version to the next."""

    dtype: Literal["float32", "bfloat16"] = "float32"
    """Of the matrices. Vectors stay as they are."""
    as_published: bool = True
    """Whether tensors are named and split as in the model's published files, or as in memory."""
    slot: int | None = None
    """Which shared memory to write over, or None for a file."""


class WeightWriter:
    """Every rank calls it, since a sharded tensor must be gathered. The first rank writes."""

    def __init__(self, model: PreTrainedModel, rank: int) -> None:
        self._model, self._rank = model, rank
        self._shared: dict[int, _SharedFile] = {}

    def write(self, folder: Path, how: HandOver) -> None:
        dtype: torch.dtype = getattr(torch, how.dtype)
        weights = named_weights(self._model)
        tensors = self._whole_tensors(weights, dtype, how.as_published)
        if self._rank > 0:
            for _ in tensors:
                pass
            return
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in config_files(self._model).items():
            (folder / name).write_text(text, encoding="utf-8")
        file = folder / WEIGHTS_FILE
        file.unlink(missing_ok=True)
        if how.slot is not None and how.slot not in self._shared:
            with suppress(OSError):  # A sandbox may forbid it, and then a file will do.
                self._shared[how.slot] = _SharedFile(self._layout(weights, dtype, how.as_published))
        if how.slot in self._shared:
            shared = self._shared[how.slot]
            for name, tensor in tensors:
                shared.tensors[name].copy_(tensor)
            file.symlink_to(shared.path)
            return
        layout = self._layout(weights, dtype, how.as_published)
        with file.open("wb") as opened:
            opened.write(layout.header)
            for name, tensor in tensors:
                opened.seek(layout.starts[name])
                flat = tensor.to("cpu", layout.tensors[name].dtype).contiguous().view(-1)
                opened.write(flat.view(torch.uint8).numpy().data)

    def _layout(self, weights: dict[str, Tensor], dtype: torch.dtype, as_published: bool) -> "_Layout":
        empty = {
            name: torch.empty(tensor.shape, dtype=_sent_as(tensor, dtype), device="meta")
            for name, tensor in weights.items()
        }
        return _Layout(as_stored(self._model, empty) if as_published else empty)

    def _whole_tensors(
        self, weights: dict[str, Tensor], dtype: torch.dtype, as_published: bool
    ) -> Iterator[tuple[str, Tensor]]:
        """By layers, because a model's published files may join or split the tensors of one."""
        layers: dict[str, list[str]] = {}
        for name in weights:
            layers.setdefault(layer_of(name), []).append(name)
        for names in layers.values():
            layer = {name: _whole(weights[name], dtype) for name in names}
            yield from (as_stored(self._model, layer) if as_published and self._rank == 0 else layer).items()


def _sent_as(tensor: Tensor, dtype: torch.dtype) -> torch.dtype:
    return dtype if tensor.dim() > 1 and tensor.is_floating_point() else tensor.dtype


def _whole(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """What must travel is rounded first. What lies here already is rounded as it is copied into place."""
    is_here = tensor.is_cpu and not is_sharded(tensor)
    return tensor if is_here else gather(tensor.to(_sent_as(tensor, dtype)))


class _Layout:
    """Where tensors lie in a safetensors file. The library would need all of them at once, and new pages."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors
        entries, offsets, end = {}, {}, 0
        # The format allows no gaps, so the widest types come first, and each tensor is aligned.
        for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
            offsets[name], end = end, end + tensor.nbytes
            kind, place = _TYPE_NAMES[tensor.dtype], [offsets[name], end]
            entries[name] = {"dtype": kind, "shape": list(tensor.shape), "data_offsets": place}
        text = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
        text += b" " * (-(8 + len(text)) % 64)
        self.header = len(text).to_bytes(8, "little") + text
        self.starts = {name: len(self.header) + offset for name, offset in offsets.items()}
        self.size = len(self.header) + end


class _SharedFile:
    """A file in memory. It has no name, so it ends with this process, and /dev/shm's size is no limit."""

    def __init__(self, layout: _Layout) -> None:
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
            name: content[layout.starts[name] :][: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for name, tensor in layout.tensors.items()
        }
