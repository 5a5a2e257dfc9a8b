"""The difference between two evaluations, problem by problem."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from ...orchestrator.eval_statistics import confidence_interval, reward_scale
from .run_files import ProblemKey

Rewards = Mapping[ProblemKey, float]


@dataclass(frozen=True)
class Difference:
    problems: int
    before: float
    after: float
    interval: tuple[float, float] | None
    """Student's, at 95%. None if all problems changed alike, which says nothing of the spread."""
    seeds: int = 1

    def __str__(self) -> str:
        spread = "no interval"
        if self.interval is not None:
            spread = f"95% CI {self.interval[0]:+.3f} to {self.interval[1]:+.3f}"
        problems = f"{self.problems} problem{'' if self.problems == 1 else 's'}"
        problems += f", {self.seeds} seeds" * (self.seeds > 1)
        return f"{self.after - self.before:+.3f} ({spread}, {problems}): {self.verdict}"

    @property
    def verdict(self) -> str:
        if self.interval is None:
            return "no change" if self.after == self.before else "unclear"
        low, high = self.interval
        return "better" if low > 0 else "worse" if high < 0 else "unclear"


def compare(before: Rewards, after: Rewards) -> Difference | None:
    """Over the problems that have a reward in both. None if there is none."""
    shared = [key for key in before if key in after]
    if not shared:
        return None
    changes = [after[key] - before[key] for key in shared]
    interval = None
    if len(set(changes)) > 1:
        # Centred, since changes that are all 0 or 1 would be taken for passes and fails.
        mean = fmean(changes)
        low, high = confidence_interval([change - mean for change in changes])
        floor, ceiling = reward_scale([*before.values(), *after.values()])
        interval = max(mean + low, floor - ceiling), min(mean + high, ceiling - floor)
    first, second = (fmean(rewards[key] for key in shared) for rewards in (before, after))
    return Difference(len(shared), first, second, interval)


def compare_over_seeds(pairs: Sequence[tuple[Rewards, Rewards]]) -> Difference | None:
    """Each pair is two runs with one seed. The interval covers the choice of problems and that of seeds.

    Its halves are those of the two intervals, added in squares. A rollout's own noise is in both, so it errs
    on the wide side.
    """
    shared = [key for key in pairs[0][0] if all(key in side for pair in pairs for side in pair)]
    before, after = ({key: fmean(pair[side][key] for pair in pairs) for key in shared} for side in (0, 1))
    difference = compare(before, after)
    if difference is None or len(pairs) == 1:
        return difference
    mean, interval = difference.after - difference.before, difference.interval
    by_seed = [fmean(second[key] - first[key] for key in shared) - mean for first, second in pairs]
    if interval is not None:
        half = confidence_interval(by_seed)[1] if any(by_seed) else 0.0
        interval = mean - math.hypot(mean - interval[0], half), mean + math.hypot(interval[1] - mean, half)
    return replace(difference, interval=interval, seeds=len(pairs))
