"""Weight files, mapped so that a pass over them keeps one tensor in this process's memory at a time."""

import json
import mmap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from rlcore.errors import UserError, first_line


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
