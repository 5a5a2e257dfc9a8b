"""`rl buffer`: see what a run learned about its problems, and filter them for the next stage."""

from __future__ import annotations

import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..buffers.config import Filter
from ..core.text import command_line
from . import terminal
from .next_stage import Filtered, filter_buffer, next_stage_args, open_buffer
from .options import TrustCode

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


@app.command()
def stats(path: Source, as_json: AsJson = False, trust_code: TrustCode = False) -> None:
    """Count the pools, the rewards and the problems never tried."""
    checkpoint, buffer = open_buffer(path, trust_code=trust_code)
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
    trust_code: TrustCode = False,
    conversations: Annotated[
        int, typer.Option(min=0, help="How many of an agent's latest conversations to show for each problem.")
    ] = 1,
) -> None:
    """List problems with their history: those that `filter` would keep."""
    from .buffer_conversations import describe_conversation, latest_conversations

    conditions = Filter(
        drop_solved, solved_at, last, min_reward, max_reward, min_attempts, max_attempts, difficulty, task
    )
    checkpoint, buffer = open_buffer(path, trust_code=trust_code)
    rows = buffer.select(conditions).rows
    listed = rows[: limit or (None if as_json else 20)]
    found = latest_conversations(Path(path).expanduser(), checkpoint, buffer, listed) if conversations else {}
    for record in buffer.records(listed):
        shown = found.get(record["problem_id"], [])[:conversations]
        if as_json:
            more = {"conversations": [asdict(each) for each in shown]} if shown else {}
            terminal.show(json.dumps(record | more, default=str))
        else:
            terminal.show("\n".join([_describe_problem(record), *map(describe_conversation, shown)]))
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
    trust_code: TrustCode = False,
) -> None:
    """Write the problems that pass every condition, with their history. PATH is never changed."""
    conditions = Filter(
        drop_solved, solved_at, last, min_reward, max_reward, min_attempts, max_attempts, difficulty, task
    )
    filtered = filter_buffer(path, out.expanduser(), conditions, trust_code=trust_code)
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
