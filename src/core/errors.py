"""The failures that are reported as a message instead of a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in a flag, a config or an input. The message names the cause; the command exits 2."""


class RunError(Exception):
    """A run cannot go on. The message says why; the command exits 1."""


class WriteFailed(RunError):
    """The disk refused a file. No part's state is harmed, and the work is done again after a resume."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest of `known`, to append to a message, or nothing if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, whose message may run to pages."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
