"""Tensors whose rows are spread over several processes. A plain tensor is its own only shard."""

from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    # Not `isinstance(tensor, DTensor)`: a run in one process should not pay for that import.
    return hasattr(tensor, "device_mesh")


def own_rows(tensor: Tensor) -> Tensor:
    """What this process holds of `tensor`, in the same memory."""
    sharded: Any = tensor
    return sharded.detach().to_local() if is_sharded(tensor) else tensor


@torch.no_grad()
def fill(tensor: Tensor, whole: Tensor) -> None:
    """Copy this process's rows of `whole` into `tensor`."""
    if is_sharded(tensor):
        sharded: Any = tensor
        rows = -(-len(whole) // sharded.device_mesh.size())
        whole = whole[sharded.device_mesh.get_local_rank() * rows :][:rows]
    own_rows(tensor).copy_(whole)
