"""What every buffer remembers of each problem's rewards."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .config import RECENT_GROUPS

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class History:
    """Indexed by row. Arrays, not records, so that a million problems start and copy quickly."""

    attempts: NDArray[np.int64]
    mean: Floats
    recent: Floats
    """Each row's last group means, oldest first. Only the first `kept[row]` count."""
    kept: NDArray[np.int8]

    @classmethod
    def blank(cls, size: int) -> Self:
        recent = np.zeros((size, RECENT_GROUPS))
        return cls(np.zeros(size, np.int64), np.zeros(size), recent, np.zeros(size, np.int8))

    def copy(self) -> Self:
        return replace(self, **{name: array.copy() for name, array in vars(self).items()})

    def record(self, row: int, reward: float) -> None:
        self.attempts[row] += 1
        self.mean[row] += (reward - self.mean[row]) / self.attempts[row]
        recent = [*self.recent_of(row), reward][-RECENT_GROUPS:]
        self.recent[row, : len(recent)] = recent
        self.kept[row] = len(recent)

    def recent_of(self, row: int) -> tuple[float, ...]:
        return tuple(self.recent[row, : self.kept[row]].tolist())

    def latest(self, back: int = 0) -> Floats:
        """Each problem's latest group mean, or the one `back` groups before it. NaN where there is none."""
        positions = self.kept - 1 - back
        return np.where(positions >= 0, self.recent[np.arange(len(positions)), positions.clip(0)], np.nan)

    def columns(self) -> dict[str, pa.Array]:
        offsets = np.append(0, self.kept.cumsum())
        values = self.recent[np.arange(RECENT_GROUPS) < self.kept[:, None]]
        return {
            "attempts": pa.array(self.attempts),
            "reward_mean": pa.array(self.mean, mask=self.attempts == 0),
            "reward_recent": pa.ListArray.from_arrays(offsets, values),
        }
