"""Tensors whose rows are spread over several processes. A plain tensor is its own only shard."""

import mmap
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Share:
    """What one of several processes reads of a model: its own rows of the tensors that have these shapes."""

    rank: int = 0
    world_size: int = 1
    shapes: frozenset[torch.Size] = frozenset()

    @classmethod
    def of(cls, tensors: Collection[Tensor]) -> "Share":
        """For filling `tensors`. A shape that only some of them have sharded is read whole."""
        sharded: list[Any] = [tensor for tensor in tensors if is_sharded(tensor)]
        if not sharded:
            return cls()
        mesh, whole = sharded[0].device_mesh, {tensor.shape for tensor in tensors if not is_sharded(tensor)}
        return cls(mesh.get_local_rank(), mesh.size(), frozenset(tensor.shape for tensor in sharded) - whole)

    def rows(self, count: int) -> slice:
        each = -(-count // self.world_size)
        return slice(self.rank * each, (self.rank + 1) * each)

    def copy(self, tensor: Tensor, device: torch.device | str, dtype: torch.dtype) -> Tensor:
        """Of the same shape. The other processes' rows are neither read nor given memory."""
        dtype = dtype if tensor.is_floating_point() else tensor.dtype
        if tensor.shape not in self.shapes:
            return tensor.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
        pages = mmap.mmap(-1, tensor.numel() * dtype.itemsize, mmap.MAP_PRIVATE)
        copy = torch.frombuffer(pages, dtype=dtype).view(tensor.shape)
        # By the first row, every process tells alike whether a stored output layer repeats the embedding.
        for rows in (slice(1), self.rows(len(tensor))):
            copy[rows] = tensor[rows]
        return copy


WHOLE = Share()


def is_sharded(tensor: Tensor) -> bool:
    # Not `isinstance(tensor, DTensor)`: a run in one process should not pay for that import.
    return hasattr(tensor, "device_mesh")


def own_rows(tensor: Tensor) -> Tensor:
    """What this process holds of `tensor`, in the same memory."""
    sharded: Any = tensor
    return sharded.detach().to_local() if is_sharded(tensor) else tensor


def gather(tensor: Tensor) -> Tensor:
    """All its rows. Every process must ask for them."""
    sharded: Any = tensor
    return sharded.full_tensor() if is_sharded(tensor) else tensor


def layer_of(name: str) -> str:
    """What a tensor's name shares with the others of its layer."""
    match = re.match(r".*?\.\d+\.", name)
    return match[0] if match else name


@torch.no_grad()
def fill(tensor: Tensor, whole: Tensor) -> None:
    """Copy this process's rows of `whole` into `tensor`."""
    if is_sharded(tensor):
        whole = whole[Share.of([tensor]).rows(len(whole))]
    own_rows(tensor).copy_(whole)
