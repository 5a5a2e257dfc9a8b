"""Splitting delimited text into cells.

Not with the csv module: it cannot tell a quoted cell, whose spaces count, from a padded one. And it either
refuses a space after a closing quote, or lets an unclosed quote swallow the rest of the file.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from .lines import MAX_ROW_CHARACTERS, TextFile

_PADDING = " \t\n\xa0"
_OPENING_QUOTE = re.compile(r' *"')
_UP_TO_CLOSING_QUOTE = re.compile(r'((?:[^"]++|"")*+)" *')


@dataclass(frozen=True, slots=True)
class Record:
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")


def read_records(file: TextFile, separator: str) -> Iterator[Record]:
    lines = file.lines()
    for number, line in lines:
        if '"' in line:
            yield Record(number, _split_quoted(file, number, line, lines, separator))
        else:
            yield Record(number, [cell.strip(_PADDING) for cell in line.removesuffix("\n").split(separator)])


def _split_quoted(
    file: TextFile, number: int, line: str, following: Iterator[tuple[int, str]], separator: str
) -> list[str]:
    cells, position = [], 0
    while True:
        cell = None
        if opening := _OPENING_QUOTE.match(line, position):
            cell, last_line, end = _read_quoted(file, number, line, opening.end(), following)
            if last_line[end : end + 1] in (separator, "\n", ""):
                line = last_line
            elif "\n" in cell:
                raise file.error(
                    number,
                    'a quote opens a cell, and the next quote does not end it. Write "" inside a cell.',
                )
            else:
                cell = None  # Such as `"Hi" he said`, from a program that never quotes.
        if cell is None:
            end = found if (found := line.find(separator, position)) >= 0 else len(line)
            cell = line[position:end].strip(_PADDING)
        cells.append(cell)
        if line[end : end + 1] in ("\n", ""):
            return cells
        position = end + 1


def _read_quoted(
    file: TextFile, number: int, line: str, start: int, following: Iterator[tuple[int, str]]
) -> tuple[str, str, int]:
    """The text of the cell that starts inside a quote at `start`, the line that it ends on, and where."""
    parts, size = [], 0
    while not (closed := _UP_TO_CLOSING_QUOTE.match(line, start)):
        parts.append(line[start:])
        size += len(line)
        if size > MAX_ROW_CHARACTERS:
            raise file.error(number, f"a quote is not closed within {MAX_ROW_CHARACTERS:,} characters.")
        (_, line), start = next(following, (0, "")), 0
        if not line:
            raise file.error(number, "a quote opens a cell and is never closed.")
    return "".join([*parts, closed[1]]).replace('""', '"'), line, closed.end()
