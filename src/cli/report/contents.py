"""What a report shows, as the JSON that its script draws."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from ...core.errors import UserError
from ...orchestrator.batches.run_log import METRICS
from ...orchestrator.checkpoint.store import stage_folders
from ..settings.layers import leaves, read_layer
from .curves import HELD_OUT, Curves, custom_metrics, reward_parts
from .groups import pick_groups
from .paired import compare
from .run_files import PARENT, PlanFiles, RunFiles, open_run

Json = dict[str, Any]

_MOST_POINTS = 1000
"""More than a chart has pixels. A longer curve keeps each stretch's mean, lowest and highest value."""
_ROLLOUT_BYTES = 12_000_000
_MOST_PARTS = 12
"""Among the first charts. The rest are with all other metrics."""


class Run:
    def __init__(self, name: str, files: RunFiles) -> None:
        self.name, self.files = name, files
        rows = files.metrics()
        # A status that no rollout of a step had is left out of its row.
        zeros = dict.fromkeys({name for row in rows for name in row if name.startswith("rollouts/")}, 0)
        self.curves = Curves({**zeros, **row} if "loss" in row else row for row in rows)
        stages = files.stages if isinstance(files, PlanFiles) else []
        self.stages = [
            (start, Run(f"{name}, stage {number}", each)) for number, (start, each) in enumerate(stages, 1)
        ]
        """Of a plan, each with the number of steps before it."""
        of_stages = _joined([run.config for _, run in self.stages])
        self.config: dict[str, str] = of_stages or _config(files.folder / "config.toml")
        self.step = rows[-1]["step"] if rows else 0
        self.branch_step = files.branch_step()
        own = (row for row in rows if self.branch_step is None or row["step"] > self.branch_step)
        self.seconds = sum(row.get("time/step", 0) + row.get("time/eval", 0) for row in own)


def contents(folders: Sequence[Path]) -> Json:
    runs = open_runs(folders)
    return {
        "runs": [_describe(run, len(runs)) for run in runs],
        "comparisons": list(_comparisons(runs)),
        "whyNoComparison": _why_no_comparison(runs),
        "parts": _parts({name for run in runs for name in run.curves.names()}),
    }


def open_runs(folders: Sequence[Path]) -> list[Run]:
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder. Name a run's --output-dir.")
        run = next(iter(stage_folders(folder)), folder)
        if not any((run / place / METRICS).is_file() for place in ("", PARENT)):
            inner = sorted(path.parent for path in folder.glob(f"*/{METRICS}"))
            hint = f" Did you mean {inner[0]}?" if inner else ""
            raise UserError(f"{folder} has no {METRICS}: it is not a run, or has trained no step yet.{hint}")
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    shared = os.path.commonpath([path.parent for path in paths])
    return [Run(str(path.relative_to(shared)), open_run(path)) for path in paths]


