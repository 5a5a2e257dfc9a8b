"""Rows from CSV and TSV files. Every cell is text, so that 007 stays 007."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from ...core.errors import UserError
from .csv_records import Record, read_records
from .lines import Row, TextFile
from .names import PROMPT_NAMES, fold_name

logger = logging.getLogger(__name__)

_SAMPLE_RECORDS = 50
_TOTALS = ("total", "totals", "grand total")


@dataclass(frozen=True)
class _Layout:
    separator: str
    header: Record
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
        logger.info(
            "%s: the header is on line %d, and what stands above it is skipped.", file.path, header.line
        )
    names = _column_names(file, header)
    unnamed = [name for name, cell in zip(names, header.cells, strict=False) if not cell]
    # A table of one column has no separator, so its commas are text.
    separator = layout.separator if len(header.cells) > 1 else "\n"
    totals, last = [], header
    for record in read_records(file, separator):
        if record.line <= header.line or not record.filled or record.cells == header.cells:
            continue
        if len(record.cells) != len(names):
            _check_width(file, record, len(names), separator)
        if record.cells[0].lower() in _TOTALS:
            totals.append(record.line)
        last, row = record, dict(zip(names, record.cells, strict=False))
        for name in unnamed:
            if not row[name]:
                del row[name]
        yield row
    if totals == [last.line]:
        raise file.error(last.line, "the last row looks like a row of totals, not a problem. Delete it.")


def _find_layout(file: TextFile, usual_separator: str) -> _Layout | None:
    _, first_line = next(file.lines(), (0, ""))
    declared = re.fullmatch(r'"?sep=(.)"? *\n', first_line, re.IGNORECASE)
    separators = declared[1] if declared else dict.fromkeys(usual_separator + ",;\t|")
    layouts: list[_Layout] = []
    for separator in separators:
        records: list[Record] = []
        # Under the wrong separator, quotes fall in the wrong places. Real mistakes come up later.
        with suppress(UserError):
            for record in islice(read_records(file, separator), bool(declared), _SAMPLE_RECORDS):
                records.append(record)
        layouts += _possible_layouts(records, separator)
    if not layouts:
        next(read_records(file, usual_separator), None)
    return max(layouts, key=_plausibility, default=None)


def _plausibility(layout: _Layout) -> tuple[bool, bool, bool, float]:
    several_columns = layout.header.filled > 1
    # A lone "Problem" is a title if another row names the prompt and more.
    return (
        layout.names_prompt,
        several_columns and layout.names_prompt,
        layout.agreement > 0.5 and several_columns,
        layout.agreement,
    )


def _possible_layouts(records: list[Record], separator: str) -> Iterator[_Layout]:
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


def _has_fuller_row(records: list[Record], padded_title: Record) -> bool:
    return (
        len(padded_title.cells) > 1 and not padded_title.cells[-1] and any(row.filled > 1 for row in records)
    )


def _column_names(file: TextFile, header: Record) -> list[str]:
    width = max(number for number, cell in enumerate(header.cells, 1) if cell)
    names = [cell.strip() or f"column_{number}" for number, cell in enumerate(header.cells[:width], 1)]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise file.error(header.line, f"{count} columns are named {name!r}. Give each its own name.")
    return names


def _check_width(file: TextFile, record: Record, width: int, separator: str) -> None:
    if len(record.cells) < width or any(record.cells[width:]):
        raise file.error(
            record.line,
            f"the header has {width} columns, but this row has {len(record.cells)}: "
            f"{separator.join(record.cells)[:60]!r}. "
            f"Put a cell in double quotes if it holds {separator!r} or a line break.",
        )
