"""Rows from CSV and TSV files. Every cell is text, so that 007 stays 007."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from ...core.errors import UserError
from .names import FLAG, PROMPT_NAMES, fold_name
from .text_file import Row, TextFile

_SAMPLE_RECORDS = 50
_TOTALS = ("total", "totals", "grand total")
_PADDING = " \t\xa0"
_LINE = re.compile(".*")
_UNCLOSED_QUOTE = re.compile(r' *"(?:[^"\n]++|"")*+(?!")')


@dataclass(frozen=True, slots=True)
class _Record:
    start: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")


@dataclass(frozen=True)
class _Layout:
    separator: str
    header: _Record
    has_title: bool
    names_prompt: bool
    agreement: float
    """The share of the first rows that have as many cells as the header."""


def read_csv_rows(file: TextFile, usual_separator: str) -> Iterator[Row]:
    layout = _find_layout(file, usual_separator)
    if layout is None:
        return
    header = layout.header
    if layout.has_title:
        file.notify(
            f"{file.place(header.start)} is taken as the header, and what stands above is skipped. "
            "If that is wrong, make the header the first line."
        )
    names = _column_names(file, header)
    unnamed = [name for name, cell in zip(names, header.cells, strict=False) if not cell]
    # A table of one column has no separator, so its commas are text.
    separator = layout.separator if len(header.cells) > 1 else "\n"
    totals, last = [], header
    for record in _records(file, separator, header.start):
        if not record.filled or record.cells == header.cells:
            continue
        if len(record.cells) != len(names):
            _check_width(file, record, len(names), separator)
        if record.cells[0].lower() in _TOTALS:
            totals.append(record.start)
        last, row = record, dict(zip(names, record.cells, strict=False))
        for name in unnamed:
            if not row[name]:
                del row[name]
        yield row
    if totals == [last.start] and any(map(str.isdigit, "".join(last.cells))):
        file.notify(f"{file.place(last.start)} is read as a problem. If it is a row of totals, delete it.")


def _records(file: TextFile, separator: str, position: int) -> Iterator[_Record]:
    """Not by the csv module, which cannot tell a quoted cell, whose spaces count, from a padded one."""
    text, between = file.text, re.escape(separator)
    next_cell = re.compile(rf'(?: *"((?:[^"]++|"")*+)" *?|([^\n{between}]*))(?:(\n|\Z)|{between})')
    while position < len(text) and (line := _LINE.match(text, start := position)):
        file.check_length(*line.span())
        if '"' not in line[0]:
            cells, position = [cell.strip(_PADDING) for cell in line[0].split(separator)], line.end() + 1
        else:
            cells, row_end = [], None
            while row_end is None and (cell := next_cell.match(text, position)):
                quoted, plain, row_end = cell.groups()
                # `"Hi" he said` is text, from a program that never quotes.
                if plain and _UNCLOSED_QUOTE.match(text, position):
                    raise file.error(start, 'a quote opens a cell and never ends it. Write "" inside a cell.')
                cells.append(plain.strip(_PADDING) if quoted is None else quoted.replace('""', '"'))
                position = cell.end()
            file.check_length(start, position)
        yield _Record(start, cells)


def _find_layout(file: TextFile, usual_separator: str) -> _Layout | None:
    declared = re.match(r'"?sep=(.)"? *\n', file.text, re.IGNORECASE)
    separators = file.delimiter or (declared[1] if declared else dict.fromkeys(usual_separator + ",;\t|"))
    layouts: list[_Layout] = []
    for separator in separators:
        records: list[_Record] = []
        # Under the wrong separator, quotes fall in the wrong places. Real mistakes come up later.
        with suppress(UserError):
            for record in islice(
                _records(file, separator, declared.end() if declared else 0), _SAMPLE_RECORDS
            ):
                records.append(record)
        layouts += _possible_layouts(records, separator)
    if not layouts:
        next(_records(file, file.delimiter or usual_separator, 0), None)
        return None
    best = max(layouts, key=_plausibility)
    for other in layouts:
        fits_too = other.header.filled > 1 and other.agreement >= best.agreement > 0
        if fits_too and other.separator != best.separator and other.header.start == best.header.start:
            typed = shlex.quote(other.separator.replace("\t", "tab"))
            declare = f"make {'sep=' + other.separator!r} its first line"
            file.notify(
                f"{file.path} is split at {best.separator!r}. To split it at {other.separator!r} instead, "
                f"{f'pass {FLAG}delimiter {typed}' if file.has_flags else declare}."
            )
    return best


def _plausibility(layout: _Layout) -> tuple[bool, bool, bool, float]:
    several_columns = layout.header.filled > 1
    # A lone "Problem" is a title if another row names the prompt and more.
    return (
        layout.names_prompt,
        several_columns and layout.names_prompt,
        layout.agreement > 0.5 and several_columns,
        layout.agreement,
    )


def _possible_layouts(records: list[_Record], separator: str) -> Iterator[_Layout]:
    """The header is the first row, or one below a title: after an empty row, or fuller than all above it."""
    for index, record in enumerate(records):
        above = [earlier.filled for earlier in records[:index] if earlier.filled]
        if not record.filled or (above and records[index - 1].filled and max(above) >= record.filled):
            continue
        names_prompt = any(fold_name(cell) in PROMPT_NAMES for cell in record.cells if len(cell) < 20)
        # Without a known name to go by, only lone cells count as a title: anything more could be the header.
        if above and not names_prompt and (max(above) > 1 or record.filled == 1):
            continue
        widths = Counter(len(later.cells) for later in records[index + 1 :] if later.filled)
        agreement = widths[len(record.cells)] / widths.total() if widths else 0.0
        if names_prompt or record.filled > 1 or not _has_fuller_row(records[index + 1 :], record):
            yield _Layout(separator, record, bool(above), names_prompt, agreement)


def _has_fuller_row(records: list[_Record], padded_title: _Record) -> bool:
    return (
        len(padded_title.cells) > 1 and not padded_title.cells[-1] and any(row.filled > 1 for row in records)
    )


def _column_names(file: TextFile, header: _Record) -> list[str]:
    width = max(number for number, cell in enumerate(header.cells, 1) if cell)
    names = [cell.strip() or f"column_{number}" for number, cell in enumerate(header.cells[:width], 1)]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise file.error(header.start, f"{count} columns are named {name!r}. Give each its own name.")
    return names


def _check_width(file: TextFile, record: _Record, width: int, separator: str) -> None:
    if len(record.cells) < width or any(record.cells[width:]):
        raise file.error(
            record.start,
            f"the header has {width} columns, but this row has {len(record.cells)}: "
            f"{separator.join(record.cells)[:60]!r}. "
            f"Put a cell in double quotes if it holds {separator!r} or a line break.",
        )
