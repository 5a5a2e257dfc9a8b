"""A column of worked solutions, in the forms that datasets hold them."""

from typing import Any

import pyarrow.compute as pc

from ..core.errors import UserError, suggest
from .arrow import column
from .chats import as_messages, is_message, parsed
from .columns import is_blank
from .problems import Catalog


class Solutions:
    def __init__(self, catalog: Catalog, name: str, flag: str) -> None:
        stored = {user_name: each for each, user_name in catalog.user_names.items()}
        if name not in stored:
            raise UserError(f"{flag}: there is no column {name!r}.{suggest(name, stored)}")
        self._dataset, self._column = catalog.dataset, stored[name]
        first = pc.index(column(self._dataset, self._column).is_valid(), True).as_py()
        cell = self._dataset[first][self._column] if first >= 0 else None
        if first < 0 or (_text(cell) is None and not is_blank(cell)):
            raise UserError(
                f"{flag}: {name} holds {cell!r:.60}, which is not text, a list of texts or a chat's answer."
            )

    def of(self, row: int) -> str | None:
        return _text(self._dataset[row][self._column])


def _text(cell: Any) -> str | None:
    """Of a list the first, and of a chat the first answer, with any reasoning in `<think>` tags."""
    cell = parsed(cell)
    if is_blank(cell):
        return None
    values = cell if isinstance(cell, list) else [cell]
    if not all(map(is_message, values)):
        return str(values[0]) if isinstance(values[0], str | int | float) else None
    try:
        answer = next(each for each in as_messages(values, "solution") if each["role"] == "assistant")
    except (ValueError, StopIteration):
        return None
    thought = answer.get("reasoning_content")
    return f"<think>{thought}</think>{answer['content']}" if thought else str(answer["content"])
