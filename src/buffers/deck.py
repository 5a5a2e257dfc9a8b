"""The order of draws. No operation here depends on the number of problems, apart from building a deck."""

import random
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class DeckState:
    order: NDArray[np.int32]
    dealt: NDArray[np.bool_]
    """For each place in `order`, whether its row has had its turn in this epoch."""

    @classmethod
    def fresh(cls, size: int) -> Self:
        return cls(np.arange(size, dtype=np.int32), np.zeros(size, np.bool_))


class Deck:
    """Rows in piles. Each pile is dealt in shuffled epochs of its own, and rows can change piles.

    All rows lie in one array, cut into two runs for each pile: those dealt in this epoch, then the rest.
    Dealing is one step of a Fisher-Yates shuffle, and a new epoch only moves a cut.
    """

    def __init__(self, piles: NDArray[np.integer[Any]], count: int, state: DeckState) -> None:
        runs = 2 * piles[state.order].astype(np.int16) + ~state.dealt
        # A stable sort leaves a saved order as it was, unless rows have changed piles since.
        self._order = state.order[np.argsort(runs, kind="stable")]
        self._places = np.empty_like(self._order)
        self._places[self._order] = np.arange(len(self._order))
        self._cuts: list[int] = [0, *np.bincount(runs, minlength=2 * count).cumsum().tolist()]

    def state(self) -> DeckState:
        dealt = np.arange(len(self._cuts) - 1) % 2 == 0
        return DeckState(self._order.copy(), np.repeat(dealt, np.diff(self._cuts)))

    def size(self, pile: int) -> int:
        return self._cuts[2 * pile + 2] - self._cuts[2 * pile]

    def pile_of(self, row: int) -> int:
        return self._run_of(row) // 2

    def deal(self, pile: int, rng: random.Random) -> int:
        start, cut, end = self._cuts[2 * pile : 2 * pile + 3]
        if cut == end:
            cut = start
        row = int(self._order[rng.randrange(cut, end)])
        self._put(row, cut)
        self._cuts[2 * pile + 1] = cut + 1
        return row

    def move(self, row: int, pile: int) -> None:
        """The row joins `pile` as one already dealt, so that it waits for the others' turns."""
        run, target = self._run_of(row), 2 * pile
        for cut in range(run + 1, target + 1):
            self._cuts[cut] -= 1
            self._put(row, self._cuts[cut])
        for cut in range(run, target, -1):
            self._put(row, self._cuts[cut])
            self._cuts[cut] += 1

    def _run_of(self, row: int) -> int:
        return bisect_right(self._cuts, int(self._places[row])) - 1

    def _put(self, row: int, place: int) -> None:
        other, vacated = self._order[place], self._places[row]
        self._order[place], self._order[vacated] = row, other
        self._places[row], self._places[other] = place, vacated


def next_turn(weights: Mapping[str, float], credit: dict[str, float]) -> str:
    """Whose turn it is. `credit` carries the fractions over, so that small weights are not rounded away."""
    if not any(weights.values()):
        weights = dict.fromkeys(weights, 1.0)
    total = sum(weights.values())
    names = sorted(name for name in weights if weights[name])
    for name in names:
        credit[name] = credit.get(name, 0.0) + weights[name] / total
    chosen = max(names, key=credit.__getitem__)
    credit[chosen] -= 1
    return chosen
