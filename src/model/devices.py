"""Choosing where a model runs."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..core.errors import UserError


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
