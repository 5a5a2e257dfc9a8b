"""A buffer dataset outside a run: summed up, listed and filtered."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset
from numpy.typing import NDArray

from ..core.errors import UserError, suggest
from ..data.arrow import column
from ..data.breakdown import classify, values_of
from ..data.canonical import canonical_column
from ..data.history_columns import user_columns
from ..data.ids import problem_ids
from ..data.tables.names import fold_name
from .builtin import difficulties
from .config import DIFFICULTIES, DifficultyPoolConfig, Filter
from .picking import Picks
from .storage.reading import read_groups, read_history, require_history, scored_by_another

Mask = NDArray[np.bool_]

# A mean of rewards that all equal a bound can miss it in the last bit.
_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Selection:
    rows: NDArray[np.intp]
    dropped: dict[str, int]
    """By flag. A problem counts under the first that drops it."""


@dataclass(frozen=True)
class Bin:
    low: float
    high: float
    problems: int


@dataclass(frozen=True)
class Stats:
    problems: int
    never_tried: int
    solved: int
    attempts: int
    held_groups: int
    reward_mean: float | None
    pools: dict[str, int]
    histogram: list[Bin]


class StoredBuffer:
    def __init__(self, dataset: Dataset, graders: Collection[int] = ()) -> None:
        """With `graders`, a problem that none of them scored counts as never tried."""
        require_history(dataset, "Name a run, a checkpoint, or a dataset that one of them wrote.")
        self.dataset = dataset
        by_each = [scored_by_another(dataset, np.array(grader)) for grader in graders]
        forget = np.all(by_each, axis=0) if graders else None
        self._history, marks = read_history(dataset, forget)
        self._pools = difficulties(self._history, marks, DifficultyPoolConfig())
        self._tried = self._history.attempts > 0

    def stats(self) -> Stats:
        return self._stats(np.ones(len(self.dataset), np.bool_))

    def stats_by(self, name: str) -> dict[str, Stats]:
        """For each class of a column."""
        classes = classify(values_of(self.dataset, name))
        return {each: self._stats(classes.codes == code) for code, each in enumerate(classes.names)}

    @cached_property
    def _held_rows(self) -> list[int]:
        return [row for row, _ in read_groups(self.dataset, problem_ids(self.dataset).combine_chunks())]

    def _stats(self, among: Mask) -> Stats:
        means, pools = self._history.mean[self._tried & among], self._pools[among]
        return Stats(
            problems=len(pools),
            never_tried=len(pools) - len(means),
            solved=int(self._solved(Filter())[among].sum()),
            attempts=int(self._history.attempts[among].sum()),
            held_groups=int(among[self._held_rows].sum()),
            reward_mean=float(means.mean()) if len(means) else None,
            pools={name: int((pools == pool).sum()) for pool, name in enumerate(DIFFICULTIES)},
            histogram=_histogram(means),
        )

    def select(self, conditions: Filter, picks: Picks | None = None) -> Selection:
        kept, dropped = np.ones(len(self.dataset), np.bool_), {}
        for flag, failing in chain(self._failures(conditions), picks.failures(self.dataset) if picks else ()):
            dropped[flag] = int((kept & failing).sum())
            kept &= ~failing
        return Selection(np.flatnonzero(kept), dropped)

    def records(self, rows: NDArray[np.intp]) -> Iterator[dict[str, Any]]:
        """Each row's history, with the user's own columns under `row`."""
        ids, names = problem_ids(self.dataset), user_columns(self.dataset)
        for row in map(int, rows):
            cells = self.dataset[row]
            yield {
                "problem_id": ids[row].as_py(),
                "difficulty": DIFFICULTIES[self._pools[row]],
                "attempts": int(self._history.attempts[row]),
                "reward_mean": float(self._history.mean[row]) if self._tried[row] else None,
                "reward_recent": self._history.recent_of(row),
                "row": {name: cells[stored] for stored, name in names.items()},
            }

    def _failures(self, conditions: Filter) -> Iterator[tuple[str, Mask]]:
        mean, attempts = self._history.mean, self._history.attempts
        if conditions.drop_solved:
            yield "--drop-solved", self._solved(conditions)
        if conditions.min_reward is not None:
            yield "--min-reward", self._tried & (mean < conditions.min_reward - _TOLERANCE)
        if conditions.max_reward is not None:
            yield "--max-reward", self._tried & (mean > conditions.max_reward + _TOLERANCE)
        if conditions.min_attempts is not None:
            yield "--min-attempts", attempts < conditions.min_attempts
        if conditions.max_attempts is not None:
            yield "--max-attempts", attempts > conditions.max_attempts
        if conditions.difficulty:
            yield "--difficulty", ~np.isin(self._pools, [*map(DIFFICULTIES.index, conditions.difficulty)])
        if conditions.task:
            yield "--task", ~has_task(self.dataset, conditions.task)

    def _solved(self, conditions: Filter) -> Mask:
        bar = (1.0 if conditions.solved_at is None else conditions.solved_at) - _TOLERANCE
        reached = [self._history.latest(back) >= bar for back in range(conditions.last or 1)]
        return np.asarray(np.all(reached, axis=0))


def has_task(dataset: Dataset, wanted: list[str]) -> Mask:
    name = next((name for name in dataset.column_names if fold_name(name) == "task"), None)
    if name is None:
        raise UserError("--task reads the task column, and the dataset has none.")
    tasks = canonical_column(column(dataset, name)).fill_null("default")
    known = sorted(pc.unique(tasks).to_pylist())
    for name in wanted:
        if name not in known:
            raise UserError(f"No problem has the task {name!r}.{suggest(name, known)}")
    return np.asarray(pc.is_in(tasks, pa.array(wanted)))


def _histogram(means: NDArray[np.float64]) -> list[Bin]:
    if not len(means):
        return []
    low, high = min(0.0, float(means.min())), max(1.0, float(means.max()))
    edges = [low + (high - low) * tenth / 10 for tenth in range(11)]
    counts = np.bincount(np.searchsorted(edges[1:-1], means + _TOLERANCE), minlength=10)
    return [Bin(*bounds, int(count)) for bounds, count in zip(pairwise(edges), counts, strict=True)]
