"""A prompt built from several columns. A template may be a stranger's, so it can only name columns."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from string import Formatter, ascii_uppercase
from typing import Any

from .chats import NO_IMAGES, is_message

_BRACES = "Write {{ and }} for braces that belong to the text, as in \\boxed{{}}"


@lru_cache(maxsize=16)
def template_fields(template: str) -> tuple[str, ...]:
    """The columns that it names. Raises `ValueError` for anything in braces that is not a plain name."""
    try:
        fields = [field for _, *field in Formatter().parse(template) if field[0] is not None]
    except ValueError as error:
        raise ValueError(f"a brace lacks its partner. {_BRACES}") from error
    for name, spec, conversion in fields:
        if not name or spec or conversion or "." in name or "[" in name:
            raise ValueError(
                f"only a column's name may stand in braces, with none of . [ ! : in it. {_BRACES}"
            )
    if not fields:
        raise ValueError("it names no column, as {question} would, so all prompts would be the same")
    return tuple(dict.fromkeys(str(name) for name, _, _ in fields))


def fill(template: str, cells: Mapping[str, Any]) -> str:
    texts = {name: _as_text(name, cell) for name, cell in cells.items()}
    # Choices without their question ask nothing.
    asking = [name for name, cell in cells.items() if labelled_choices(cell) is None] or list(cells)
    if not any(texts[name].strip() for name in asking):
        raise ValueError(f"the prompt is empty, with nothing in {' or '.join(map(repr, asking))}")
    return "".join(text + (texts[name] if name else "") for text, name, _, _ in Formatter().parse(template))


def labelled_choices(cell: Any) -> list[tuple[str, Any]] | None:
    """Each choice with its label, from a list, `{"A": ...}`, or `{"label": [...], "text": [...]}`."""
    if isinstance(cell, list):
        return [(_letters(index), choice) for index, choice in enumerate(cell)]
    if not isinstance(cell, Mapping) or not cell:
        return None
    if cell.keys() == {"label", "text"} and all(isinstance(each, Sequence) for each in cell.values()):
        return list(zip(map(str, cell["label"]), cell["text"], strict=True))
    if all(len(label) == 1 and label in ascii_uppercase for label in cell):
        return [(label, choice) for label, choice in cell.items() if choice is not None]
    return None


def _letters(index: int) -> str:
    """A to Z, then AA."""
    return (_letters(index // 26 - 1) if index >= 26 else "") + ascii_uppercase[index % 26]


def _as_text(name: str, cell: Any) -> str:
    if (choices := labelled_choices(cell)) is None:
        return _plain(name, cell)
    return "\n".join(f"{label}. {_plain(name, choice)}" for label, choice in choices)


def _plain(name: str, value: Any) -> str:
    if value is None or value != value:  # NaN is how pandas leaves a cell empty.
        return ""
    if is_message(value):
        raise ValueError(f"{name!r} holds chat messages, which cannot go into prompt_template")
    if is_image(value):
        raise ValueError(f"{name!r} holds an image or other bytes, and {NO_IMAGES}")
    return (
        json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | list) else str(value)
    )


def is_image(value: Any) -> bool:
    """As `datasets` gives one, decoded or not."""
    if isinstance(value, Mapping):
        return value.keys() == {"bytes", "path"}
    return isinstance(value, bytes) or type(value).__module__.startswith("PIL.")
