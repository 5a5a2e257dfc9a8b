"""`metrics.jsonl` and `rollouts/`: the record of a run, with each step in it once."""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ...core.disk import replace_file, sync, writing
from ...core.records import conversation_of
from ...core.stateful import Slot, Snapshot, json_snapshot, read_json_snapshot
from .batch import Batch, Entry

METRICS = "metrics.jsonl"
ROLLOUTS = "rollouts"
EVALS = "evals"


@dataclass(frozen=True)
class _StepRecord:
    step: int
    row: dict[str, float]
    rollouts: str | None = None


class RunLog:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._metrics = folder / METRICS
        self._unsynced: set[Path] = set()
        self._unwritten: _StepRecord | None = None
        self._uncommitted: _StepRecord | None = None
        """The file's last row, while no checkpoint relies on it."""

    def write_step(self, batch: Batch, row: Mapping[str, float]) -> None:
        rollouts = "".join(_line(rollout_row(entry)) for entry in batch.entries)
        self._unwritten = _StepRecord(batch.step, dict(row), rollouts)
        self._write_rollouts(batch.step, rollouts)
        with writing(self._metrics), self._metrics.open("a", encoding="utf-8") as file:
            file.write(_line(row))
        self._unsynced.add(self._metrics)
        self._unwritten, self._uncommitted = None, _StepRecord(batch.step, dict(row))

    def amend_step(self, step: int, metrics: Mapping[str, float]) -> None:
        """Add to the row of the latest step. Step 0 has no row until then."""
        last, self._uncommitted = self._uncommitted, None
        if last is None or last.step != step:
            self._unwritten = _StepRecord(step, dict(metrics))
            return self.write_unwritten()
        # In place, since a callback may add to every row, and a long run's file is large.
        self._unwritten = _StepRecord(step, {**last.row, **metrics})
        with writing(self._metrics), self._metrics.open("r+b") as file:
            file.seek(-len(_line(last.row)), os.SEEK_END)
            file.truncate()
            file.write(_line(self._unwritten.row).encode())
        self._unwritten = None

    def write_unwritten(self) -> None:
        """After a resume, what the disk refused the launch before. It may be there by now, and stays once."""
        if (record := self._unwritten) is None:
            return
        if record.rollouts is not None:
            self._write_rollouts(record.step, record.rollouts)
        lines, step = self._lines(), record.step
        row = json.loads(lines.pop()) if lines and _step_of(lines[-1]) == step else {"step": step}
        with writing(self._metrics):
            replace_file(self._metrics, "".join([*lines, _line({**row, **record.row})]))
        self._unwritten = None

    def eval_samples_path(self, step: int) -> Path:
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
        """Each step must be on the disk before a checkpoint is. One that the disk refused goes into it."""
        paths, self._unsynced, unwritten = self._unsynced, set(), self._unwritten
        self._uncommitted = None

        def write(slot: Slot) -> None:
            for path in filter(Path.exists, paths):
                sync(path)
            if unwritten is not None:
                json_snapshot(json.dumps(asdict(unwritten)))(slot)

        return write

    def restore(self, slot: Slot) -> None:
        if slot.state.exists():
            self._unwritten = _StepRecord(**json.loads(read_json_snapshot(slot)))

    def _write_rollouts(self, step: int, text: str) -> None:
        path = self._folder / ROLLOUTS / f"step_{int(step)}.jsonl"
        with writing(path):
            path.parent.mkdir(exist_ok=True)
            path.write_text(text, encoding="utf-8")
        self._unsynced |= {path, path.parent}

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


def rollout_row(entry: Entry) -> dict[str, Any]:
    rollout = entry.rollout
    optional = {
        "environment": rollout.environment,
        "help_tokens": rollout.help_tokens,
        "length_penalty": entry.length_penalty,
        "scores": dict(rollout.scores),
        "reason": rollout.reason,
        **conversation_of(rollout),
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
