"""What an environment hands to a buffer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rlcore.records import Problem

if TYPE_CHECKING:
    from datasets import Dataset

ENVIRONMENT_COLUMN = "environment"


@dataclass(frozen=True)
class ProblemSet:
    dataset: "Dataset"
    """The user's rows, unchanged."""
    read: Callable[[str, Mapping[str, Any]], Problem]
    """Makes a problem of an id and a row."""
    shares: Mapping[str, float] | None = None
    """In a run with several environments, the weight in the draws of each value of `environment`."""

    def __len__(self) -> int:
        return len(self.dataset)
