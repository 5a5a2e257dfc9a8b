"""How each setting of a sweep did, by the last evaluation of its finished runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from ..report.curves import Curves
from ..report.paired import Difference, compare_over_seeds
from ..report.run_files import ProblemKey, open_run
from .grid import Grid, Trial


@dataclass(frozen=True)
class _Outcome:
    rewards: Mapping[ProblemKey, float]
    grader: float | None


@dataclass(frozen=True)
class Result:
    setting: str
    rewards: Mapping[int, float]
    """By seed."""
    difference: Difference | None
    """From the first setting, over the seeds that both have finished."""
    verdict: str

    def as_record(self) -> dict[str, Any]:
        return asdict(self) | {"reward": fmean(self.rewards.values()) if self.rewards else None}


def is_finished(trial: Trial) -> bool:
    """The model is written after the last evaluation."""
    return (trial.folder / "model").is_dir()


def read_results(grid: Grid) -> list[Result]:
    outcomes: dict[str, dict[int, _Outcome]] = {setting: {} for setting in grid.settings}
    for trial in filter(is_finished, grid.trials):
        files = open_run(trial.folder)
        if (steps := files.eval_steps()) and (rewards := files.held_out_rewards(steps[-1])):
            grader = Curves(files.metrics()).eval_grader(steps[-1])
            outcomes[trial.setting][trial.seed] = _Outcome(rewards, grader)
    first, results = outcomes[grid.settings[0]], []
    for setting, own in outcomes.items():
        difference, verdict = None, "baseline" if own is first else "no seed in common yet"
        if len({each.grader for each in [*first.values(), *own.values()]}) > 1:
            verdict = "different graders"
        elif own is not first and (seeds := [seed for seed in own if seed in first]):
            difference = compare_over_seeds([(first[seed].rewards, own[seed].rewards) for seed in seeds])
            verdict = difference.verdict if difference else "no problem in common"
        means = {seed: fmean(each.rewards.values()) for seed, each in own.items()}
        results.append(Result(setting, means, difference, verdict))
    return results


def table(results: Sequence[Result]) -> Iterator[str]:
    rows = [("Setting", "Runs", "Held-out reward", "Against the first")]
    for result in results:
        rewards, reward = list(result.rewards.values()), "-"
        if rewards:
            spread = f" ({min(rewards):.3f} to {max(rewards):.3f})" if rewards[1:] else ""
            reward = f"{fmean(rewards):.3f}{spread}"
        rows.append((result.setting, str(len(rewards)), reward, str(result.difference or result.verdict)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    if any(result.difference and result.difference.seeds == 1 for result in results):
        yield "With one seed, an interval covers the choice of problems, but not the luck of a run."
