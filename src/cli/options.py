"""Flags that several commands share."""

from typing import Annotated

import typer

By = Annotated[
    list[str] | None,
    typer.Option(
        metavar="COLUMN", help="Break the rewards down by a column, such as info.level. Repeatable."
    ),
]
TrustCode = Annotated[
    bool,
    typer.Option("--trust-code", help="Allow the code, hosts and outside files that a saved run asks for."),
]
