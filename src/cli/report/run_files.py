"""Reads a run's folder. The run may be under way or have been killed, so a broken line is passed over."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from ...orchestrator.batches.run_log import EVALS, METRICS, ROLLOUTS
from ...orchestrator.checkpoint.store import stage_folders

logger = logging.getLogger(__name__)

ProblemKey = tuple[str, str, str]
"""The environment, the id and the prompt: two datasets may both number their problems from 1."""

PARENT = Path("logs/parent")
"""In a branch, what it keeps of the run that it started from."""


@dataclass(frozen=True)
class RunFiles:
    folder: Path
    is_trusted: bool = True
    """If not, a link that leads out of the folder is not followed."""

    def metrics(self) -> list[dict[str, float]]:
        """A row for each step, in order, with only its numbers. A branch's begin with its parent's."""
        by_step: defaultdict[int, dict[str, float]] = defaultdict(dict)
        for path in filter(self._may_read, (self.folder / PARENT / METRICS, self.folder / METRICS)):
            for row in read_rows(path):
                if isinstance(step := row.get("step"), int) and 0 <= step < 2**53:
                    by_step[step] |= {name: value for name, value in row.items() if is_number(value)}
        return [by_step[step] for step in sorted(by_step)]

    def branch_step(self) -> int | None:
        """The step of the checkpoint that the folder's first launch started from, if it did."""
        first = next(iter(self.launches()), {})
        return int(first["step"]) if first.get("resumed_from") else None

    def branch_note(self) -> str | None:
        if (step := self.branch_step()) is None:
            return None
        if (self.folder / PARENT / METRICS).is_file():
            return f"Steps up to {step} are those of the run that this one branched from."
        return f"This run started from a checkpoint of step {step}, and has no record of earlier steps."

    def launches(self) -> list[dict[str, Any]]:
        return [row for row in read_rows(self.folder / "history.jsonl") if is_number(row.get("step"))]

    def rollout_files(self) -> dict[int, Path]:
        return _by_step(self.folder / ROLLOUTS)

    def eval_files(self) -> dict[int, Path]:
        paths = _by_step(self.folder / PARENT / EVALS) | _by_step(self.folder / EVALS)
        return {step: paths[step] for step in sorted(paths) if self._may_read(paths[step])}

    def eval_steps(self) -> list[int]:
        return list(self.eval_files())

    def held_out_rewards(self, step: int) -> dict[ProblemKey, float]:
        """Each problem's mean reward in the evaluation at `step`."""
        rewards: defaultdict[ProblemKey, list[float]] = defaultdict(list)
        for row in read_rows(self.eval_files()[step]):
            if is_number(row.get("reward")):
                key = str(row.get("environment")), str(row.get("problem_id")), question(row.get("prompt"))
                rewards[key].append(row["reward"])
        return {key: fmean(values) for key, values in rewards.items()}

    def _may_read(self, path: Path) -> bool:
        if not path.is_file():
            return False
        if self.is_trusted or path.resolve().is_relative_to(self.folder.resolve()):
            return True
        logger.warning("%s leads out of that run's folder, so it is left out.", path)
        return False


class PlanFiles(RunFiles):
    """A plan's stages as one history, in which each stage's steps follow those of the stage before.

    A stage's step 0 is then the last step of the one before, whose evaluation of it stands.
    """

    @cached_property
    def stages(self) -> list[tuple[int, RunFiles]]:
        """Each that has been launched, with the number of steps before it."""
        stages, start = [], 0
        for files in map(RunFiles, stage_folders(self.folder)):
            if files.launches():
                stages.append((start, files))
                start += int(max((row["step"] for row in files.metrics()), default=0))
        return stages

    def metrics(self) -> list[dict[str, float]]:
        rows: list[dict[str, float]] = []
        for start, files in self.stages:
            for row in files.metrics():
                row["step"] += start
                if not rows or rows[-1]["step"] != row["step"]:
                    rows.append(row)
                elif not any(name.startswith("eval/") for name in rows[-1]):
                    rows[-1] |= row
        return rows

    def branch_note(self) -> str | None:
        return self.stages[0][1].branch_note() if self.stages else None

    def launches(self) -> list[dict[str, Any]]:
        return [
            row | {"step": start + row["step"], "stage": number}
            for number, (start, files) in enumerate(self.stages, 1)
            for row in files.launches()
        ]

    def rollout_files(self) -> dict[int, Path]:
        return self._joined(RunFiles.rollout_files)

    def eval_files(self) -> dict[int, Path]:
        return self._joined(RunFiles.eval_files)

    def _joined(self, find: Callable[[RunFiles], dict[int, Path]]) -> dict[int, Path]:
        paths = {
            start + step: path for start, files in self.stages[::-1] for step, path in find(files).items()
        }
        return dict(sorted(paths.items()))


def open_run(folder: Path) -> RunFiles:
    return PlanFiles(folder) if stage_folders(folder) else RunFiles(folder)


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    if not path.is_file():
        return
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        is_noted = False
        for number, line in enumerate(file, 1):
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                row = None
            if isinstance(row, dict):
                yield row
            # A last line without its end is still being written.
            elif line.strip() and line.endswith("\n") and not is_noted:
                logger.warning("%s, line %d, is not a JSON object. Such lines are left out.", path, number)
                is_noted = True


def is_number(value: object) -> bool:
    """Finite, and with room to be summed and squared."""
    return isinstance(value, int | float) and abs(value) < 1e150


def question(prompt: Any) -> str:
    """Its last message. Runs are compared to choose a system message, so that is left out."""
    last = prompt[-1] if isinstance(prompt, list | tuple) and prompt else prompt
    return str((last.get("content") if isinstance(last, Mapping) else last) or "")


def _by_step(folder: Path) -> dict[int, Path]:
    matches = (re.fullmatch(r"step_(\d+)\.jsonl", path.name) for path in folder.glob("step_*.jsonl"))
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))
