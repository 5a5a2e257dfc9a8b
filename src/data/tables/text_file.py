"""The text of a data file, and the limits on one row."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.errors import UserError

MAX_ROW_CHARACTERS = 16_000_000
MAX_NESTING = 32
MAX_COLUMNS = 1000

Row = dict[str, Any]


@dataclass(frozen=True)
class TextFile:
    path: Path
    text: str
    notify: Callable[[str], None]
    """Tells the user which way the file was taken, where it could mean two things."""
    delimiter: str | None = None
    """The user's choice, if any."""
    has_flags: bool = True

    def place(self, position: int) -> str:
        line = self.text.count("\n", 0, position) + 1
        return f"{self.path}, line {line}"

    def error(self, position: int, cause: str) -> UserError:
        return UserError(f"{self.place(position)}: {cause}")

    def check_length(self, start: int, end: int) -> None:
        if end - start > MAX_ROW_CHARACTERS:
            raise self.error(start, f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters.")
