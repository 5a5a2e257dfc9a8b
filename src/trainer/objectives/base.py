"""What an algorithm gives the trainer: the gradients of a step, one for each update."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from ...core.records import Sample
from ...core.stateful import Stateful
from ..batching.packing import MicroBatch
from ..communicator import Communicator


@dataclass
class GradientReport:
    """Adds up the passes of one gradient."""

    trainable_tokens: int
    trained_tokens: int = 0
    """The trainable tokens of the rollouts that add to the gradient."""
    computed_tokens: int = 0
    """What went through the model, prompts and padding included."""
    loss: float = 0.0
    metrics: dict[str, float] = field(default_factory=dict)
    """Figures of the whole gradient."""
    _sums: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, batch: MicroBatch, shares: Tensor, by_token: Mapping[str, Tensor]) -> None:
        """Add to the parameters' `.grad` the gradient of a pass, given each token's share of the loss."""
        loss = shares.sum()
        if batch.is_filler:
            (loss * 0).backward()
            return
        loss.backward()
        self.loss += loss.item()
        self.trained_tokens += len(shares)
        self.computed_tokens += batch.layout.input_ids.numel()
        for name, values in by_token.items():
            self._sums[name] += values.sum().item()

    def pool(self, team: Communicator) -> None:
        """From this rank's passes to those of all ranks."""
        counts = team.gather((self.trained_tokens, self.computed_tokens, self.loss, dict(self._sums)))
        trained, computed, losses, sums = zip(*counts, strict=True)
        self.trained_tokens, self.computed_tokens, self.loss = sum(trained), sum(computed), sum(losses)
        self._sums.clear()
        for of_rank in sums:
            for name, total in of_rank.items():
                self._sums[name] += total

    @property
    def token_means(self) -> dict[str, float]:
        """Over the trained tokens, so empty if there are none."""
        return {name: total / self.trained_tokens for name, total in self._sums.items()}


Gradient = Callable[[threading.Event], GradientReport]
"""Adds a gradient to the parameters' `.grad`. Raises `StepCancelled` if the event is set meanwhile."""


class Objective(Protocol):
    def gradients(
        self, samples: Sequence[Sample], step: int, cancelled: threading.Event
    ) -> Iterator[Gradient]:
        """At least one. The trainer updates the weights with each before it asks for the next.

        A step can be cancelled until its first update, so change no state before the first is done.
        """

    def parts(self) -> dict[str, Stateful]:
        """What it keeps between steps, apart from weights."""
        return {}
