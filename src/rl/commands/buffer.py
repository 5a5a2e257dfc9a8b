"""`rl buffer`: see what a run learned about its problems, and filter them for the next stage."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tomli
import typer

from buffers.filters import Filter
from rl import terminal
from rlcore.errors import UserError
from rlcore.text import read_text

if TYPE_CHECKING:
    from datasets import Dataset

    from buffers.offline import Stats, StoredBuffer

app = typer.Typer(help="Inspect and filter the problems and history that a run saved.", no_args_is_help=True)

Source = Annotated[str, typer.Argument(metavar="PATH", help="A run, a checkpoint or a dataset.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
DropSolved = Annotated[
    bool, typer.Option("--drop-solved", help="Drop problems whose latest group mean is 1.")
]
SolvedAt = Annotated[float | None, typer.Option(help="The group mean that counts as solved, in place of 1.")]
Last = Annotated[int | None, typer.Option(metavar="K", help="Solved means each of the last K groups was.")]
MinReward = Annotated[float | None, typer.Option(help="Drop tried problems with a lower mean reward.")]
MaxReward = Annotated[float | None, typer.Option(help="Drop tried problems with a higher mean reward.")]
MinAttempts = Annotated[int | None, typer.Option(min=0, help="Drop problems with fewer scored groups.")]
MaxAttempts = Annotated[int | None, typer.Option(min=0, help="Drop problems with more scored groups.")]
Difficulties = Annotated[list[str] | None, typer.Option(help="Keep only easy, normal or hard. Repeatable.")]
Tasks = Annotated[list[str] | None, typer.Option(help="Keep only this value of the task column. Repeatable.")]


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


@app.command()
def stats(path: Source, as_json: AsJson = False) -> None:
    """Count the pools, the rewards and the problems never tried."""
    checkpoint, buffer = _open(path)
    found = buffer.stats()
    terminal.show(json.dumps(asdict(found)) if as_json else _describe(found, str(checkpoint or path)))


@app.command()
def show(
    path: Source,
    limit: Annotated[int | None, typer.Option(min=1, help="By default 20, or all under --json.")] = None,
    as_json: AsJson = False,
    drop_solved: DropSolved = False,
    solved_at: SolvedAt = None,
    last: Last = None,
    min_reward: MinReward = None,
    max_reward: MaxReward = None,
    min_attempts: MinAttempts = None,
    max_attempts: MaxAttempts = None,
    difficulty: Difficulties = None,
    task: Tasks = None,
) -> None:
    """List problems with their history: those that `filter` would keep."""
    conditions = Filter(
        drop_solved, solved_at, last, min_reward, max_reward, min_attempts, max_attempts, difficulty, task
    )
    _, buffer = _open(path)
    rows = buffer.select(conditions).rows
    listed = rows[: limit or (None if as_json else 20)]
    for record in buffer.records(listed):
        terminal.show(json.dumps(record, default=str) if as_json else _describe_problem(record))
    if not as_json:
        terminal.show(f"Showing {len(listed):,} of {len(rows):,} matching problems.")


@app.command("filter")
def filter_(
    path: Source,
    out: Annotated[Path, typer.Argument(help="A new dataset folder, .parquet file or .jsonl file.")],
    drop_solved: DropSolved = False,
    solved_at: SolvedAt = None,
    last: Last = None,
    min_reward: MinReward = None,
    max_reward: MaxReward = None,
    min_attempts: MinAttempts = None,
    max_attempts: MaxAttempts = None,
    difficulty: Difficulties = None,
    task: Tasks = None,
    push_to_hub: Annotated[
        str | None, typer.Option(metavar="NAME", help="Also upload OUT as a new, private hub dataset.")
    ] = None,
) -> None:
    """Write the problems that pass every condition, with their history. PATH is never changed."""
    conditions = Filter(
        drop_solved, solved_at, last, min_reward, max_reward, min_attempts, max_attempts, difficulty, task
    )
    filtered = filter_buffer(path, out.expanduser(), conditions)
    terminal.show(f"{filtered.summary()}\nWrote {out}. To start the next stage:")
    new_folder = filtered.out.with_name(f"{filtered.out.stem}-run")
    terminal.show("  " + terminal.command_line([*next_stage_args(filtered), "--output-dir", str(new_folder)]))
    if push_to_hub is not None:
        from buffers.hub import push_rows
        from buffers.writing import Rows

        terminal.show(f"Pushed to {push_rows(Rows.whole(filtered.dataset), push_to_hub)}.")


def filter_buffer(path: str, out: Path, conditions: Filter) -> Filtered:
    """Write to `out` those problems of a run, a checkpoint or a dataset that pass `conditions`."""
    from buffers.export import check_destination, write_rows
    from buffers.writing import Rows

    check_destination(out)
    checkpoint, buffer = _open(path)
    source = checkpoint or Path(path).expanduser()
    if out.resolve().is_relative_to(source.resolve()):
        raise UserError(f"{out} lies inside {source}, which is never changed. Name another place.")
    selection = buffer.select(conditions)
    if not len(selection.rows):
        raise UserError(f"No problem is left ({_causes(selection.dropped)}), so nothing was written.")
    kept = buffer.dataset.select(selection.rows, keep_in_memory=True, new_fingerprint="filtered")
    write_rows(Rows.whole(kept), out)
    return Filtered(checkpoint, out, kept, selection.dropped)


def next_stage_args(filtered: Filtered) -> list[str]:
    """The flags, all but --output-dir, that train on the filtered problems from the checkpoint's weights."""
    if filtered.checkpoint is None:
        return ["--model-name", "MODEL", "--data", str(filtered.out), "--no-buffer.from-scratch"]
    config = filtered.checkpoint / "config.toml"
    orchestrator = tomli.loads(read_text(config)).get("orchestrator", {})
    environment = orchestrator.get("environment", {})
    holdout = "holdout" in orchestrator.get("eval", {})
    if isinstance(environment, list):
        tables = [
            each | {"args": each.get("args", {}) | _dataset_args(each, filtered.out, holdout)}
            for each in environment
        ]
        data = ["--orchestrator.environment", json.dumps(tables)]
    else:
        data = [
            "--orchestrator.environment.args",
            json.dumps(_dataset_args(environment, filtered.out, holdout)),
        ]
    return [
        f"@{config}",
        "--model-name",
        str(filtered.checkpoint / "model"),
        "--no-model.revision",
        *data,
        "--no-buffer.from-scratch",
    ]


