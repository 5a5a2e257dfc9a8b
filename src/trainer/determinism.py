"""What makes a step's bits follow from its inputs alone."""

import logging
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

logger = logging.getLogger(__name__)

MODES = {"cpu": "warn", "cuda": "error"}
_UNORDERED = re.compile(r"(.+?) does not have a deterministic implementation")


class Determinism:
    """By default, threads race to add up gradients: of `tensor[indices]`, and on a GPU also of attention.

    torch orders attention only in its strict mode, which raises at any operation that it cannot order.
    """

    def __init__(self, device: torch.device, *, is_wanted: bool) -> None:
        self._device = device
        self._mode = MODES[device.type] if is_wanted else "default"
        self.inexact_reason = None if is_wanted else "trainer.deterministic is off"
        """Why a resumed run would not match its twin bit for bit, if it would not."""

    @contextmanager
    def repeatable(self, seed: int) -> Iterator[None]:
        """Whatever a model draws at random inside follows from `seed`, so no generator needs saving."""
        with _seeded(self._device, seed), _kernels(self._mode):
            yield

    def rehearse(self, run_pass: Callable[[], None]) -> None:
        """Find out before the first step whether the model needs an operation that has no fixed order."""
        if self._mode != "error":
            return
        # By warnings, since an error would leave a sharded model in mid-pass.
        with warnings.catch_warnings(record=True) as caught, _seeded(self._device, 0), _kernels("warn"):
            warnings.simplefilter("always")
            run_pass()
        for warning in caught:
            self._give_up_at(str(warning.message))

    def gives_way_to(self, error: BaseException | None) -> bool:
        """Whether `error` was strict mode's, which is then off. A rehearsal cannot take every path."""
        if not self._give_up_at(str(error)):
            return False
        logger.warning("From here on, a resume will not be bit for bit: %s.", self.inexact_reason)
        return True

    def _give_up_at(self, complaint: str) -> bool:
        if self._mode != "error" or (found := _UNORDERED.match(complaint)) is None:
            return False
        self._mode = "default"
        self.inexact_reason = f"the model needs {found[1]}, which adds in no fixed order on a GPU"
        return True


@contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        yield


@contextmanager
def _kernels(mode: str) -> Iterator[None]:
    settings: Any = torch.utils.deterministic
    before, fills = torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory
    settings.fill_uninitialized_memory = False
    torch.set_deterministic_debug_mode(mode)
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)
        settings.fill_uninitialized_memory = fills
