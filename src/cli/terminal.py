"""Printing for a person. Text from outside is never markup."""

import sys
from contextlib import suppress
from typing import TextIO

from ..core.text import printable


def show(text: str, style: str = "", *, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    text = printable(text)
    if style and stream.isatty():
        from rich.console import Console

        console = Console(file=stream)
        with console.capture() as capture:
            console.out(text, style=style, highlight=False, end="")
        text = capture.get()
    # A closed terminal, or a `tee` that Ctrl-C killed, must not stop a run from saving.
    with suppress(OSError, ValueError):
        encoding = stream.encoding or "utf-8"
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
        stream.flush()
