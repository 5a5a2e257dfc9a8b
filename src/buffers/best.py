"""The best rollout of each problem, as the text that its row holds."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset
from numpy.typing import NDArray

from ..core.records import Group, conversation_of
from ..data.arrow import BATCH_ROWS, column
from ..data.history_columns import BEST_COLUMN, BEST_START, history_columns
from .history import Floats


@dataclass(frozen=True)
class BestRollouts:
    """The dataset's cells stay on disk. Only those that were bettered since are in memory."""

    rewards: Floats
    """By row, and minus infinity where there is no rollout."""
    is_whole: NDArray[np.bool_]
    stored: pa.ChunkedArray | None
    newer: dict[int, str]

    type = pa.string()

    @classmethod
    def blank(cls, size: int) -> Self:
        return cls(np.full(size, -np.inf), np.zeros(size, np.bool_), None, {})

    @classmethod
    def read(cls, dataset: Dataset, forget: NDArray[np.bool_]) -> Self:
        """The rows in `forget` have none, and neither has a cell that we did not write."""
        best = cls.blank(len(dataset))
        if BEST_COLUMN not in history_columns(dataset):
            return best
        cells = column(dataset, BEST_COLUMN)
        for start in range(0, len(cells), 8 * BATCH_ROWS):
            part = slice(start, start + 8 * BATCH_ROWS)
            found = pc.extract_regex(cells[part].cast(pa.large_string()), BEST_START)
            rewards, endings = found.combine_chunks().flatten()
            best.rewards[part] = rewards.cast(pa.float64()).fill_null(-np.inf)
            best.is_whole[part] = pc.equal(endings, "stop").fill_null(False)
        best.rewards[forget] = -np.inf
        return cls(best.rewards, best.is_whole, cells, {})

    def copy(self) -> Self:
        return type(self)(self.rewards.copy(), self.is_whole.copy(), self.stored, dict(self.newer))

    def record(self, row: int, group: Group) -> None:
        """Of equal rewards, one that was not cut off, and then the latest."""
        chosen, rank = None, (float(self.rewards[row]), bool(self.is_whole[row]))
        for rollout in group.rollouts:
            if (
                rollout.reward is not None
                and (own := (rollout.reward, rollout.finish_reason == "stop")) >= rank
            ):
                chosen, rank = rollout, own
        if chosen is not None:
            self.rewards[row], self.is_whole[row] = rank
            head: Mapping[str, object] = {"reward": float(rank[0]), "finish_reason": chosen.finish_reason}
            said = {"completion": chosen.completion, **conversation_of(chosen)}
            self.newer[row] = json.dumps({**head, "policy_version": chosen.origin.policy_version, **said})

    def first_turn(self, row: int) -> str:
        """Of a row that has a rollout. Empty for an agent's, whose completion is not a turn of the model."""
        cell = self.newer.get(row) or (self.stored[row].as_py() if self.stored is not None else "")
        with suppress(ValueError, LookupError, TypeError):
            rollout = json.loads(cell)
            turn = rollout["messages"][0]["content"] if "messages" in rollout else rollout["completion"]
            return "" if "branches" in rollout else str(turn)
        return ""

    def slice(self, start: int, length: int) -> pa.Array:
        """Some of the column. All of it may not fit in memory."""
        rows = np.flatnonzero(np.isfinite(self.rewards[start : start + length])).tolist()
        cells: list[str | None] = [None] * length
        stored = self.stored.slice(start, length).to_pylist() if rows and self.stored is not None else cells
        for at in rows:
            cells[at] = self.newer.get(start + at, stored[at])
        return pa.array(cells, self.type)
