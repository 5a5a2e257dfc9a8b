"""`rl report`: one page about one or more runs."""

from pathlib import Path
from typing import Annotated

import typer

from ..options import By, TrustCode
from ..terminal import show


def report(
    runs: Annotated[
        list[Path],
        typer.Argument(metavar="RUN...", help="Run folders. The others are compared with the first."),
    ],
    out: Annotated[Path, typer.Option(help="The file to write. Only an earlier report is replaced.")] = Path(
        "report.html"
    ),
    trust_code: TrustCode = False,
    by: By = None,
) -> None:
    """Write one self-contained HTML page with the runs' curves, evaluations, config and rollouts."""
    from ...run.trust.gate import Gate
    from .page import write_report

    folders = [Gate.open(run.expanduser(), trust_code=trust_code).root for run in runs]
    write_report(folders, out.expanduser(), by or (), trust_code=trust_code)
    show(f"Wrote {out}.")
