"""The replies to text and chat completions, whole or as a stream of events."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from ..core.records import Usage
from .errors import ApiError
from .requests import ChatRequest, Json, SamplingRequest

dump = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


@dataclass(frozen=True, slots=True)
class FunctionCall:
    id: str
    name: str
    arguments: str
    """As JSON text."""

    def as_json(self) -> Json:
        return {
            "id": self.id,
            "type": "function",
            "function": {"name": self.name, "arguments": self.arguments},
        }


@dataclass(frozen=True, slots=True)
class Delta:
    """The next part of one choice: all of it, unless the reply streams. Calls come in the last part."""

    content: str = ""
    reasoning: str = ""
    calls: tuple[FunctionCall, ...] = ()
    finish_reason: Literal["stop", "length"] | None = None
    index: int = 0
    choice_fields: Json = field(default_factory=dict)
    """Further fields of the choice, such as its logprobs."""
    reply_fields: Json = field(default_factory=dict)
    """Further fields of the reply that carries it."""


@dataclass(frozen=True, slots=True)
class Head:
    """What names a reply."""

    id: str
    created: int
    model: str


class Writer(Protocol):
    """Writes one reply: either `whole`, or `events` for each part and then `end` or `failure`."""

    def whole(self, choices: Sequence[Delta], usage: Usage) -> str: ...

    def events(self, delta: Delta) -> str: ...

    def end(self, usage: Usage) -> str: ...

    def failure(self, error: ApiError) -> str: ...


class CompletionWriter:
    def __init__(self, request: SamplingRequest, head: Head) -> None:
        self._request = request
        self._chat = isinstance(request, ChatRequest)
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head: Json = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{head.id}",
            "object": kind if self._chat else "text_completion",
            "created": head.created,
            "model": head.model,
        }
        self._begun: set[int] = set()
        self._version: Json = {}

    def whole(self, choices: Sequence[Delta], usage: Usage) -> str:
        """A choice at a time: one call for all would hold up every other thread."""
        head = dump(self._head | choices[0].reply_fields)
        listed = ",".join(dump(self._choice(each)) for each in sorted(choices, key=lambda each: each.index))
        return f'{head[:-1]},"choices":[{listed}],"usage":{dump(_usage(usage))}}}'

    def events(self, delta: Delta) -> str:
        self._version = {
            name: value for name, value in delta.reply_fields.items() if name == "weight_version"
        }
        return _event({**self._head, **delta.reply_fields, "choices": [self._choice(delta)]})

    def end(self, usage: Usage) -> str:
        last = {**self._head, **self._version, "choices": [], "usage": _usage(usage)}
        return (_event(last) if self._request.stream_options.include_usage else "") + _DONE

    def failure(self, error: ApiError) -> str:
        return _event(error.body()) + _DONE

    def _choice(self, delta: Delta) -> Json:
        reason = "tool_calls" if delta.calls and delta.finish_reason == "stop" else delta.finish_reason
        choice: Json = {
            "index": delta.index,
            "finish_reason": reason,
            "logprobs": None,
            **delta.choice_fields,
        }
        if not self._chat:
            return choice | {"text": delta.content}
        message: Json = {} if delta.index in self._begun else {"role": "assistant"}
        self._begun.add(delta.index)
        message["content"] = delta.content or (None if delta.calls else "")
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message["tool_calls"] = [
                call.as_json() | ({"index": index} if self._request.stream else {})
                for index, call in enumerate(delta.calls)
            ]
        return choice | {"delta" if self._request.stream else "message": message}


_DONE = "data: [DONE]\n\n"


def _event(content: Json) -> str:
    # As ASCII, since some readers also end a line at Unicode's separators.
    return f"data: {json.dumps(content)}\n\n"


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total,
    }
