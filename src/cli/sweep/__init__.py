"""`rl sweep`: a run for each setting of a grid and each seed, compared on the same held-out problems."""

from pathlib import Path
from typing import Annotated

import typer

from ..options import TrustCode


def sweep(
    context: typer.Context,
    output_dir: Annotated[Path, typer.Option(help="The sweep's folder, which gets a folder for each run.")],
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=A,B",
            help="A flag's name and its values, with commas or as a JSON list. Repeat it for a grid.",
        ),
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Runs of each setting, with seeds from --seed up.")] = 3,
    trust_code: TrustCode = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the settings and list the runs.")] = False,
) -> None:
    """Train once for each setting and seed, and compare each setting with the first.

    It takes the @files and flags of `rl --help`. The same command continues a sweep that was stopped.
    """
    from .grid import read_grid
    from .run import list_runs, run_sweep

    grid = read_grid(context.args, vary or [], seeds, output_dir.expanduser())
    if dry_run:
        context.obj.show_progress("warning")
        return list_runs(grid, trust_code=trust_code)
    raise typer.Exit(run_sweep(grid, context.obj, trust_code=trust_code))
