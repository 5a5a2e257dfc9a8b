"""What the engine needs from a way of running the model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from .updates import Update


@dataclass(eq=False)
class Context:
    """The tokens of one sequence so far. The engine appends to them; a runner only reads."""

    tokens: list[int]
    prompt_length: int = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)


@dataclass(frozen=True)
class Prediction:
    """The logits of the next token, on the model's device, for contexts whose tokens are equal."""

    logits: Tensor
    contexts: list[Context]


class Runner(Protocol):
    tokens_computed: int
    interleaves: bool
    """Whether sequences run side by side, and one may be forgotten and taken up again to the same bits."""

    def recall(self, contexts: Sequence[Context]) -> list[Prediction]:
        """The predictions that are known without running the model."""

    def predict(self, contexts: Sequence[Context]) -> list[Prediction]:
        """Do a bounded amount of work, for the earliest contexts first. Some may get no prediction yet."""

    def forget(self, context: Context) -> None:
        """The context has ended, or is paused."""

    def load(self, update: Update) -> None:
        """Copy in new weights, while no context is open, and drop all that the old ones computed."""

    def release(self) -> None:
        """Let go of what memory it can, while no context is open. `load` comes next."""
