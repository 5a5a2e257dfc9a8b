"""`metrics.jsonl` and `rollouts/`: the record of a run, with each step in it once."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...core.disk import replace_file, sync
from ...core.stateful import Slot, Snapshot
from .batch import Batch, Entry

METRICS = "metrics.jsonl"
ROLLOUTS = "rollouts"
EVALS = "evals"


class RunLog:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._metrics = folder / METRICS
        self._unsynced: set[Path] = set()

    def write_step(self, batch: Batch, row: Mapping[str, float]) -> None:
        rollouts = self._folder / ROLLOUTS / f"step_{batch.step}.jsonl"
        rollouts.parent.mkdir(exist_ok=True)
        rollouts.write_text("".join(_line(_rollout_row(entry)) for entry in batch.entries), encoding="utf-8")
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(_line(row))
        self._unsynced |= {rollouts, rollouts.parent, self._metrics}

    def amend_step(self, step: int, metrics: Mapping[str, float]) -> None:
        """Add to the row of the latest step. Step 0 has no row until then."""
        lines = self._lines()
        row = json.loads(lines.pop()) if lines and _step_of(lines[-1]) == step else {"step": step}
        replace_file(self._metrics, "".join([*lines, _line({**row, **metrics})]))

    def eval_samples_path(self, step: int) -> Path:
        (self._folder / EVALS).mkdir(exist_ok=True)
        return self._folder / EVALS / f"step_{step}.jsonl"

    def files_after(self, step: int) -> list[Path]:
        """The rollouts and evaluation samples that a resume from `step` supersedes."""
        paths = [path for name in (ROLLOUTS, EVALS) for path in (self._folder / name).glob("step_*.jsonl")]
        return [path for path in paths if (n := re.fullmatch(r"step_(\d+)", path.stem)) and int(n[1]) > step]

    def rewind_metrics(self, step: int, aside: Path) -> None:
        """Keep the rows up to `step`. Later ones, and a row that a kill cut short, move to `aside`."""
        kept: list[str] = []
        later: list[str] = []
        for line in self._lines():
            (kept if _step_of(line) <= step else later).append(line)
        if later:
            aside.mkdir(parents=True, exist_ok=True)
            replace_file(aside / METRICS, "".join(later))
            replace_file(self._metrics, "".join(kept))

    def snapshot(self) -> Snapshot:
        """Nothing of the log goes into a checkpoint, but its steps must be on the disk before one is."""
        paths, self._unsynced = self._unsynced, set()

        def write(slot: Slot) -> None:
            for path in filter(Path.exists, paths):
                sync(path)

        return write

    def restore(self, slot: Slot) -> None:
        pass

    def _lines(self) -> list[str]:
        if not self._metrics.exists():
            return []
        return self._metrics.read_text(encoding="utf-8", errors="replace").splitlines(keepends=True)


def _step_of(line: str) -> float:
    try:
        return int(json.loads(line)["step"]) if line.endswith("\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf


def _line(row: Mapping[str, Any]) -> str:
    # JSON has no NaN, and strict readers refuse a file that does.
    valid = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
    return json.dumps(valid, default=str) + "\n"


def _rollout_row(entry: Entry) -> dict[str, Any]:
    rollout = entry.rollout
    optional = {
        "environment": rollout.environment,
        "scores": dict(rollout.scores),
        "error": rollout.error and rollout.error.message,
    }
    return {
        "problem_id": rollout.problem_id,
        "draw": entry.draw,
        "prompt": rollout.prompt,
        "completion": rollout.completion,
        "reward": rollout.reward,
        "advantage": entry.advantage,
        "policy_version": rollout.origin.policy_version,
        "status": entry.status,
        "finish_reason": rollout.finish_reason,
        "tokens": rollout.sampled_tokens,
        **{name: value for name, value in optional.items() if value},
    }
