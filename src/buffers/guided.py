"""A buffer that spends rollouts where a group is likely to differ, and helps with what is too hard."""

import math
from collections.abc import Callable
from functools import lru_cache
from statistics import fmean, pstdev
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel

from ..core.errors import UserError, suggest
from ..core.records import DrawPlan, Group, Help, Problem
from .base import Buffer, Candidate, Release
from .builtin import EASY, HARD
from .config import RECENT_GROUPS, GuidedConfig
from .forecast import Forecast, features_of
from .history import History
from .storage.reading import GUIDED_KEYS, Marks
from .storage.writing import number_column

_MOST_EXAMPLES = 512
_MOST_BATCHES = 40
_FADING = 0.9
"""What an example keeps of its weight at each batch, since the model moves on."""
_HOPE = 0.1
"""Added to the signal, since a kind of problem that always fails may be about to yield."""
_SURE_SIGNAL = 0.5
_HARD_PASS_RATE = 0.125
_FIRST_HELP, _HELP_STEP, _HELP_IN_VAIN = 0.5, 0.25, 1.0


class Outcome(NamedTuple):
    """Of a group, or expected of one."""

    pass_rate: float
    signal: float
    """0 if the rewards are equal, and 1 if half are at the top and half at the bottom, whatever the scale."""

    @property
    def worth(self) -> float:
        """A problem that is mostly solved has little left to teach, even where its rewards differ."""
        return (self.signal + _HOPE) * (1 - self.pass_rate)

    def then(self, later: "Outcome") -> "Outcome":
        """A running estimate, which is NaN before the first group. Rounded, as the dataset holds it."""
        values = later if math.isnan(self.signal) else np.mean([self, later], axis=0).tolist()
        return Outcome(*(round(value, 3) for value in values))


class Example(NamedTuple):
    row: int
    batch: int
    pass_rate: float
    signal: float


