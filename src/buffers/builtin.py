"""The curricula that come with `rl`."""

import math
from collections.abc import Callable
from statistics import pstdev

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel

from ..core.records import Group
from .base import Buffer, Candidate
from .config import DIFFICULTIES, AdaptiveConfig, DifficultyPoolConfig, OnlineDifficultyConfig
from .deck import next_turn
from .history import Floats, History
from .storage.reading import UNMARKED, Marks
from .storage.writing import number_column

EASY, NORMAL, HARD = range(len(DIFFICULTIES))


def classify(rewards: Floats, borders: DifficultyPoolConfig) -> NDArray[np.int8]:
    """The pool for each latest mean reward. A problem that has none (NaN) is normal."""
    easy, hard = rewards > borders.easy_border, rewards < borders.hard_border
    return np.where(easy, EASY, np.where(hard, HARD, NORMAL)).astype(np.int8)


def difficulties(history: History, marks: Marks, borders: DifficultyPoolConfig) -> NDArray[np.int8]:
    """Each problem's pool: as it is marked, or else by its latest mean reward."""
    return np.where(marks.difficulty == UNMARKED, classify(history.latest(), borders), marks.difficulty)


class SimpleBuffer(Buffer):
    pass


class OnlineDifficultyBuffer(Buffer):
    options: OnlineDifficultyConfig
    _events = ("dropped/too_easy", "dropped/too_hard", "dropped/stale")

    def judge(self, group: Group) -> str | None:
        reward = group.mean_reward
        assert reward is not None
        if reward > self.options.max_reward:
            return "too_easy"
        return "too_hard" if reward < self.options.min_reward else None

    def draws_needed(self, groups: int) -> int:
        # Rounded first, because 50 * 1.1 is 55.00000000000001.
        return math.ceil(round(super().draws_needed(groups) * self.options.oversampling_factor, 9))

    def _metadata_snapshot(self) -> Callable[[History], pa.Array]:
        return lambda history: number_column(reward=history.latest())


class DifficultyPoolBuffer(Buffer):
    class State(BaseModel):
        borders: tuple[float, float] | None = None
        credit: dict[str, dict[str, float]] = {}

    options: DifficultyPoolConfig
    state: State
    _pools = len(DIFFICULTIES)
    _events = tuple(f"moved/{old}_to_{new}" for old in DIFFICULTIES for new in DIFFICULTIES if old != new)

    def observe(self, group: Group) -> None:
        row = self._catalog.index.row(group.problem_id)
        old, new = int(self._pool_of[row]), int(classify(np.asarray(group.mean_reward), self.options))
        if new != old:
            self._pool_of[row] = new
            self._deck.move(row, self._deck.pile_of(row) - old + new)
            self._count(f"moved/{DIFFICULTIES[old]}_to_{DIFFICULTIES[new]}")

    def describe(self) -> str:
        sizes = self._sizes()
        pools = ", ".join(f"{sizes[f'pool/{name}']:,} {name}" for name in DIFFICULTIES)
        return f"{len(self):,} problems: {pools}"

    def _assign_pools(self, marks: Marks) -> NDArray[np.int8]:
        self._pool_of = difficulties(self._history, marks, self.options)
        borders = (self.options.hard_border, self.options.easy_border)
        if self.state.borders not in (None, borders):
            latest = self._history.latest()
            self._pool_of = np.where(np.isnan(latest), self._pool_of, classify(latest, self.options))
        self.state.borders = borders
        return self._pool_of

    def _choose_pool(self, environment: int) -> int:
        easy, hard = self.options.easy_fraction, self.options.hard_fraction
        fractions = {"easy": easy, "normal": round(1 - easy - hard, 12), "hard": hard}
        stocked = {
            name: fractions[name]
            for pool, name in enumerate(DIFFICULTIES)
            if self._deck.size(environment * self._pools + pool)
        }
        credit = self.state.credit.setdefault(self._catalog.environments[environment], {})
        return DIFFICULTIES.index(next_turn(stocked, credit))

    def _metadata_snapshot(self) -> Callable[[History], pa.Array]:
        pools = self._pool_of.copy()
        return lambda _: pa.array([f'{{"difficulty": "{name}"}}' for name in DIFFICULTIES]).take(pools)

    def _sizes(self) -> dict[str, int]:
        piles = range(len(self._catalog.environments) * self._pools)
        return super()._sizes() | {
            f"pool/{name}": sum(map(self._deck.size, piles[pool :: self._pools]))
            for pool, name in enumerate(DIFFICULTIES)
        }


class AdaptiveBuffer(Buffer):
    """A group teaches nothing unless its rewards differ, so draws follow each problem's recent spread."""

    class State(BaseModel):
        typical_spread: float = 0.0
        """A running mean over the groups that had any, which frees the chances from the rewards' scale."""

    options: AdaptiveConfig
    state: State
    _events = ("no_signal",)

    def chance(self, candidate: Candidate) -> float:
        spread = self._estimate(candidate._row, candidate.reward_recent)
        if math.isnan(spread) or spread > self.state.typical_spread:
            return 1.0
        return max(self.options.exploration, spread / self.state.typical_spread if spread else 0.0)

    def observe(self, group: Group) -> None:
        if len(group.rewards) < 2:
            return
        row, spread = self._catalog.index.row(group.problem_id), pstdev(group.rewards)
        self._spread[row] = self._blend(self._estimate(row, self._history.recent_of(row)[:-1]), spread)
        if spread:
            self.state.typical_spread = 0.95 * (self.state.typical_spread or spread) + 0.05 * spread
        else:
            self._count("no_signal")

    def _estimate(self, row: int, means: tuple[float, ...]) -> float:
        """NaN if unknown. Where another buffer left only group means, they are read as pass rates."""
        estimate = float(self._spread[row])
        if math.isnan(estimate) and all(0 <= mean <= 1 for mean in means):
            for mean in means:
                estimate = self._blend(estimate, math.sqrt(mean * (1 - mean)))
        return estimate

    def _blend(self, estimate: float, spread: float) -> float:
        decay = self.options.decay
        return spread if math.isnan(estimate) else decay * estimate + (1 - decay) * spread

    def _assign_pools(self, marks: Marks) -> NDArray[np.int8]:
        marked_by_hand = np.isin(marks.difficulty, (EASY, HARD)) & (self._history.attempts == 0)
        self._spread: Floats = np.where(marked_by_hand, 0.0, marks.spread.clip(0))
        return super()._assign_pools(marks)

    def _metadata_snapshot(self) -> Callable[[History], pa.Array]:
        spread = self._spread.copy()
        return lambda _: number_column(spread=spread)
