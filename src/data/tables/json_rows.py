"""Rows from JSON: one object a line, or one array of objects, whatever the file's extension says."""

import json
import re
from collections.abc import Iterator
from typing import Any

from .text_file import MAX_NESTING, Row, TextFile

_NEXT_VALUE = re.compile(r"[^\s,\ufeff]")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_TOO_DEEP = f"the row is nested more than {MAX_NESTING} levels deep."
_decode = json.JSONDecoder().raw_decode


def read_json_rows(file: TextFile) -> Iterator[Row]:
    position, in_array = 0, False
    while found := _NEXT_VALUE.search(file.text, position):
        if found[0] == ("]" if in_array else "["):
            in_array, position = not in_array, found.end()
        else:
            row, position = _read_row(file, found.start())
            yield row
    if in_array:
        raise file.error(position, "the file ends before its array is closed. Was it cut short?")


def _read_row(file: TextFile, start: int) -> tuple[Row, int]:
    text = file.text
    try:
        row, end = _decode(text, start)
        file.check_length(start, end)
        if _SURROGATE_ESCAPE.search(text, start, end):
            json.dumps(row, ensure_ascii=False).encode()
    except RecursionError as error:
        raise file.error(start, _TOO_DEEP) from error
    except json.JSONDecodeError as error:
        # A row that lacks its end is noticed only on the next line.
        at = start if error.colno == 1 else error.pos
        cause = f"{error.msg.removesuffix(' at')}): {text[at : at + 60].partition(chr(10))[0]!r}"
        raise file.error(at, f"this is not valid JSON ({cause}") from error
    except UnicodeEncodeError as error:
        raise file.error(start, "a \\u escape holds only half of a character.") from error
    except ValueError as error:
        raise file.error(start, "a number has too many digits.") from error
    if not isinstance(row, dict):
        raise file.error(
            start, f'each row must be an object, such as {{"prompt": "..."}}, not {repr(row)[:60]}.'
        )
    if text.count("{", start, end) + text.count("[", start, end) > MAX_NESTING and _is_too_deep(row):
        raise file.error(start, _TOO_DEEP)
    return row, end


def _is_too_deep(value: Any, depth: int = 1) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth > MAX_NESTING or any(_is_too_deep(item, depth + 1) for item in items)