class GuidedBuffer(Buffer):
    class State(BaseModel):
        batch: int = 0
        """Counts from 1. The forecast is fitted once a batch, to the examples of earlier ones."""
        examples: list[Example] = []

    options: GuidedConfig
    state: State
    _events = ("no_signal", "helped", "forgotten")
    _fitted: tuple[Forecast | None, float] | None

    def chance(self, candidate: Candidate) -> float:
        good_worth = self._forecast()[1] if self.options.choose else 0.0
        if good_worth < 1e-6:
            return 1.0
        return max(self.options.exploration, min(1.0, self._expected(candidate._row).worth / good_worth) ** 2)

    def plan_draw(self, problem: Problem) -> DrawPlan:
        row = self._catalog.index.row(problem.id)
        expected = self._expected(row)
        if given := self._help_for(row, expected):
            self._help[row] = given.share
        return DrawPlan(given, self.options.stop_early and expected.signal < _SURE_SIGNAL)

    def observe(self, group: Group) -> None:
        row, outcome = self._catalog.index.row(group.problem_id), self._outcome_of(group)
        self.state.examples.append(Example(row, self.state.batch, *outcome))
        before = self._own(row, self._history.recent_of(row)[:-1])
        if before.pass_rate >= 0.9 and outcome.pass_rate <= 0.5:
            self._count("forgotten")
            # Even if all its rollouts failed, it is within reach.
            outcome = outcome._replace(signal=1.0)
        self._outcomes[row] = before.then(outcome)
        if not math.isnan(self._help[row]):
            again = min(max(self._help[row], _HELP_STEP), self.options.max_help)
            self._help[row] = 0.0 if outcome.pass_rate else again

    def release(self, groups: int) -> Release:
        state = self.state
        state.batch += 1
        state.examples = [
            e for e in state.examples[-_MOST_EXAMPLES:] if state.batch - e.batch <= _MOST_BATCHES
        ]
        self._fitted = None
        return super().release(groups)

    def _observe_helped(self, group: Group) -> None:
        """Steers the help toward a pass rate of a half."""
        row, outcome = self._catalog.index.row(group.problem_id), self._outcome_of(group)
        share, most = float(np.nan_to_num(self._help[row], nan=_FIRST_HELP)), self.options.max_help
        needed = min(max(0.0, share + _HELP_STEP * (1 - 2 * outcome.pass_rate)), most)
        self._help[row] = _HELP_IN_VAIN if share >= most and not any(outcome) else round(needed, 3)
        self._count("helped")

    def _outcome_of(self, group: Group) -> Outcome:
        rewards = group.rewards
        if not (span := max(rewards) - min(rewards)):
            self._count("no_signal")
        passed = fmean(reward >= self.options.solved_at for reward in rewards)
        return Outcome(passed, min(1.0, 2 * pstdev(rewards) / span) if span else 0.0)

    def _own(self, row: int, means: tuple[float, ...]) -> Outcome:
        """Where another buffer left only group means, they are read as pass rates."""
        own = Outcome(*self._outcomes[row].tolist())
        for mean in means if math.isnan(own.signal) else ():
            rate = min(1.0, max(0.0, mean - self.options.solved_at + 1))
            own = own.then(Outcome(rate, 2 * math.sqrt(rate * (1 - rate))))
        return own

    def _expected(self, row: int) -> Outcome:
        """The forecast counts as one group beside the problem's own."""
        forecast, own = self._forecast()[0], self._own(row, self._history.recent_of(row))
        expected = forecast(self._features(row)) if forecast else np.array(Outcome(0.5, 1.0))
        if not math.isnan(own.signal):
            groups = np.clip(self._history.attempts[row], 1, RECENT_GROUPS)
            expected = (groups * np.array(own) + expected) / (groups + 1)
        return Outcome(*expected.tolist())

    def _help_for(self, row: int, expected: Outcome) -> Help | None:
        """Only once the problem has failed alone, since what is given is not trained."""
        own = self._own(row, self._history.recent_of(row))
        share = float(np.nan_to_num(self._help[row], nan=_FIRST_HELP))
        is_hard = all(value < _HARD_PASS_RATE for value in (*own, expected.pass_rate))
        if not (is_hard and self.options.max_help and 0 < share < _HELP_IN_VAIN):
            return None
        success = self._success(row)
        return Help(success, min(share, self.options.max_help)) if success else None

    def _success(self, row: int) -> str:
        """The model's own words come first, since it goes on from them more readily."""
        if self._best.rewards[row] >= self.options.solved_at and (turn := self._best.first_turn(row)):
            return turn
        cell = self._catalog.dataset[row][self._solutions] if self._solutions else None
        return "" if cell is None else str(cell)

    def _forecast(self) -> tuple[Forecast | None, float]:
        """And the worth of the better among the recent problems, from which on every turn is taken."""
        if self._fitted is None:
            self._fitted = None, 0.0
            if examples := [each for each in self.state.examples if each.batch < self.state.batch]:
                features, table = np.array([self._features(e.row) for e in examples]), np.array(examples)
                forecast = Forecast.fit(features, table[:, 2:], _FADING ** (self.state.batch - table[:, 1]))
                worths = [Outcome(*each).worth for each in forecast(features).tolist()]
                self._fitted = forecast, float(np.quantile(worths, 0.8))
        return self._fitted

    def _assign_pools(self, marks: Marks) -> NDArray[np.int8]:
        self._outcomes, self._help = marks.guided[:, :2].copy(), marks.guided[:, 2].copy()
        for pool, outcome in ((EASY, Outcome(1.0, 0.0)), (HARD, Outcome(0.0, 0.0))):
            self._outcomes[(marks.difficulty == pool) & (self._history.attempts == 0)] = outcome
        catalog = self._catalog
        self._features = lru_cache(4 * _MOST_EXAMPLES)(lambda row: features_of(catalog.problem(row)))
        self._solutions, self._fitted = self._find_solutions(), None
        if self.state.batch:
            outdated = self._outdated()
            self.state.examples = [each for each in self.state.examples if not outdated[each.row]]
        else:
            self._take_examples_from_history()
        return super()._assign_pools(marks)

    def _take_examples_from_history(self) -> None:
        known = np.flatnonzero((self._history.kept > 0) | ~np.isnan(self._outcomes[:, 1]))
        rows = known[:: math.ceil(len(known) / _MOST_EXAMPLES) or 1].tolist()
        self.state.examples = [Example(row, 0, *self._own(row, self._history.recent_of(row))) for row in rows]
        self.state.batch = 1

    def _find_solutions(self) -> str | None:
        stored = {name: column for column, name in self._catalog.user_names.items()}
        if (name := self.options.solution_column) and name not in stored:
            raise UserError(f"--buffer.solution-column: there is no column {name!r}.{suggest(name, stored)}")
        return name and stored[name]

    def _metadata_snapshot(self) -> Callable[[History], pa.Array]:
        values = np.column_stack([self._outcomes, self._help])
        return lambda _: number_column(**dict(zip(GUIDED_KEYS, values.T, strict=True)))
