"""Choosing where a model runs."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from ..core.errors import UserError

NARROWEST_IN_BFLOAT16 = 256
"""On a CPU, a narrower model spends more on converting than its products gain."""


def pick_device(name: str) -> torch.device:
    """The device for "auto", "cpu", "cuda" or "cuda:N"."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::([0-9]+))?", name)
    if match is None:
        raise UserError(f"Unknown device {name}. Use auto, cpu, cuda or cuda:N.")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise UserError(f"The device {name} is not available: torch sees {count} GPUs.")
    return torch.device("cuda", index)


def pick_dtype(name: str, device: torch.device, width: Callable[[], int]) -> torch.dtype:
    """The precision for "auto", "float32" or "bfloat16", for a model whose states have this width."""
    if device.type == "cuda":
        is_fast = torch.cuda.get_device_capability(device) >= (8, 0)
        if name == "bfloat16" and not is_fast:
            raise UserError(f"{torch.cuda.get_device_name(device)} has no bfloat16. Set dtype to float32.")
    else:
        is_fast = name == "auto" and cpu_has_bfloat16() and width() >= NARROWEST_IN_BFLOAT16
    return torch.bfloat16 if name == "bfloat16" or (name == "auto" and is_fast) else torch.float32


def cpu_has_bfloat16() -> bool:
    """Whether it has the instructions. Others emulate them, at a fraction of float32's speed."""
    return torch.cpu._is_avx512_bf16_supported()


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Queue a copy to the device. An ordinary one would wait for all the work that is ahead of it."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def describe_shortage(error: torch.OutOfMemoryError) -> str:
    """The figures in torch's message, without its paragraph on the allocator."""
    figures = re.search(
        r"Tried to allocate (.+?)\. (GPU \d+) has .*? of (.+?) of which (.+?) is free", str(error)
    )
    if figures is None:
        return "The GPU is out of memory."
    return "{1} is out of memory: {0} more was needed, with {3} of {2} free.".format(*figures.groups())


@contextmanager
def must_fit(advice: str) -> Iterator[None]:
    """What does not fit before any work has begun is a matter of settings."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(f"{describe_shortage(error)} {advice}") from error
