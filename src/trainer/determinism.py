"""What makes a step's bits follow from its inputs alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def inexact_reason(device: torch.device) -> str | None:
    return None if device.type == "cpu" else "CUDA's backward kernels add in no fixed order"


@contextmanager
def repeatable(device: torch.device, seed: int) -> Iterator[None]:
    """Whatever a model draws at random inside follows from `seed`, so no generator needs saving."""
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.default_generators[device.index].manual_seed(seed)
            yield
        else:
            with _ordered_sums():
                yield


@contextmanager
def _ordered_sums() -> Iterator[None]:
    """By default, threads race to add up the gradient of `tensor[indices]`, which experts are routed by."""
    settings: Any = torch.utils.deterministic
    mode, fills = torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory
    settings.fill_uninitialized_memory = False
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        settings.fill_uninitialized_memory = fills
