"""The lines of a text file, and the limits on one row."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.errors import UserError
from ...core.text import open_text

MAX_ROW_CHARACTERS = 16_000_000
MAX_NESTING = 32
MAX_COLUMNS = 1000

Row = dict[str, Any]


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    def lines(self) -> Iterator[tuple[int, str]]:
        """Each line with its number. One that is over the limit is refused before the rest of it is read."""
        with open_text(self.path, self.encoding) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_ROW_CHARACTERS:
                    raise self.too_long(number)
                # Files joined with `cat` keep each part's byte-order mark.
                yield number, line.lstrip("\ufeff")

    def error(self, line: int, cause: str) -> UserError:
        return UserError(f"{self.path}, line {line}: {cause}")

    def too_long(self, line: int) -> UserError:
        return self.error(line, f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters.")
