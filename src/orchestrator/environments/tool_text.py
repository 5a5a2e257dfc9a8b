"""How tools are written down for a model, and how its calls are read back. Calls are parsed, never run."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from ...core.records import Message

_CALL_FORMAT = '<tool_call>{"name": "...", "arguments": {...}}</tool_call>'
_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_MAX_CALLS = 32


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: Mapping[str, Any]
    error: str | None = None
    """What to tell the model, if the call could not be read."""


def parse_tool_calls(text: str) -> list[ToolCall]:
    """The calls in a turn: JSON in `<tool_call>` tags (Qwen, Hermes), or JSON and nothing else (Llama)."""
    text = text.rpartition("</think>")[2]
    if tagged := _TAGGED.findall(text):
        if len(tagged) > _MAX_CALLS:
            return [ToolCall("", {}, f"Make at most {_MAX_CALLS} calls in one turn.")]
        unreadable = ToolCall("", {}, f"Write a call as {_CALL_FORMAT}.")
        return [_read_call(body, bare=False) or unreadable for body in tagged]
    call = _read_call(text, bare=True)
    return [call] if call else []


def _read_call(text: str, *, bare: bool) -> ToolCall | None:
    try:
        call = json.loads(text)
        # Without tags, a JSON answer that merely has a name is not a call.
        arguments = call.get("arguments", call.get("parameters", None if bare else {}))
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        json.dumps(call, ensure_ascii=False).encode()  # Half a surrogate pair could not be echoed back.
    except (ValueError, AttributeError, RecursionError):
        return None
    if not isinstance(call.get("name"), str) or not isinstance(arguments, dict):
        return None
    return ToolCall(call["name"], arguments)


def tools_as_text(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    """The conversation for a model that knows only plain messages: the tools are described in the first."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    manual = f"You can use these tools:\n{listing}\nTo use one, reply with {_CALL_FORMAT}"
    plain: list[Message] = []
    for are_results, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>{message['content']}</tool_response>" for message in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain.extend(run)
    first, *rest = plain
    return [{**first, "content": f"{manual}\n\n{first.get('content') or ''}"}, *rest]
