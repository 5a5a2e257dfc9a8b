"""From one run to the next: its buffer filtered, and the flags that train on the result."""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomli

from ...buffers.config import Filter
from ...core.errors import UserError
from ...core.text import read_text

if TYPE_CHECKING:
    from datasets import Dataset

    from ...buffers.filtering import StoredBuffer
    from ...buffers.picking import Picks
    from ...run.config import RunConfig


@dataclass(frozen=True)
class Filtered:
    checkpoint: Path | None
    """Where the problems came from, if that was a run or a checkpoint."""
    out: Path
    dataset: Dataset
    dropped: dict[str, int]

    def summary(self) -> str:
        kept, dropped = len(self.dataset), sum(self.dropped.values())
        causes = f" ({_causes(self.dropped)})" if self.dropped else ""
        return f"Kept {kept:,} of {kept + dropped:,} problems and dropped {dropped:,}{causes}."


def filter_buffer(
    path: str,
    out: Path,
    conditions: Filter,
    *,
    trust_code: bool,
    graders: Collection[int] = (),
    picks: Picks | None = None,
) -> Filtered:
    """Write to `out` those problems of a run, a checkpoint or a dataset that pass `conditions`."""
    from ...buffers.storage.export import check_destination, write_rows
    from ...buffers.storage.writing import ExportedRows

    check_destination(out)
    checkpoint, buffer = open_buffer(path, trust_code=trust_code, graders=graders)
    source = checkpoint or Path(path).expanduser()
    if out.resolve().is_relative_to(source.resolve()):
        raise UserError(f"{out} lies inside {source}, which is never changed. Name another place.")
    selection = buffer.select(conditions, picks)
    if not len(selection.rows):
        raise UserError(f"No problem is left ({_causes(selection.dropped)}), so nothing was written.")
    kept = buffer.dataset.select(selection.rows, keep_in_memory=True, new_fingerprint="filtered")
    write_rows(ExportedRows.whole(kept), out)
    return Filtered(checkpoint, out, kept, selection.dropped)


def next_stage_args(checkpoint: Path | None, out: Path | None, given: dict[str, Any]) -> list[str]:
    """The flags that train on the filtered problems, from the checkpoint's weights if there is one.

    Without `out`, the run starts a new buffer.
    `given` is the `[orchestrator]` table of the user's own files, which the saved one never overrides.
    """
    if checkpoint is None:
        return ["--model-name", "MODEL", "--data", str(out), "--no-buffer.from-scratch"]
    orchestrator = tomli.loads(read_text(checkpoint / "config.toml")).get("orchestrator", {})
    model = ["--model-name", str(checkpoint / "model"), "--no-model.revision"]
    if out is None:
        return model
    environment = with_buffer_as_data(orchestrator, out, given)
    if isinstance(environment, list):
        data = ["--orchestrator.environment", json.dumps(environment)]
    else:
        data = ["--orchestrator.environment.args", json.dumps(environment["args"])]
    return [*model, *data, "--no-buffer.from-scratch"]


def with_buffer_as_data(orchestrator: dict[str, Any], out: Path, given: dict[str, Any]) -> Any:
    """The `environment` to lay over a saved `[orchestrator]` table, so that it trains on the buffer `out`."""
    environment, own = orchestrator.get("environment", {}), given.get("environment", {})
    holdout = "holdout" in orchestrator.get("eval", {})
    if own and (isinstance(own, list) or isinstance(environment, list)):
        environment = own
    if isinstance(environment, list):
        return [
            each | {"args": each.get("args", {}) | _dataset_args(each, out, holdout)} for each in environment
        ]
    args = _dataset_args(environment, out, holdout)
    if any(key.startswith("eval_") for key in own.get("args", {})):
        args = {key: value for key, value in args.items() if not key.startswith("eval_")}
    return {"args": args}


def graders_of(config: RunConfig) -> list[int]:
    """Those whose scores count when a buffer is filtered for a run with `config`. Empty for any."""
    from ...orchestrator.environments.graders import fingerprint

    settings = config.orchestrator
    # A run on stored examples has no scores of its own to prefer.
    is_any = settings.keep_scores or config.is_offline
    return [] if is_any else [fingerprint(each) for each in settings.environments]


def _dataset_args(environment: dict[str, Any], out: Path, holdout: bool) -> dict[str, Any]:
    old = environment.get("args", {})
    new: dict[str, Any] = {"dataset_name": str(out)}
    new |= {key: None for key in ("dataset_split", "dataset_subset") if key in old}
    # A buffer holds only what was trained on, so evaluation goes on reading the earlier dataset.
    is_a_table = environment.get("id") == "qa" or (environment.get("id") == "agent" and "reward" in old)
    reads_one = (
        is_a_table or environment.get("id", "reverse-text") == "reverse-text"
    ) and "dataset_name" in old
    if reads_one and "eval_dataset_name" not in old and (holdout or {"eval_split", "eval_subset"} & set(old)):
        new["eval_dataset_name"] = old["dataset_name"]
        if is_a_table and holdout:
            new |= {"eval_subset": old.get("dataset_subset"), "eval_split": old.get("dataset_split")}
        elif is_a_table:
            new["eval_subset"] = old.get("eval_subset") or old.get("dataset_subset")
    return new


def open_buffer(
    path: str, *, trust_code: bool, graders: Collection[int] = ()
) -> tuple[Path | None, StoredBuffer]:
    from ...buffers.filtering import StoredBuffer
    from ...data.tables import read_table
    from ...orchestrator.checkpoint.store import find_checkpoint
    from ...run.trust.gate import Gate

    place = Path(path).expanduser()
    Gate.open(place, trust_code=trust_code)
    checkpoint = find_checkpoint(place) if place.is_dir() else None
    if checkpoint is None and (place / "config.toml").is_file():
        raise UserError(f"The run in {path} has no checkpoint, and so no buffer. Train with --ckpt.")
    if checkpoint and not (checkpoint / "buffer").is_dir():
        raise UserError(f"The run in {path} trained on stored examples, so it has no buffer.")
    return checkpoint, StoredBuffer(read_table(str(checkpoint / "buffer") if checkpoint else path), graders)


def _causes(dropped: dict[str, int]) -> str:
    return ", ".join(f"{count:,} by {flag}" for flag, count in dropped.items())
