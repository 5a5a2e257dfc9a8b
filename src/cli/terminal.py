"""What a person sees: messages, and the line for each step. Text from outside is never markup."""

import os
import sys
from collections.abc import Mapping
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


def can_show_live() -> bool:
    """Whether stdout is a terminal that can move its cursor and draw curves."""
    stream = sys.stdout
    is_unicode = (getattr(stream, "encoding", None) or "").lower().startswith("utf")
    return is_unicode and stream.isatty() and os.environ.get("TERM", "dumb") not in ("dumb", "unknown", "")


def step_line(metrics: Mapping[str, float], max_steps: int) -> str:
    columns = (
        ("reward/mean", "reward {:.3f}"),
        ("loss", "loss {:+.3f}"),
        ("grad_norm", "grad {:.2f}"),
        ("lr", "lr {:.1e}"),
        ("time/step", "{:.1f} s"),
    )
    step = f"Step {metrics['step']:>{len(str(max_steps))}}/{max_steps}"
    return "  ".join([step, *(form.format(metrics[key]) for key, form in columns if key in metrics)])
