"""The difference between two evaluations, problem by problem."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

from ...orchestrator.eval_statistics import confidence_interval, reward_scale
from .run_files import ProblemKey


@dataclass(frozen=True)
class Difference:
    problems: int
    before: float
    after: float
    interval: tuple[float, float] | None
    """Student's, at 95%. None if all problems changed alike, which says nothing of the spread."""

    def __str__(self) -> str:
        spread = "no interval"
        if self.interval is not None:
            spread = f"95% CI {self.interval[0]:+.3f} to {self.interval[1]:+.3f}"
        problems = f"{self.problems} problem{'' if self.problems == 1 else 's'}"
        return f"{self.after - self.before:+.3f} ({spread}, {problems}): {self.verdict}"

    @property
    def verdict(self) -> str:
        if self.interval is None:
            return "no change" if self.after == self.before else "unclear"
        low, high = self.interval
        return "better" if low > 0 else "worse" if high < 0 else "unclear"


def compare(before: Mapping[ProblemKey, float], after: Mapping[ProblemKey, float]) -> Difference | None:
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
