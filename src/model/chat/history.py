"""From a conversation in OpenAI's shape to the messages that one template expects."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from ...core.errors import UserError
from ...core.records import Message
from .calls import TEXT
from .probes import REASONING_KEYS, Traits, call_entry
from .template import Messages, Tools
from .turns import ToolCall

# What OLMo's own templates say where they list tools without a system message.
_FUNCTIONS_SYSTEM = "You are a helpful function-calling AI assistant."


@dataclass(frozen=True)
class _Exchange:
    """A message, and the tools' results that follow it."""

    message: Message
    results: list[Message] = field(default_factory=list)


def for_template(messages: Messages, tools: Tools, traits: Traits) -> tuple[list[Message], Tools]:
    """The messages and the `tools` to render."""
    ids = (f"call{number:05}" for number in count())  # Mistral's templates want nine letters and digits.
    as_text = bool(tools) and not (traits.takes_tools or traits.takes_functions)
    written: list[Message] = []
    for exchange in _exchanges(messages):
        message = _with_reasoning_key(exchange.message, traits)
        if message.get("tool_calls") and traits.takes_calls:
            written += _with_calls(message, exchange.results, traits, ids)
        else:
            written += [_with_calls_inside(message, traits), *_results(exchange.results, traits, as_text)]
    if as_text:
        return tools_as_text(written, tools), ()
    if tools and traits.takes_functions:
        has_system = written[0]["role"] == "system"
        system = written.pop(0) if has_system else {"role": "system", "content": _FUNCTIONS_SYSTEM}
        return [{**system, "functions": json.dumps(list(tools), ensure_ascii=False)}, *written], ()
    if tools and not traits.takes_bare_tools:
        blank = {"description": "", "parameters": {"type": "object", "properties": {}}}
        tools = [{**tool, "function": {**blank, **tool.get("function", tool)}} for tool in tools]
    return written, tools


def tools_as_text(messages: Messages, tools: Tools) -> list[Message]:
    """The conversation for a model that knows only plain messages: the tools are described in the first."""
    listing = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    manual = f"You can use these tools:\n{listing}\nTo use one, reply with {TEXT.example}"
    first, *rest = (
        message
        for exchange in _exchanges(messages)
        for message in (exchange.message, *_results_as_text(exchange.results))
    )
    return [{**first, "content": f"{manual}\n\n{first.get('content') or ''}"}, *rest]


def reasoning_of(message: Mapping[str, Any]) -> str | None:
    return next((message[key] for key in REASONING_KEYS if isinstance(message.get(key), str)), None)


def _exchanges(messages: Messages) -> list[_Exchange]:
    exchanges: list[_Exchange] = []
    for message in messages:
        plain = {**message, "content": message.get("content") or ""}
        if message["role"] == "tool" and exchanges:
            exchanges[-1].results.append(plain)
        else:
            exchanges.append(_Exchange(plain))
    return exchanges


def _with_reasoning_key(message: Message, traits: Traits) -> Message:
    if (reasoning := reasoning_of(message)) is None or traits.reasoning_key is None:
        return message
    others = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    return {**others, traits.reasoning_key: reasoning}


def _with_calls(
    message: Message, results: Sequence[Message], traits: Traits, ids: Iterator[str]
) -> list[Message]:
    entries = [
        call_entry(call, entry.get("id") or next(ids), as_text=traits.arguments_as_text)
        for entry, call in zip(message["tool_calls"], _calls_of(message), strict=True)
    ]
    by_id = {entry["id"]: entry for entry in entries}
    answers = []
    for index, result in enumerate(results):
        entry = by_id.get(result.get("tool_call_id"), entries[min(index, len(entries) - 1)])
        answers.append({**result, "tool_call_id": entry["id"], "name": entry["function"]["name"]})
    key = traits.reasoning_key
    if key and message.get(key) and message["content"] and not traits.takes_everything_at_once:
        message = {**message, key: f"{message[key]}\n\n{message['content']}", "content": ""}
    if len(entries) == 1 or traits.takes_parallel_calls:
        return [{**message, "tool_calls": entries}, *answers]
    written = []
    for entry in entries:
        written.append({**message, "tool_calls": [entry]})
        written += [answer for answer in answers if answer["tool_call_id"] == entry["id"]]
        message = {"role": "assistant", "content": ""}
    return written


def _with_calls_inside(message: Message, traits: Traits) -> Message:
    # Some templates take the mere key for a call.
    plain = {key: value for key, value in message.items() if key != "tool_calls"}
    if message.get("tool_calls") and traits.calls.writer:
        plain["content"] += traits.calls.writer(_calls_of(message))
    return plain


def _calls_of(message: Message) -> list[ToolCall]:
    entries, calls = message["tool_calls"], []
    for entry in entries if isinstance(entries, list | tuple) else [None]:
        function = entry.get("function", entry) if isinstance(entry, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise UserError(
                'A message\'s tool_calls must be a list of {"function": {"name": ..., "arguments": ...}}.'
            )
        arguments = function.get("arguments") or {}
        if isinstance(arguments, str):
            with suppress(ValueError, RecursionError):
                arguments = json.loads(arguments)
        # An agent echoes a call that the model got wrong, and then tells it so.
        calls.append(ToolCall(function["name"], arguments if isinstance(arguments, dict) else {}))
    return calls


def _results(results: Sequence[Message], traits: Traits, as_text: bool) -> list[Message]:
    if results and not as_text and traits.result_role:
        return [{**result, "role": traits.result_role} for result in results]
    return _results_as_text(results)


def _results_as_text(results: Sequence[Message]) -> list[Message]:
    text = "\n".join(f"<tool_response>{result['content']}</tool_response>" for result in results)
    return [{"role": "user", "content": text}] if results else []