def _dataset_args(environment: dict[str, Any], out: Path, holdout: bool) -> dict[str, Any]:
    old = environment.get("args", {})
    new: dict[str, Any] = {"dataset_name": str(out)}
    new |= {key: None for key in ("dataset_split", "dataset_subset") if key in old}
    # A buffer holds only what was trained on, so evaluation goes on reading the earlier dataset.
    reads_one = environment.get("id", "reverse-text") in ("qa", "reverse-text") and "dataset_name" in old
    if reads_one and "eval_dataset_name" not in old and (holdout or {"eval_split", "eval_subset"} & set(old)):
        new["eval_dataset_name"] = old["dataset_name"]
        if environment.get("id") == "qa" and holdout:
            new |= {"eval_subset": old.get("dataset_subset"), "eval_split": old.get("dataset_split")}
        elif environment.get("id") == "qa":
            new["eval_subset"] = old.get("eval_subset") or old.get("dataset_subset")
    return new


def _open(path: str) -> tuple[Path | None, StoredBuffer]:
    from buffers.offline import StoredBuffer
    from orchestrator.checkpoint.store import find_checkpoint
    from rlcore.tables import read_table

    place = Path(path).expanduser()
    checkpoint = find_checkpoint(place) if place.is_dir() else None
    if checkpoint is None and (place / "config.toml").is_file():
        raise UserError(f"The run in {path} has no checkpoint, and so no buffer. Train with --ckpt.")
    return checkpoint, StoredBuffer(read_table(str(checkpoint / "buffer") if checkpoint else path))


def _causes(dropped: dict[str, int]) -> str:
    return ", ".join(f"{count:,} by {flag}" for flag, count in dropped.items())


def _describe(found: Stats, source: str) -> str:
    lines = [
        f"{source}: {found.problems:,} problems",
        f"  never tried    {found.never_tried:,}",
        f"  solved         {found.solved:,}",
        f"  pools          {', '.join(f'{count:,} {name}' for name, count in found.pools.items())}",
        f"  groups         {found.attempts:,} scored, {found.held_groups:,} held",
    ]
    if found.reward_mean is not None:
        lines.append(f"  mean reward    {found.reward_mean:.3f} over the tried problems:")
        tallest = max(each.problems for each in found.histogram)
        for each in found.histogram:
            bar = "#" * -(-40 * each.problems // tallest)
            lines.append(f"    {each.low:5.2f} to {each.high:5.2f} {each.problems:>9,} {bar}".rstrip())
    return "\n".join(lines)


def _describe_problem(record: dict[str, Any]) -> str:
    history = "never tried"
    if record["attempts"]:
        recent = " ".join(f"{mean:.2f}" for mean in record["reward_recent"])
        history = f"attempts {record['attempts']:,}  mean {record['reward_mean']:.2f}  recent {recent}"
    lines = [f"{record['problem_id']}  {record['difficulty']}  {history}"]
    for name, value in record["row"].items():
        if value is not None:
            text = json.dumps(value, ensure_ascii=False, default=str)
            lines.append(f"  {name}: {text if len(text) <= 100 else text[:97] + '...'}")
    return "\n".join(lines)
