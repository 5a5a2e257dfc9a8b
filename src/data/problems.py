"""What an environment hands to a buffer."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset
from numpy.typing import NDArray

from ..core.errors import UserError
from ..core.records import Problem
from .arrow import column
from .history_columns import user_columns
from .ids import IdIndex, problem_ids

ENVIRONMENT_COLUMN = "environment"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProblemSet:
    dataset: Dataset
    """The user's rows, unchanged."""
    read: Callable[[str, Mapping[str, Any]], Problem]
    """Makes a problem of an id and a row."""
    shares: Mapping[str, float] | None = None
    """In a run with several environments, the weight in the draws of each value of `environment`."""
    graders: Mapping[str, int] = field(default_factory=dict)
    """The fingerprint of each environment's grader. The only environment of a run goes by ""."""
    keeps_scores: bool = False
    """Whether a history counts even if another grader gave it."""
    is_graded: bool = True
    """Otherwise every rollout gets a 0, which is kept out of the history."""

    def __len__(self) -> int:
        return len(self.dataset)


class Catalog:
    """It never opens its files again, so they may be moved or deleted while it is in use."""

    def __init__(self, problems: ProblemSet, user_names: Mapping[str, str] | None = None) -> None:
        self.problems = problems
        self.dataset = problems.dataset
        self.user_names = user_columns(self.dataset) if user_names is None else user_names
        self.ids: pa.Array = problem_ids(self.dataset).combine_chunks()
        self.index = IdIndex(self.ids)
        self.environment_of = np.zeros(len(self.ids), np.int16)
        """For each row, an index into `environments`."""
        self.environments = [""]
        self.shares = {"": 1.0}
        if problems.shares:
            self._split_by_environment(problems.shares)

    def __len__(self) -> int:
        return len(self.ids)

    def id_of(self, row: int) -> str:
        return str(self.ids[row].as_py())

    def graders(self) -> NDArray[np.int64]:
        """For each row, the fingerprint of the grader that would score it now, or 0."""
        return np.array([self.problems.graders.get(name, 0) for name in self.environments])[
            self.environment_of
        ]

    def problem(self, row: int) -> Problem:
        cells = self.dataset[row]
        return self.problems.read(
            self.id_of(row), {name: cells[old] for old, name in self.user_names.items()}
        )

    def _split_by_environment(self, shares: Mapping[str, float]) -> None:
        names = pa.repeat("", len(self))
        if ENVIRONMENT_COLUMN in self.dataset.column_names:
            names = column(self.dataset, ENVIRONMENT_COLUMN).cast(pa.string()).fill_null("")
        self.environments = sorted(pc.unique(names).to_pylist())
        self.environment_of = pc.index_in(names, pa.array(self.environments)).to_numpy().astype(np.int16)
        self.shares = {name: shares[name] for name in self.environments if shares.get(name)}
        if not self.shares:
            raise UserError(
                f"None of the buffer's problems belongs to this run's environments ({', '.join(shares)}). "
                "To resume with other environments, pass --ckpt.skip-buffer."
            )
        if absent := sorted(set(shares) - set(self.environments)):
            log.warning(
                "The buffer holds no problem of %s, so none is drawn. On a resume, --ckpt.skip-buffer "
                "reads the environments' problems anew.",
                ", ".join(absent),
            )
