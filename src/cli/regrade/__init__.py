"""`rl regrade`: score a run's saved rollouts with another reward, without the model."""

import json
from pathlib import Path
from typing import Annotated

import typer

from ...core.errors import RunError
from ..options import TrustCode
from ..terminal import show


def regrade(
    ctx: typer.Context,
    reward: Annotated[
        list[str] | None,
        typer.Option(help="As in training, and repeatable. By default the run's own, as its code is now."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="Write the corrected buffer: a new folder, .parquet or .jsonl file.")
    ] = None,
    changes: Annotated[
        Path | None, typer.Option(help="Write each rollout whose reward changes to this new JSONL file.")
    ] = None,
    examples: Annotated[int, typer.Option(min=0, help="How many rises and falls to show.")] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    trust_code: TrustCode = False,
) -> None:
    """Score a run's saved rollouts again, and show which scores and rankings change.

    rl regrade RUN | CHECKPOINT [--reward REWARD] [@file.toml ...] [the environment's flags, such as --data]

    The run is never changed.
    """
    from .run import regrade_run

    out, changes = (path and path.expanduser() for path in (out, changes))
    found = regrade_run(ctx.args, reward or [], out, changes, examples=examples, trust_code=trust_code)
    show(json.dumps(found.figures()) if as_json else found.describe())
    if out is not None and not as_json:
        show(f"\nWrote {out}. To train on it, give it as the data, with --no-buffer.from-scratch.")
    if found.failed:
        raise RunError(f"{found.failed:,} rollouts got no new reward. The first: {found.first_failure}")
