"""Rows from JSON: one object a line, or one array of objects, whatever the file's extension says."""

import json
import re
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

from ...core.text import open_text
from .lines import MAX_NESTING, MAX_ROW_CHARACTERS, Row, TextFile

_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_TOO_DEEP = f"the row is nested more than {MAX_NESTING} levels deep."


def read_json_rows(file: TextFile) -> Iterator[Row]:
    with open_text(file.path, file.encoding) as text:
        head = text.read(4096).lstrip("\ufeff \t\n")
    if head.startswith("[") or re.match(r"\{[ \t]*\n", head):
        return _rows_across_lines(file)
    return _rows_by_line(file)


def _rows_by_line(file: TextFile) -> Iterator[Row]:
    for number, line in file.lines():
        try:
            row = from_json(line, cache_strings="keys")
        except ValueError as error:
            if not line.strip():
                continue
            if "recursion" in str(error):
                raise file.error(number, _TOO_DEEP) from error
            cause = re.sub(r" at line \d+ column \d+", "", str(error))
            raise file.error(number, _not_json(cause, line)) from error
        if type(row) is not dict or line.count("{") + line.count("[") > MAX_NESTING:
            _check_row(row, file, number)
        yield row


def _rows_across_lines(file: TextFile) -> Iterator[Row]:
    """The items of an array, or indented objects one after another, without holding the whole file."""
    decoder = json.JSONDecoder()
    with open_text(file.path, file.encoding) as source:
        text, position, line = "", 0, 1
        in_array = ended = False
        while True:
            if not ended and len(text) - position <= MAX_ROW_CHARACTERS:
                more = source.read(2 * MAX_ROW_CHARACTERS)
                text, position, ended = text[position:] + more, 0, not more
                continue
            if (gap := _BETWEEN_ROWS.match(text, position)) and gap[0]:
                line, position = line + gap[0].count("\n"), gap.end()
            elif position == len(text):
                break
            elif text[position] == ("]" if in_array else "["):
                in_array, position = not in_array, position + 1
            else:
                row, end = _decode_row(decoder, text, position, file, line)
                line, position = line + text.count("\n", position, end), end
                yield row
    if in_array:
        raise file.error(line, "the file ends before its array is closed. Was it cut short?")


def _decode_row(
    decoder: json.JSONDecoder, text: str, start: int, file: TextFile, line: int
) -> tuple[Row, int]:
    try:
        row, end = decoder.raw_decode(text, start)
    except RecursionError as error:
        raise file.error(line, _TOO_DEEP) from error
    except json.JSONDecodeError as error:
        reached = len(text) if error.msg.startswith("Unterminated") else error.pos
        if reached - start > MAX_ROW_CHARACTERS:
            raise file.too_long(line) from error
        cause = _not_json(error.msg.removesuffix(" at"), text[error.pos : error.pos + 80])
        raise file.error(line + text.count("\n", start, error.pos), cause) from error
    except ValueError as error:
        raise file.error(line, "a number has too many digits.") from error
    if end - start > MAX_ROW_CHARACTERS:
        raise file.too_long(line)
    _check_row(row, file, line)
    if _SURROGATE_ESCAPE.search(text, start, end):
        try:
            json.dumps(row, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            raise file.error(line, "a \\u escape holds only half of a character.") from error
    return row, end


def _not_json(cause: str, excerpt: str) -> str:
    return f"this is not valid JSON ({cause}): {excerpt.strip()[:60]!r}"


def _check_row(row: Any, file: TextFile, line: int) -> None:
    if not isinstance(row, dict):
        raise file.error(
            line, f'each row must be an object, such as {{"prompt": "..."}}, not {repr(row)[:60]}.'
        )
    level: list[Any] = [row]
    for _ in range(MAX_NESTING):
        children = (
            item for value in level for item in (value.values() if isinstance(value, dict) else value)
        )
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return
    raise file.error(line, _TOO_DEEP)