def _describe(run: Run, runs: int) -> Json:
    curves, evaluations = run.curves, run.files.eval_steps()
    notes = [run.files.branch_note(), curves.grader_note()]
    if runs > 1 and evaluations and curves.eval_grader(evaluations[-1]) is None:
        notes.append("Its logs do not identify its grader, so check that the other runs had the same one.")
    if run.stages:
        spans = (
            f"stage {number} ({each.config.get('algorithm')}) has steps {start + 1} to {start + each.step}"
            for number, (start, each) in enumerate(run.stages, 1)
            if each.step
        )
        notes.append(f"Steps are counted through the whole plan: {', '.join(spans)}.")
    return {
        "name": run.name,
        "step": run.step,
        "seconds": run.seconds,
        "reward": curves.trend("reward/mean"),
        "heldOut": curves.trend(HELD_OUT),
        "notes": list(filter(None, notes)),
        "curves": {name: _curve(curves, name) for name in curves.names()},
        "launches": [_launch(row, is_first=index == 0) for index, row in enumerate(run.files.launches())],
        "stages": [start for start, _ in run.stages],
        "config": run.config,
        **pick_groups(run.files, _ROLLOUT_BYTES // runs),
    }


def _parts(names: set[str]) -> dict[str, str]:
    """The captions of the charts of a reward's parts, and of the user's own metrics."""
    captions = [
        (name, f"{kind}: {label}")
        for kind, held_out in (("Reward part", False), ("Held-out part", True))
        for name, label in reward_parts(sorted(names), held_out=held_out).items()
    ]
    own = [(name, f"Custom: {label}") for name, label in custom_metrics(sorted(names)).items()]
    return dict(captions[:_MOST_PARTS] + own[:_MOST_PARTS])


def _curve(curves: Curves, name: str) -> Json:
    segments = curves.segments(name)
    size = -(-sum(len(segment.values) for segment in segments) // _MOST_POINTS)
    stretches = [
        (segment.steps[end - 1], segment.values[max(end - size, 0) : end])
        for segment in segments
        for end in reversed(range(len(segment.values), 0, -size))
    ]
    figures: dict[str, Callable[[Sequence[float]], float]] = {"y": fmean}
    if size > 1:
        figures |= {"low": min, "high": max}
    curve: Json = {"x": [int(step) for step, _ in stretches], "cuts": curves.changes_of(name)}
    return curve | {key: [float(f"{of(some):.6g}") for _, some in stretches] for key, of in figures.items()}


def _launch(row: Mapping[str, Any], *, is_first: bool) -> Json:
    changes = row.get("changes")
    return {
        "step": row["step"],
        "time": str(row.get("time", "")),
        "stage": row.get("stage") if isinstance(row.get("stage"), int) else None,
        "resumed": bool(row.get("resumed_from")) and not is_first,
        "parent": str(row.get("resumed_from") or "") if is_first else "",
        "changes": [
            f"{change.get('key')}: {_as_text(change.get('before'))} → {_as_text(change.get('after'))}"
            for change in (changes if isinstance(changes, list) else [])
            if isinstance(change, dict)
        ],
    }


def _config(path: Path) -> dict[str, str]:
    table = read_layer(path).table if path.is_file() else {}
    return {".".join(key): _as_text(value) for key, value in leaves(table)}


def _joined(configs: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """A plan's settings: those of its first stage, and then what each later stage changes."""
    joined = dict(configs[0]) if configs else {}
    for number, (before, after) in enumerate(pairwise(configs), 2):
        changed = (key for key in {**after, **before} if before.get(key) != after.get(key))
        joined |= {f"stage {number}: {key}": after.get(key, "unset") for key in changed}
    return joined


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _comparisons(runs: Sequence[Run]) -> Iterator[Json]:
    """Each run against its own start, and where it branched, then against the first run."""
    evaluated = {run: steps for run in runs if (steps := run.files.eval_steps())}
    for run, steps in evaluated.items():
        for _, alike in groupby(steps, run.curves.eval_grader):
            first, *later = alike
            inherited = [step for step in later if step <= (run.branch_step or 0)]
            for start in [first, *inherited[-1:]]:
                if later and start != later[-1]:
                    yield _comparison(run, start, run, later[-1])
        if len(run.stages) > 1:
            yield from (each for _, stage in run.stages for each in _comparisons([stage]))
    for run, steps in list(evaluated.items())[1:]:
        base, base_steps = next(iter(evaluated.items()))
        shared = max(set(steps) & set(base_steps), default=0)
        if shared and (shared, shared) != (base_steps[-1], steps[-1]):
            yield _comparison(base, shared, run, shared)
        yield _comparison(base, base_steps[-1], run, steps[-1])


def _why_no_comparison(runs: Sequence[Run]) -> str:
    steps = [step for run in runs for step in run.files.eval_steps()]
    if len(steps) > 1:
        return "No two evaluations in a row had the same grader."
    if steps:
        return f"The only evaluation is that of step {steps[0]}."
    if any(key.startswith("orchestrator.eval.") for run in runs for key in run.config):
        return "No evaluation has finished yet."
    return "To get evaluations, train with --eval.holdout 0.1."


def _comparison(base: Run, base_step: int, run: Run, step: int) -> Json:
    sides = {"base": f"{base.name}, step {base_step}", "other": f"{run.name}, step {step}"}
    # A run without fingerprints is compared on trust, and its note says so.
    if len({base.curves.eval_grader(base_step), run.curves.eval_grader(step)} - {None}) > 1:
        return sides | {"verdict": "different graders"}
    change = compare(base.files.held_out_rewards(base_step), run.files.held_out_rewards(step))
    if change is None:
        return sides | {"verdict": "no problem in common"}
    return sides | vars(change) | {"verdict": change.verdict}
