"""Chat messages in a cell, in OpenAI's shape or in ShareGPT's. A fault is a `ValueError`."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..core.records import Message

STARTS_AS_CHAT = r'^\s*\[\s*\{\s*"(role"|content"|from"\s*:\s*"(human|user|system)"\s*,\s*"value")'
NO_IMAGES = "images are not supported"

_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "model"), "assistant"),
    **dict.fromkeys(("observation", "tool"), "tool"),
}


def parsed(cell: Any) -> Any:
    """The messages in a cell that holds them as JSON text, as in a CSV file. Any other cell, as it is."""
    if isinstance(cell, str) and re.match(STARTS_AS_CHAT, cell):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and (
        isinstance(value.get("role"), str) or (isinstance(value.get("from"), str) and "value" in value)
    )


def as_messages(values: Sequence[Any], part: str) -> list[Message]:
    return [_as_message(value, f"message {number} of the {part}") for number, value in enumerate(values, 1)]


def final_answer_of(chat: Sequence[Message]) -> Any:
    """What its last message says, or else the calls that it makes."""
    return chat[-1]["content"] or chat[-1].get("tool_calls") or ""


def without_weight(message: Message) -> Message:
    """`weight` is for training. A template or an endpoint has no use for it."""
    return {key: value for key, value in message.items() if key != "weight"}


def _as_message(value: Any, which: str) -> Message:
    if not is_message(value):
        raise ValueError(f'{which} is not like {{"role": "user", "content": "..."}}')
    # Parquet gives every message all the keys that any message has.
    message = {key: item for key, item in value.items() if item is not None}
    if not isinstance(message.get("role"), str):
        if (speaker := message.pop("from")).lower() not in _ROLES:
            raise ValueError(f"{which} is from {speaker[:40]!r}, which is none of {', '.join(_ROLES)}")
        message |= {"role": _ROLES[speaker.lower()], "content": message.pop("value", None)}
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list):
        if any(map(_is_image_part, content)):
            raise ValueError(f"{which} holds an image, and {NO_IMAGES}")
        if all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f"the content of {which} is not text")
    return {**message, "content": content}


def _is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and bool(
        "image" in str(part.get("type")) or part.get("image") or part.get("image_url")
    )
