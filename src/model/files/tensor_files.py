"""Reading and writing safetensors files one tensor at a time."""

import json
import mmap
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ...core.errors import UserError, first_line
from .source import INDEX_FILE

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


class Described(Protocol):
    @property
    def shape(self) -> torch.Size: ...
    @property
    def dtype(self) -> torch.dtype: ...


def size_of(tensor: Described) -> int:
    return tensor.shape.numel() * tensor.dtype.itemsize


@dataclass(frozen=True)
class LazyTensor:
    shape: torch.Size
    dtype: torch.dtype
    """What it is stored as. `read` may give more digits."""
    read: Callable[[], Tensor]

    def __getitem__(self, index: Any) -> Tensor:
        """This is how transformers reads a tensor from a file."""
        return self.read()[index]


class MappedWeights(Mapping[str, Tensor]):
    """Its tensors are for reading only. They stay valid, also if the files are deleted."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._tensors: dict[str, tuple[Tensor, mmap.mmap]] = {}
        self._last_read: mmap.mmap | None = None
        for file in files:
            try:
                self._map(file)
            except (OSError, SafetensorError) as error:
                raise UserError(f"Cannot read the weights in {file}: {first_line(error)}") from error

    def _map(self, file: Path) -> None:
        # The library checks the file and types its tensors, but cannot let go of their pages.
        checked = load_file(file)
        with file.open("rb") as opened:
            pages = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_COPY)
        start = 8 + int.from_bytes(pages[:8], "little")
        header = json.loads(pages[8:start])
        for name, tensor in checked.items():
            offset = start + header[name]["data_offsets"][0]
            if tensor.numel() and offset % tensor.element_size() == 0:
                flat = torch.frombuffer(pages, dtype=tensor.dtype, count=tensor.numel(), offset=offset)
                tensor = flat.view(tensor.shape)
            self._tensors[name] = tensor, pages

    def __getitem__(self, name: str) -> Tensor:
        if self._last_read is not None:
            self._last_read.madvise(mmap.MADV_DONTNEED)
        tensor, self._last_read = self._tensors[name]
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


class FileLayout:
    """Where tensors lie in a safetensors file. The library would need all of them at once, and new pages."""

    def __init__(self, tensors: Mapping[str, Described]) -> None:
        self.tensors = tensors
        entries, offsets, end = {}, {}, 0
        # The format allows no gaps, so the widest types come first, and each tensor is aligned.
        for name, tensor in sorted(tensors.items(), key=lambda item: (-item[1].dtype.itemsize, item[0])):
            offsets[name], end = end, end + size_of(tensor)
            kind, place = _TYPE_NAMES[tensor.dtype], [offsets[name], end]
            entries[name] = {"dtype": kind, "shape": list(tensor.shape), "data_offsets": place}
        text = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
        text += b" " * (-(8 + len(text)) % 64)
        self.header = len(text).to_bytes(8, "little") + text
        self.starts = {name: len(self.header) + offset for name, offset in offsets.items()}
        self.size = len(self.header) + end

    @property
    def sizes(self) -> dict[str, int]:
        return {name: size_of(tensor) for name, tensor in self.tensors.items()}

    def write(self, file: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """`tensors` may come in any order, from any device, and are rounded to the layout's types."""
        file.parent.mkdir(parents=True, exist_ok=True)
        # Written beside and renamed, so that a reader who has mapped the old file keeps it whole.
        unfinished = file.with_name(f"{file.name}.partial")
        try:
            with unfinished.open("wb") as opened:
                opened.write(self.header)
                for name, tensor in tensors:
                    opened.seek(self.starts[name])
                    flat = tensor.to("cpu", self.tensors[name].dtype).contiguous().view(-1)
                    opened.write(flat.view(torch.uint8).numpy().data)
            unfinished.replace(file)
        finally:
            unfinished.unlink(missing_ok=True)


def write_lazy(file: Path, tensors: Mapping[str, LazyTensor]) -> dict[str, int]:
    """Returns the bytes of each tensor."""
    layout = FileLayout(tensors)
    layout.write(file, ((name, tensors[name].read()) for name in layout.starts))
    return layout.sizes


def write_index(folder: Path, sizes: Mapping[str, Mapping[str, int]]) -> None:
    """For weights that lie in several files, given the bytes of each file's tensors."""
    index = {
        "metadata": {"total_size": sum(sum(tensors.values()) for tensors in sizes.values())},
        "weight_map": {name: file for file, tensors in sizes.items() for name in tensors},
    }
    (folder / INDEX_FILE).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n", encoding="utf-8")
