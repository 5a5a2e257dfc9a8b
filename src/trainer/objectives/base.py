"""What an algorithm gives the trainer: a loss for each token, and the batches of a step's updates."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from ...core.errors import UserError
from ...core.stateful import Stateful
from ...model.heads import Heads
from ..batching.packing import MicroBatch
from ..batching.passes import Passes
from ..batching.segments import TrainBatch
from ..config import TrainerConfig


@dataclass(frozen=True)
class TokenLosses:
    losses: Tensor
    metrics: dict[str, Tensor]
    """Any number of values, most often one for each token. The step reports their means."""
    fault: str | None = None
    """Why the losses are no use. The ranks stay in step, and end it together before the update."""


class Objective:
    heads: Heads | None = None
    """Trained beside the model. New ones draw from torch's generator."""

    def __init__(self, config: TrainerConfig, passes: Passes, seed: int) -> None:
        self._passes = passes

    def minibatches(self, batch: TrainBatch, step: int) -> Iterator[TrainBatch]:
        """One for each update, with the columns that `losses` reads. At least one, however empty.

        A step can be cancelled, so change here nothing that a checkpoint holds.
        """
        yield batch

    def losses(self, batch: MicroBatch) -> TokenLosses:
        raise NotImplementedError

    def divisors(self, batch: MicroBatch, whole: TrainBatch) -> Tensor | int:
        """What each token's loss is divided by, so that an update's loss is a plain sum."""
        return whole.trainable_tokens

    def after_update(self, step: int) -> None:
        """At the end of a step that moved the weights."""

    def metrics(self) -> dict[str, float]:
        """Figures of the latest step as a whole."""
        return {}

    def parts(self) -> dict[str, Stateful]:
        """What it keeps between steps, apart from weights."""
        return {}

    def _head_sizes(self) -> tuple[int, int]:
        """Of the hidden state and of the vocabulary."""
        if (linear := self._passes.policy.head.linear) is None:
            raise UserError(
                f"{type(self).__name__} puts heads on the state before the model's output layer, and this "
                "model has no plain one. Use --algorithm grpo, rloo or sft."
            )
        return linear.in_features, linear.out_features
