"""A report's rewards, broken down by a column of the data."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow as pa
from datasets import Dataset

from ...core.errors import UserError
from ...data.breakdown import classify, values_of
from ...data.ids import problem_ids
from ...data.mixing import mix
from ...orchestrator.batches.batch import REPLAYED
from ...orchestrator.checkpoint.problems import HELD_OUT, read_rows
from ...orchestrator.checkpoint.store import stage_folders, store_at
from ..settings.saved_task import SavedTask
from .contents import Run
from .paired import compare
from .run_files import is_number
from .run_files import read_rows as read_log

Json = dict[str, Any]

_MOST_POINTS = 50
"""A class has few rollouts in one step, so steps are pooled."""


@dataclass(frozen=True)
class _Labels:
    column: str
    names: list[str]
    of_problem: Mapping[str, int]


def breakdowns(runs: Sequence[Run], columns: Sequence[str], *, trust_code: bool) -> list[Json]:
    found = []
    for run in runs:
        folders = stage_folders(run.files.folder) or [run.files.folder]
        datasets = [each for folder in folders for each in _problems(folder, trust_code)]
        found += [_describe(run, _labels(datasets, column)) for column in dict.fromkeys(columns)]
    return found


def _problems(folder: Path, trust_code: bool) -> Iterator[Dataset]:
    """From the latest checkpoint, which needs none of the run's code, or else from its data."""
    store = store_at(folder)
    saved = store.path(store.steps()[-1]) if store.steps() else None
    if saved is not None and (buffer := read_rows(saved / "buffer")) is not None:
        yield buffer
        several = {
            path.name.removeprefix("env_"): read_rows(path) for path in (saved / HELD_OUT).glob("env_*")
        }
        named = {name: rows for name, rows in several.items() if rows is not None}
        yield from filter(None, [mix(named) if named else read_rows(saved / HELD_OUT)])
    elif (folder / "config.toml").is_file():
        with closing(SavedTask.open(folder, trust_code=trust_code).load([])) as task:
            yield from (each.dataset for each in (task.train, task.held_out) if each is not None)


def _labels(datasets: Sequence[Dataset], column: str) -> _Labels:
    ids, values, refusals = [], [], []
    for dataset in datasets:
        try:
            values.append(values_of(dataset, column))
            ids += problem_ids(dataset).to_pylist()
        except UserError as error:  # A test set, or one stage's data, may lack the column.
            refusals.append(error)
    if not values:
        raise UserError(f"--by {column}: {refusals[0] if refusals else 'the run has no saved problems.'}")
    classes = classify(pa.concat_arrays(values))
    return _Labels(column, classes.names, dict(zip(ids, classes.codes.tolist(), strict=True)))


def _describe(run: Run, labels: _Labels) -> Json:
    trained, held_out = (
        _curves(files, labels) for files in (run.files.rollout_files(), run.files.eval_files())
    )
    steps = run.files.eval_steps()
    # Scores are comparable only under one grader.
    alike = [step for step in steps if run.curves.eval_grader(step) == run.curves.eval_grader(steps[-1])]
    ends = (alike[0], alike[-1]) if len(alike) > 1 else ()
    first, last = [run.files.held_out_rewards(step) for step in ends] or ({}, {})
    classes = []
    for code, name in enumerate(labels.names):
        change = compare(
            {key: mean for key, mean in first.items() if labels.of_problem.get(key[1]) == code}, last
        )
        figures = vars(change) | {"verdict": change.verdict} if change else None
        classes.append({"name": name, "trained": trained[code], "heldOut": held_out[code], "change": figures})
    return {"run": run.name, "column": labels.column, "steps": ends, "classes": classes}


def _curves(files: Mapping[int, Path], labels: _Labels) -> list[Json]:
    """For each class, its mean reward by step."""
    curves: list[Json] = [{"x": [], "y": []} for _ in labels.names]
    steps, size = list(files), -(-len(files) // _MOST_POINTS) or 1
    for start in range(0, len(steps), size):
        pooled, rewards = steps[start : start + size], defaultdict(list)
        for row in (row for step in pooled for row in read_log(files[step])):
            code = labels.of_problem.get(str(row.get("problem_id")))
            is_counted = row.get("status") != REPLAYED and not row.get("help_tokens")
            if code is not None and is_number(row.get("reward")) and is_counted:
                rewards[code].append(row["reward"])
        for code, values in rewards.items():
            curves[code]["x"].append(pooled[-1])
            curves[code]["y"].append(round(fmean(values), 6))
    return curves
