"""Tensors whose rows are spread over several processes. A plain tensor is its own only shard."""

import re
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
        sharded: Any = tensor
        rows = -(-len(whole) // sharded.device_mesh.size())
        whole = whole[sharded.device_mesh.get_local_rank() * rows :][:rows]
    own_rows(tensor).copy_(whole)
