"""A run's metrics so far, by name. A curve of rewards is cut wherever its grader changed."""

import re
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from ...orchestrator.callbacks import CUSTOM
from ...orchestrator.eval_statistics import part_labels
from .run_files import is_number

EVAL_GRADER, BATCH_GRADER = GRADERS = ("grader", "grader/batch")
"""The keys of a row that are fingerprints, not metrics."""
HELD_OUT = "eval/reward/mean"

_GRADED = {BATCH_GRADER: ("reward/mean", "training"), EVAL_GRADER: (HELD_OUT, "evaluation")}
_SCORE = re.compile(r"(?P<eval>eval/)?(?:env/(?P<environment>[^/]+/))?scores?/(?P<score>.+)", re.DOTALL)


@dataclass(frozen=True)
class Segment:
    """Values that can be compared with each other."""

    steps: "array[float]" = field(default_factory=lambda: array("d"))
    values: "array[float]" = field(default_factory=lambda: array("d"))


class Curves:
    def __init__(self, rows: Iterable[Mapping[str, float]] = ()) -> None:
        # By the number of grader changes before each.
        self._segments: dict[str, dict[int, Segment]] = {}
        self._latest: dict[str, Segment] = {}
        self._graders: dict[str, list[float | None]] = {key: [] for key in GRADERS}
        self._changes: dict[str, list[int]] = {key: [] for key in GRADERS}
        """The first step of each new grader."""
        for row in rows:
            self.add(row)

    def add(self, row: Mapping[str, float]) -> None:
        for key, seen in self._graders.items():
            if not seen and (key in row or _GRADED[key][0] in row):
                # None if the run began before fingerprints were logged.
                seen.append(row.get(key))
            elif key in row and row[key] != seen[-1]:
                self._changes[key].append(int(row["step"]))
                seen.append(row[key])
        # The zeros of a skipped step were not measured.
        left_out = ("step", *GRADERS, *(("loss", "grad_norm") if row.get("skipped") else ()))
        for name, value in row.items():
            if name not in left_out and is_number(value):
                segments, number = self._segments.setdefault(name, {}), len(self.changes_of(name))
                segment = segments.get(number) or Segment()
                segment.steps.append(row["step"])
                segment.values.append(value)
                # Last, so that the screen's thread never finds a segment empty.
                self._latest[name] = segments[number] = segment

    def __getitem__(self, name: str) -> Sequence[float]:
        """The values of the latest segment, oldest first."""
        return self._latest[name].values if name in self._latest else ()

    def steps(self, name: str) -> Sequence[float]:
        return self._latest[name].steps if name in self._latest else ()

    def names(self) -> list[str]:
        return sorted(self._segments)

    def segments(self, name: str) -> list[Segment]:
        return list(self._segments[name].values())

    def changes_of(self, name: str) -> Sequence[int]:
        if name.startswith("eval/"):
            return self._changes[EVAL_GRADER]
        return self._changes[BATCH_GRADER] if name.startswith(("reward/", "score/", "env/")) else ()

    def eval_grader(self, step: int) -> float | None:
        """None if the run does not say."""
        seen = self._graders[EVAL_GRADER]
        return seen[bisect_right(self._changes[EVAL_GRADER], step)] if seen else None

    def grader_change(self) -> str | None:
        """Training and evaluation differ, since a batch that was sampled ahead keeps its rewards."""
        places = [
            f"at step{'s' * (len(steps) > 1)} {', '.join(map(str, steps))} in {use}"
            for key, (_, use) in _GRADED.items()
            if (steps := self._changes[key])
        ]
        is_certain = any(len(set(seen) - {None}) > 1 for seen in self._graders.values())
        return f"{'' if is_certain else 'may have '}changed {' and '.join(places)}" if places else None

    def grader_note(self) -> str | None:
        change = self.grader_change()
        return change and f"The grader {change}. Rewards are not compared across a change."

    def trend(self, name: str) -> str | None:
        """From the start of the latest segment to its end. Training steps are noisy, so it takes means."""
        values, steps = self[name], self.steps(name)
        if len(values) < 2:
            return f"{values[0]:.3f} (step {steps[0]:.0f})" if values else None
        count = 1 if name.startswith("eval/") else min(max(len(values) // 5, 1), 20)
        first, last = (f"{some[0]:.0f}-{some[-1]:.0f}" for some in (steps[:count], steps[-count:]))
        where = (
            f"means of steps {first} and {last}" if count > 1 else f"steps {steps[0]:.0f} and {steps[-1]:.0f}"
        )
        return f"{fmean(values[:count]):.3f} -> {fmean(values[-count:]):.3f} ({where})"


def custom_metrics(names: Iterable[str]) -> dict[str, str]:
    """A label for each of the metrics `names` that the user's own code logged."""
    return {name: name.removeprefix(CUSTOM) for name in names if name.startswith(CUSTOM)}


def reward_parts(names: Iterable[str], *, held_out: bool) -> dict[str, str]:
    """A label for each of the metrics `names` that is a part of a reward."""
    by_environment: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for match in filter(None, map(_SCORE.fullmatch, names)):
        if bool(match["eval"]) == held_out:
            by_environment[match["environment"] or ""][match["score"]] = match[0]
    if len(by_environment) > 1:
        # An evaluation also gives each score's mean over all environments.
        by_environment.pop("", None)
    return {
        scores[score]: environment + label
        for environment, scores in by_environment.items()
        for score, label in part_labels(scores).items()
    }
