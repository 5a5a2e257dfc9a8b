"""Flags that several commands share."""

from typing import Annotated

import typer

TrustCode = Annotated[
    bool,
    typer.Option("--trust-code", help="Allow the code, hosts and outside files that a saved run asks for."),
]
