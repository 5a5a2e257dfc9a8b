"""`rl buffer`: see what a run learned about its problems, and filter them for the next stage."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..buffers.config import Filter
from ..core.errors import UserError
from ..core.text import command_line
from . import terminal
from .audit.findings import Kind
from .conversations import describe_cells
from .options import By, TrustCode
from .stages.next_stage import Filtered, filter_buffer, next_stage_args, open_buffer

if TYPE_CHECKING:
    from ..buffers.filtering import Stats

logger = logging.getLogger(__name__)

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
Where = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN=VALUE", help="Keep only this value of a column. Repeatable."),
]
Keep = Annotated[Path | None, typer.Option(metavar="FILE", help="Keep only the problems in an audit's JSON.")]
Drop = Annotated[Path | None, typer.Option(metavar="FILE", help="Drop the problems in an audit's JSON.")]


@app.command()
def stats(path: Source, as_json: AsJson = False, trust_code: TrustCode = False, by: By = None) -> None:
    """Count the pools, the rewards and the problems never tried."""
    checkpoint, buffer = open_buffer(path, trust_code=trust_code)
    found, parts = buffer.stats(), {column: buffer.stats_by(column) for column in by or ()}
    if as_json:
        more = {"by": parts} if parts else {}
        terminal.show(json.dumps(asdict(found) | more, default=asdict))
    else:
        tables = (line for column, each in parts.items() for line in _describe_classes(column, each))
        terminal.show("\n".join([_describe(found, str(checkpoint or path)), *tables]))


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
    trust_code: TrustCode = False,
    conversations: Annotated[
        int, typer.Option(min=0, help="How many of an agent's latest conversations to show for each problem.")
    ] = 1,
    problem: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Show this problem, with its groups. Repeatable.")
    ] = None,
    groups: Annotated[
        int | None,
        typer.Option(min=0, help="How many logged groups to show, from first to latest. 5 with --problem."),
    ] = None,
    where: Where = None,
    keep: Keep = None,
    drop: Drop = None,
) -> None:
    """List problems with their history: those that `filter` would keep."""
    from ..buffers.picking import Picks
    from . import buffer_history as history
    from .logged import Logs

    conditions = Filter(
        drop_solved, solved_at, last, min_reward, max_reward, min_attempts, max_attempts, difficulty, task
    )
    checkpoint, buffer = open_buffer(path, trust_code=trust_code)
    rows = buffer.select(conditions, Picks(where or (), problem or (), keep, drop)).rows
    listed = rows[: limit or (None if as_json else 20)]
    logs = Logs.of(Path(path).expanduser(), checkpoint, trust_code=trust_code)
    if groups and not logs.rollouts:
        raise UserError(f"--groups reads a run's rollouts/, and {path} has none. Name the run's folder.")
    found = history.latest_conversations(logs, buffer, listed) if conversations else {}
    most = 5 * bool(problem) if groups is None else groups
    logged = (
        history.groups_over_time(logs, {each["problem_id"] for each in buffer.records(listed)}, most)
        if most
        else {}
    )
    for row, record in zip(listed.tolist(), buffer.records(listed), strict=True):
        best = history.best_rollout(buffer, row) if problem else {}
        shown = found.get(record["problem_id"], [])[:conversations]
        over_time = logged.get(record["problem_id"], [])
        if as_json:
            more = {
                "conversations": [*map(asdict, shown)],
                "groups": [*map(history.group_as_json, over_time)],
                "best_rollout": best,
            }
            terminal.show(json.dumps(record | {key: each for key, each in more.items() if each}, default=str))
        else:
            lines = [*map(history.describe_group, over_time), *map(history.describe_conversation, shown)]
            lines += [history.describe_best(best)] if best else []
            terminal.show("\n".join([_describe_problem(record), *lines]))
    if not as_json:
        terminal.show(f"Showing {len(listed):,} of {len(rows):,} matching problems.")


@app.command()
def audit(
    path: Source,
    only: Annotated[list[Kind] | None, typer.Option(help="Look only for this kind. Repeatable.")] = None,
    examples: Annotated[int, typer.Option(min=0, help="How many problems of each kind to show.")] = 3,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print every finding, for filter's --drop and --keep.")
    ] = False,
    solved_at: Annotated[float, typer.Option(help="The reward that counts as correct.")] = 1.0,
    samples: Annotated[
        Path | None, typer.Option(help="Also read these rollouts, from rl eval --samples.")
    ] = None,
    held_out: Annotated[str | None, typer.Option(help="A test set to look for overlap with.")] = None,
    trust_code: TrustCode = False,
) -> None:
    """List what deserves a look: doubtful references, lost problems, copies, leaks, and reward for length."""
    from .audit import run

    if not math.isfinite(solved_at):
        raise UserError("--solved-at must be a finite number.")
    found = run.audit(
        path,
        only or list(Kind),
        solved_at=solved_at,
        samples=samples and samples.expanduser(),
        held_out=held_out,
        trust_code=trust_code,
    )
    lines = (
        found.as_json() if as_json else [f"{path}: {len(found.ids):,} problems", *found.describe(examples)]
    )
    for line in lines:
        terminal.show(line)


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
    trust_code: TrustCode = False,
    where: Where = None,
    keep: Keep = None,
    drop: Drop = None,
) -> None:
    """Write the problems that pass every condition, with their history. PATH is never changed."""
    from ..buffers.picking import Picks

    conditions = Filter(
        drop_solved, solved_at, last, min_reward, max_reward, min_attempts, max_attempts, difficulty, task
    )
    picks = Picks(where or (), (), keep, drop)
    filtered = filter_buffer(path, out.expanduser(), conditions, trust_code=trust_code, picks=picks)
    command = _next_command(Path(path).expanduser(), filtered, trust_code)
    terminal.show(f"{filtered.summary()}\nWrote {out}. To start the next stage:")
    terminal.show("  " + command_line(command))
    if push_to_hub is not None:
        from ..buffers.storage.export import push_rows
        from ..buffers.storage.writing import ExportedRows

        terminal.show(f"Pushed to {push_rows(ExportedRows.whole(filtered.dataset), push_to_hub)}.")


def _next_command(source: Path, filtered: Filtered, trust_code: bool) -> list[str]:
    """An @file counts as the user's word, so the saved config is offered only if it passes the gate."""
    from ..run.trust.gate import Gate, Untrusted
    from ..run.trust.keys import demands
    from .settings.resolve import resolve_settings

    out, checkpoint = filtered.out, filtered.checkpoint
    folder = ["--output-dir", str(out.with_name(f"{out.stem}-run"))]
    if checkpoint is None:
        return [*next_stage_args(checkpoint, filtered.out, {}), *folder]
    command = [f"@{checkpoint / 'config.toml'}", *next_stage_args(checkpoint, filtered.out, {}), *folder]
    config = resolve_settings(command).config
    # Data that the command itself spells out is the user's word, once they run it.
    data = [each.value for each in demands(config) if json.dumps(each.value) in " ".join(command)]
    try:
        Gate(source, trust_code).admit(checkpoint, config, {"output_dir": folder[1]}, data=data)
    except Untrusted as refusal:
        logger.warning("The command below leaves out the saved settings. %s", refusal)
        return [
            "--model-name",
            str(checkpoint / "model"),
            "--data",
            str(out),
            "--no-buffer.from-scratch",
            *folder,
        ]
    return command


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


def _describe_classes(column: str, classes: dict[str, Stats]) -> Iterator[str]:
    width = max(map(len, [column, *classes]))
    yield f"\n  {column:<{width}}   problems  never tried     solved       hard  mean reward"
    for name, each in classes.items():
        counts = f"{each.problems:>9,} {each.never_tried:>12,} {each.solved:>10,} {each.pools['hard']:>10,}"
        mean = "-" if each.reward_mean is None else f"{each.reward_mean:.3f}"
        yield f"  {name:<{width}}  {counts} {mean:>12}"


def _describe_problem(record: dict[str, Any]) -> str:
    history = "never tried"
    if record["attempts"]:
        recent = " ".join(f"{mean:.2f}" for mean in record["reward_recent"])
        history = f"attempts {record['attempts']:,}  mean {record['reward_mean']:.2f}  recent {recent}"
    head = f"{record['problem_id']}  {record['difficulty']}  {history}"
    return "\n".join([head, *describe_cells(record["row"], 2)])
