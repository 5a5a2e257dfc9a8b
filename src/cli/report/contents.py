"""What a report shows, as the JSON that its script draws."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from ...core.errors import UserError
from ...orchestrator.batches.run_log import METRICS
from ..settings.layers import leaves, read_layer
from .groups import pick_groups
from .paired import compare
from .run_files import RunFiles

Json = dict[str, Any]

_MOST_POINTS = 1000
"""More than a chart has pixels. A longer curve keeps each stretch's mean, lowest and highest value."""
_ROLLOUT_BYTES = 12_000_000


@dataclass(frozen=True)
class Run:
    name: str
    files: RunFiles


def contents(folders: Sequence[Path]) -> Json:
    runs = _open(folders)
    return {
        "runs": [_describe(run, _ROLLOUT_BYTES // len(runs)) for run in runs],
        "comparisons": list(_comparisons(runs)),
    }


def _open(folders: Sequence[Path]) -> list[Run]:
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder. Name a run's --output-dir.")
        if not (folder / METRICS).is_file():
            inner = sorted(path.parent for path in folder.glob(f"*/{METRICS}"))
            hint = f" Did you mean {inner[0]}?" if inner else ""
            raise UserError(f"{folder} has no {METRICS}: it is not a run, or has trained no step yet.{hint}")
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    shared = os.path.commonpath([path.parent for path in paths])
    return [Run(str(path.relative_to(shared)), RunFiles(path)) for path in paths]


def _describe(run: Run, budget: int) -> Json:
    rows = run.files.metrics()
    return {
        "name": run.name,
        "step": rows[-1]["step"] if rows else 0,
        "seconds": sum(row.get("time/step", 0) + row.get("time/eval", 0) for row in rows),
        "curves": _curves(rows),
        "launches": [_launch(row) for row in run.files.launches()],
        "config": _config(run.files.folder / "config.toml"),
        **pick_groups(run.files, budget),
    }


def _curves(rows: Sequence[Mapping[str, float]]) -> Json:
    # A status that no rollout of a step had is left out of its row.
    zeros = dict.fromkeys({name for row in rows for name in row if name.startswith("rollouts/")}, 0)
    points: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
    for row in rows:
        for name, value in ({**zeros, **row} if "loss" in row else row).items():
            points[name].append((row["step"], value))
    return {name: _curve(points[name]) for name in sorted(points) if name != "step"}


def _curve(points: Sequence[tuple[float, float]]) -> Json:
    size = -(-len(points) // _MOST_POINTS)
    ends = reversed(range(len(points), 0, -size))
    stretches = [points[max(end - size, 0) : end] for end in ends]
    figures: dict[str, Callable[[list[float]], float]] = {"y": fmean}
    if size > 1:
        figures |= {"low": min, "high": max}
    curve: Json = {"x": [stretch[-1][0] for stretch in stretches]}
    values = [[value for _, value in stretch] for stretch in stretches]
    return curve | {name: [float(f"{of(some):.6g}") for some in values] for name, of in figures.items()}


def _launch(row: Mapping[str, Any]) -> Json:
    changes = row.get("changes")
    return {
        "step": row["step"],
        "time": str(row.get("time", "")),
        "resumed": bool(row.get("resumed_from")),
        "changes": [
            f"{change.get('key')}: {_as_text(change.get('before'))} → {_as_text(change.get('after'))}"
            for change in (changes if isinstance(changes, list) else [])
            if isinstance(change, dict)
        ],
    }


def _config(path: Path) -> dict[str, str]:
    table = read_layer(path).table if path.is_file() else {}
    return {".".join(key): _as_text(value) for key, value in leaves(table)}


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _comparisons(runs: Sequence[Run]) -> Iterator[Json]:
    """Each run against its own start, then against the first run."""
    evaluated = {run: steps for run in runs if (steps := run.files.eval_steps())}
    for run, steps in evaluated.items():
        if len(steps) > 1:
            yield _comparison(run, steps[0], run, steps[-1])
    for run, steps in list(evaluated.items())[1:]:
        base, base_steps = next(iter(evaluated.items()))
        shared = max(set(steps) & set(base_steps), default=0)
        if shared and (shared, shared) != (base_steps[-1], steps[-1]):
            yield _comparison(base, shared, run, shared)
        yield _comparison(base, base_steps[-1], run, steps[-1])


def _comparison(base: Run, base_step: int, run: Run, step: int) -> Json:
    sides = {"base": f"{base.name}, step {base_step}", "other": f"{run.name}, step {step}"}
    change = compare(base.files.held_out_rewards(base_step), run.files.held_out_rewards(step))
    if change is None:
        return sides | {"verdict": "no problem in common"}
    return sides | vars(change) | {"verdict": change.verdict}
