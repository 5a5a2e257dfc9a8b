"""A buffer that spends rollouts where a group is likely to differ, and helps with what is too hard."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean, pstdev
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel

from ..core.records import DrawPlan, Dropped, Group, Help, Problem
from ..data.solutions import Solutions
from .base import Buffer, Candidate, Release
from .builtin import EASY, HARD
from .config import RECENT_GROUPS, GuidedConfig
from .forecast import Forecast, features_of
from .history import Floats, History
from .storage.reading import GUIDED_KEYS, Marks
from .storage.writing import number_column

_MOST_EXAMPLES, _MOST_BATCHES = 512, 40
_FADING = 0.9
"""What an example keeps of its weight at each batch, since the model moves on."""
_NEAR_THE_TOP = 0.95
_HOPE = 0.1
"""Added to the signal, since a kind of problem that always fails may be about to yield."""
_SURE_SIGNAL, _FEWEST_TIES = 0.5, 0.1
_HARD_PASS_RATE, _HARD_SIGNAL = 0.125, 0.25
_FIRST_HELP, _HELP_STEP, _HELP_IN_VAIN = 0.5, 0.25, 1.0
_REPLAY_AGE = 7

# An epoch of a large dataset is too long to wait for, so some problems are brought back sooner.
_MOST_WAITING = 256
_HARD_SHARE, _HARD_WAIT = 1 / 8, 2
_SOLVED_SHARE, _SOLVED_WAIT = 1 / 32, 20


class Outcome(NamedTuple):
    """Of a group, or expected of one."""

    pass_rate: float
    signal: float
    """0 if the rewards are equal, and 1 if half of them are full and half are nothing."""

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


@dataclass
class _Outlook:
    """What the examples say, by environment where it is a dict."""

    forecast: Forecast | None = None
    good_worth: dict[str, float] = field(default_factory=dict)
    """That of the better among the recent problems, from which on every turn is taken."""
    ties: dict[str, float] = field(default_factory=dict)
    """The share of groups whose rewards were all equal."""


class GuidedBuffer(Buffer):
    class State(BaseModel):
        batch: int = 0
        """Counts from 1. The forecast is fitted once a batch, to the examples of earlier ones."""
        examples: list[Example] = []
        highest: dict[str, float] = {}
        """The highest reward so far in each environment."""
        hard: dict[int, int] = {}
        """Rows that wait for help, with the batch from which on they may return."""
        solved: dict[int, int] = {}
        may_help: bool = False
        """Never for two draws in a row, so that the run goes on seeing what the model does alone."""

    options: GuidedConfig
    state: State
    _events = ("no_signal", "helped", "forgotten", "replayed")
    _fitted: _Outlook | None

    def chance(self, candidate: Candidate) -> float:
        row = candidate._row
        good_worth = self._outlook().good_worth.get(self._environment(row), 0) if self.options.choose else 0
        if good_worth < 1e-6:
            return 1.0
        return max(self.options.exploration, min(1.0, self._expected(row).worth / good_worth) ** 2)

    def _plan_draw(self, problem: Problem) -> DrawPlan:
        row = self._catalog.index.row(problem.id)
        given = self._help_for(row) if self.state.may_help else None
        self.state.may_help = given is None
        if given:
            self._help[row] = given.share
            return DrawPlan(given)
        # Where rewards hardly ever tie, sampling in halves would only take longer.
        may_tie = self._outlook().ties.get(self._environment(row), 0) >= _FEWEST_TIES
        may_stop = self.options.stop_early is not False and may_tie
        return DrawPlan(may_stop_early=may_stop and self._expected(row).signal < _SURE_SIGNAL)

    def observe(self, group: Group) -> None:
        state, row = self.state, self._catalog.index.row(group.problem_id)
        state.highest[self._environment(row)] = max(self._highest(row), *group.rewards)
        if len(group.rewards) < 2:
            return
        outcome, before = self._outcome_of(row, group), self._own(row, self._history.recent_of(row)[:-1])
        state.examples.append(Example(row, state.batch, *outcome))
        if before.pass_rate >= 0.9 and outcome.pass_rate <= 0.5:
            self._count("forgotten")
            # Even if all its rollouts failed, it is within reach.
            outcome = outcome._replace(signal=1.0)
        self._outcomes[row] = before.then(outcome)
        if not math.isnan(self._help[row]):
            again = min(max(self._help[row], _HELP_STEP), self.options.max_help)
            self._help[row] = 0.0 if outcome.pass_rate else again
        self._bring_back(row, state.hard, _HARD_WAIT if self._help_for(row) else None)
        self._bring_back(row, state.solved, _SOLVED_WAIT if outcome.pass_rate == 1 else None)

    def release(self, groups: int) -> Release:
        state = self.state
        state.batch += 1
        oldest = state.batch - _MOST_BATCHES
        state.examples = [each for each in state.examples[-_MOST_EXAMPLES:] if each.batch >= oldest]
        self._fitted = None
        fresh = self.sample_rollouts(groups)
        return Release(fresh, self._replays_for(fresh) if self.options.replay is not False else [])

    def expire(self, oldest_version: int) -> list[Dropped]:
        """A stored group outlasts a held one, whose age limit also sets how far streaming runs ahead."""
        past, dropped = self._past, super().expire(oldest_version)
        self._past = [each for each in past if each.origin.policy_version >= oldest_version - _REPLAY_AGE]
        return dropped

    def _replays_for(self, fresh: list[Group]) -> list[Group]:
        """For each group that teaches nothing, an earlier one whose successes were rare."""
        mixed = [group for group in fresh if len(set(group.rewards)) > 1]
        chosen = self.rng.sample(range(len(self._past)), min(len(fresh) - len(mixed), len(self._past)))
        replayed = [self._past[index] for index in sorted(chosen)]
        self._count("replayed", len(replayed))
        self._remember(each for each in mixed if not each.had_help and self._pass_rate(each) <= 0.5)
        del self._past[: -self.options.capacity]
        return replayed

    def _pass_rate(self, group: Group) -> float:
        bar = self._bar(self._catalog.index.row(group.problem_id))
        return fmean(reward >= bar for reward in group.rewards)

    def _deal(self, environment: int) -> int:
        state, environments = self.state, self._catalog.environment_of
        shares = (_HARD_SHARE * bool(self.options.max_help), _SOLVED_SHARE * self.options.choose)
        for waiting, share in zip((state.hard, state.solved), shares, strict=True):
            if waiting and self.rng.random() < share:
                for row, batch in waiting.items():
                    if batch <= state.batch and environments[row] == environment:
                        del waiting[row]
                        return row
        return super()._deal(environment)

    def _bring_back(self, row: int, waiting: dict[int, int], wait: int | None) -> None:
        """When the line is full, those that have had help keep their place in it."""
        waiting.pop(row, None)
        most = _MOST_WAITING * (1 if math.isnan(self._help[row]) else 2)
        if wait is not None and len(waiting) < most:
            waiting[row] = self.state.batch + wait

    def _observe_helped(self, group: Group) -> None:
        row = self._catalog.index.row(group.problem_id)
        self._steer(row, self._outcome_of(row, group).pass_rate)
        self._count("helped")

    def _note_empty_help(self, group: Group) -> None:
        if not self._pass_rate(group):
            self._steer(self._catalog.index.row(group.problem_id), 0.0)

    def _steer(self, row: int, pass_rate: float) -> None:
        """Toward a pass rate of a half."""
        share, most = self._share(row), self.options.max_help
        needed = min(max(0.0, round(share + _HELP_STEP * (1 - 2 * pass_rate), 3)), most)
        is_in_vain = share >= most and not pass_rate
        self._help[row] = _HELP_IN_VAIN if is_in_vain else needed
        self._bring_back(row, self.state.hard, None if is_in_vain else _HARD_WAIT)

    def _help_for(self, row: int) -> Help | None:
        """Only once the problem has failed alone, since what is given is not trained."""
        own, share = self._own(row, self._history.recent_of(row)), self._share(row)
        is_hard = own.pass_rate < _HARD_PASS_RATE and own.signal < _HARD_SIGNAL
        if not (is_hard and self.options.max_help and 0 < share < _HELP_IN_VAIN):
            return None
        share = min(share, self.options.max_help)
        # The model goes on from its own words more readily than from another's.
        if self._best.rewards[row] >= self._bar(row) and (turn := self._best.first_turn(row)):
            return Help(turn, share, is_sampled=True)
        solution = self._solutions and self._solutions.of(row)
        return Help(solution, share) if solution else None

    def _share(self, row: int) -> float:
        return _FIRST_HELP if math.isnan(self._help[row]) else float(self._help[row])

    def _environment(self, row: int) -> str:
        return self._catalog.environments[int(self._catalog.environment_of[row])]

    def _highest(self, row: int) -> float:
        """At least 1, or a run that has seen only failures would take them for successes."""
        return self.state.highest.get(self._environment(row), 1.0)

    def _bar(self, row: int) -> float:
        solved_at = self.options.solved_at
        return _NEAR_THE_TOP * self._highest(row) if solved_at is None else solved_at

    def _scale(self, row: int) -> float:
        """How far a success lies above a failure."""
        solved_at = self.options.solved_at
        return solved_at if solved_at and solved_at > 0 else self._highest(row)

    def _outcome_of(self, row: int, group: Group) -> Outcome:
        rewards = group.rewards
        if not (span := max(rewards) - min(rewards)):
            self._count("no_signal")
        passed = self._pass_rate(group)
        spread = min(1.0, 2 * pstdev(rewards) / max(span, self._scale(row)))
        # Failures may differ in a part for their form alone.
        return Outcome(passed, spread if passed else spread / 2)

    def _own(self, row: int, means: tuple[float, ...]) -> Outcome:
        """Where another buffer left only group means, they are read as pass rates."""
        own = Outcome(*self._outcomes[row].tolist())
        for mean in means if math.isnan(own.signal) else ():
            rate = 1.0 if mean >= self._bar(row) else max(0.0, mean / self._scale(row))
            own = own.then(Outcome(rate, 2 * math.sqrt(rate * (1 - rate))))
        return own

    def _expected(self, row: int) -> Outcome:
        """The forecast counts as one group beside the problem's own."""
        forecast, own = self._outlook().forecast, self._own(row, self._history.recent_of(row))
        expected = forecast(self._features(row)) if forecast else np.array(Outcome(0.5, 1.0))
        if not math.isnan(own.signal):
            groups = np.clip(self._history.attempts[row], 1, RECENT_GROUPS)
            expected = (groups * np.array(own) + expected) / (groups + 1)
        return Outcome(*expected.tolist())

    def _features(self, row: int) -> Floats:
        return self._known[row] if row in self._known else features_of(self._catalog.problem(row))

    def _outlook(self) -> _Outlook:
        if self._fitted is None:
            examples = [each for each in self.state.examples if each.batch < self.state.batch]
            self._fitted = self._fit(examples) if examples else _Outlook()
        return self._fitted

    def _fit(self, examples: list[Example]) -> _Outlook:
        self._known: dict[int, Floats] = {each.row: self._features(each.row) for each in examples}
        features, table = np.array([self._known[each.row] for each in examples]), np.array(examples)
        forecast = Forecast.fit(features, table[:, 2:], _FADING ** (self.state.batch - table[:, 1]))
        worths = np.array([Outcome(*each).worth for each in forecast(features).tolist()])
        names, outlook = np.array([self._environment(each.row) for each in examples]), _Outlook(forecast)
        for name in set(names.tolist()):
            outlook.good_worth[name] = float(np.quantile(worths[names == name], 0.8))
            outlook.ties[name] = float(np.mean(table[names == name, 3] == 0))
        return outlook

    def _assign_pools(self, marks: Marks) -> NDArray[np.int8]:
        catalog, history, state = self._catalog, self._history, self.state
        self._outcomes, self._help = marks.guided[:, :2].copy(), marks.guided[:, 2].copy()
        for pool, outcome in ((EASY, Outcome(1.0, 0.0)), (HARD, Outcome(0.0, 0.0))):
            self._outcomes[(marks.difficulty == pool) & (history.attempts == 0)] = outcome
        column = self.options.solution_column
        self._solutions = Solutions(catalog, column, "--buffer.solution-column") if column else None
        self._known, self._fitted = {}, None
        is_drawn = np.isin(catalog.environments, list(catalog.shares))[catalog.environment_of]
        known = np.flatnonzero(is_drawn & ((history.kept > 0) | ~np.isnan(self._outcomes[:, 1])))
        rows = [each.row for each in state.examples]
        # A resume may have changed the buffer's type, a grader or the environments.
        if not state.batch or self._outdated().any() or not is_drawn[rows].all():
            self._start_from_history(known)
        return super()._assign_pools(marks)

    def _start_from_history(self, known: NDArray[np.intp]) -> None:
        catalog, state = self._catalog, self.State(batch=1)
        self.state, rewards = state, np.maximum(self._best.rewards, self._history.mean)
        size = min(len(known), _MOST_EXAMPLES)
        for at, name in enumerate(catalog.environments):
            state.highest[name] = float(rewards.max(where=catalog.environment_of == at, initial=1.0))
        for row in sorted(known[random.Random(0).sample(range(len(known)), size)].tolist()):
            own = self._own(row, self._history.recent_of(row))
            state.examples.append(Example(row, 0, *own))
            self._bring_back(row, state.hard, 0 if self._help_for(row) else None)
            self._bring_back(row, state.solved, _SOLVED_WAIT if own.pass_rate == 1 else None)

    def _metadata_snapshot(self) -> Callable[[History], pa.Array]:
        values = np.column_stack([self._outcomes, self._help])
        return lambda _: number_column(**dict(zip(GUIDED_KEYS, values.T, strict=True)))
