"""`/v1/responses`, without stored state or hosted tools: a request is read as a chat completion."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, field_validator

from ..core.records import Message, Usage
from .errors import ApiError
from .replies import CompletionWriter, Delta, FunctionCall, Head, Writer, dump
from .requests import ChatRequest, Json, Labelled, List, SamplingRequest


class _Text(BaseModel):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


def _joined(content: str | Sequence[_Text] | None) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content or ())


class _MessageItem(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: List[_Text] | str


class _ReasoningItem(BaseModel):
    content: List[_Text] | None = None


class _CallItem(BaseModel):
    call_id: str
    name: str
    arguments: str


class _OutputItem(BaseModel):
    call_id: str
    output: List[_Text] | str


_Item = Annotated[
    Annotated[_MessageItem, Tag("message")]
    | Annotated[_ReasoningItem, Tag("reasoning")]
    | Annotated[_CallItem, Tag("function_call")]
    | Annotated[_OutputItem, Tag("function_call_output")],
    Discriminator(
        lambda item: str(item.get("type") or "message") if isinstance(item, dict) else None,
        custom_error_type="item",
        custom_error_message="an item must be a message, reasoning, function_call or function_call_output",
    ),
]


class _Tool(BaseModel):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None


class _Reasoning(BaseModel):
    effort: str | None = None


class _TextOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: Json = {"type": "text"}
    verbosity: str | None = None


class ResponsesRequest(Labelled):
    neutral: ClassVar[Json] = {
        "background": False,
        "conversation": None,
        "previous_response_id": None,
        "prompt": None,
        "service_tier": "auto",
        "store": False,
        "top_logprobs": 0,
        "truncation": "disabled",
    }

    input: List[_Item] | str
    instructions: str | None = None
    tools: List[_Tool] = Field([])
    max_output_tokens: int | None = Field(None, ge=1)
    reasoning: _Reasoning = _Reasoning()
    text: _TextOptions = _TextOptions()
    # Reasoning comes back as plain text, which serves the same end.
    include: List[Literal["reasoning.encrypted_content"]] = Field([])
    # These mean what they mean in a chat completion, and are checked there.
    tool_choice: Any = None
    parallel_tool_calls: Any = None
    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    seed: Any = None
    stream: Any = None
    chat_template_kwargs: Any = None

    @field_validator("text")
    @classmethod
    def _plain_text(cls, text: _TextOptions) -> _TextOptions:
        if text.format != {"type": "text"}:
            raise ValueError('a format cannot be enforced, so it must be {"type": "text"}')
        return text

    def as_chat(self) -> ChatRequest:
        if not (messages := self._messages()):
            raise ApiError(400, "The input is empty.", param="input")
        shared = self.model_dump(include=ChatRequest.model_fields.keys() - {"tools"})
        functions = [tool.model_dump(exclude={"type"}, exclude_none=True) for tool in self.tools]
        return ChatRequest.read(
            shared
            | {
                "messages": messages,
                "tools": [{"type": "function", "function": function} for function in functions],
                "max_tokens": self.max_output_tokens,
                "reasoning_effort": self.reasoning.effort,
                "separate_reasoning": True,
            }
        )

    def _messages(self) -> list[Message]:
        """One turn of the model is several items: its reasoning, its text and its calls, in that order."""
        messages: list[Message] = [{"role": "system", "content": self.instructions}] * bool(self.instructions)
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]

        def turn(*unless: str) -> Message:
            if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & set(unless):
                messages.append({"role": "assistant"})
            return messages[-1]

        for item in self.input:
            if isinstance(item, _ReasoningItem):
                turn("reasoning_content", "content", "tool_calls")["reasoning_content"] = _joined(
                    item.content
                )
            elif isinstance(item, _CallItem):
                call = FunctionCall(item.call_id, item.name, item.arguments)
                turn().setdefault("tool_calls", []).append(call.as_json())
            elif isinstance(item, _OutputItem):
                messages.append(
                    {"role": "tool", "tool_call_id": item.call_id, "content": _joined(item.output)}
                )
            elif item.role == "assistant":
                turn("content")["content"] = _joined(item.content)
            else:
                messages.append({"role": item.role, "content": _joined(item.content)})
        return messages


@dataclass(frozen=True)
class _Kind:
    """An item that holds text, and the names that go with it."""

    id_prefix: str
    part: str
    item_fields: Json
    part_fields: Json
    event_fields: Json


_REASONING = _Kind("rs", "reasoning_text", {"type": "reasoning", "summary": []}, {}, {})
_MESSAGE = _Kind(
    "msg", "output_text", {"type": "message", "role": "assistant"}, {"annotations": []}, {"logprobs": []}
)


class ResponsesWriter:
    def __init__(self, request: ChatRequest, head: Head) -> None:
        self._request, self._head = request, head
        self._output: list[Json] = []
        self._open: _Kind | None = None
        self._texts: list[str] = []
        self._fields: Json = {}
        self._is_cut_off = False
        self._sent = 0

    def whole(self, choices: Sequence[Delta], usage: Usage) -> str:
        list(self._advance(choices[0]))
        return dump(self._final(usage))

    def events(self, delta: Delta) -> str:
        opening = [] if self._sent else ["response.created", "response.in_progress"]
        first = [{"type": name, "response": self._response("in_progress")} for name in opening]
        return self._written([*first, *self._advance(delta)])

    def end(self, usage: Usage) -> str:
        final = self._final(usage)
        return self._written([{"type": f"response.{final['status']}", "response": final}])

    def failure(self, error: ApiError) -> str:
        cause = {"code": "server_error", "message": str(error)}
        return self._written([{"type": "response.failed", "response": self._response("failed", error=cause)}])

    def _advance(self, delta: Delta) -> Iterator[Json]:
        self._fields, self._is_cut_off = delta.reply_fields, delta.finish_reason == "length"
        if delta.reasoning:
            yield from self._add_text(_REASONING, delta.reasoning)
        # A turn that says nothing is still a message, or an agent would wait for another.
        is_silent = delta.finish_reason and not delta.calls and self._open is not _MESSAGE
        if delta.content or is_silent:
            yield from self._add_text(_MESSAGE, delta.content)
        if delta.finish_reason:
            yield from self._close_text()
        for call in delta.calls:
            yield from self._add_call(call)

    def _add_text(self, kind: _Kind, text: str) -> Iterator[Json]:
        if self._open is not kind:
            yield from self._close_text()
            self._open, self._texts = kind, []
            item = {"id": self._item_id(kind.id_prefix), **kind.item_fields, "content": []}
            yield self._item_event("added", item | {"status": "in_progress"})
            yield self._text_event(kind, "content_part.added", part=self._part(kind))
        self._texts.append(text)
        yield self._text_event(kind, f"{kind.part}.delta", delta=text, **kind.event_fields)

    def _close_text(self) -> Iterator[Json]:
        if (kind := self._open) is None:
            return
        self._open, part = None, self._part(kind)
        yield self._text_event(kind, f"{kind.part}.done", text=part["text"], **kind.event_fields)
        yield self._text_event(kind, "content_part.done", part=part)
        item = {"id": self._item_id(kind.id_prefix), **kind.item_fields, "content": [part]}
        yield from self._finish(item | {"status": "incomplete" if self._is_cut_off else "completed"})

    def _add_call(self, call: FunctionCall) -> Iterator[Json]:
        item = {"id": self._item_id("fc"), "type": "function_call", "call_id": call.id, "name": call.name}
        place = {"item_id": item["id"], "output_index": len(self._output)}
        yield self._item_event("added", item | {"arguments": "", "status": "in_progress"})
        yield {"type": "response.function_call_arguments.delta", **place, "delta": call.arguments}
        yield {"type": "response.function_call_arguments.done", **place, "arguments": call.arguments}
        yield from self._finish(item | {"arguments": call.arguments, "status": "completed"})

    def _finish(self, item: Json) -> Iterator[Json]:
        yield self._item_event("done", item)
        self._output.append(item)

    def _item_id(self, prefix: str) -> str:
        return f"{prefix}_{self._head.id}_{len(self._output)}"

    def _part(self, kind: _Kind) -> Json:
        return {"type": kind.part, "text": "".join(self._texts), **kind.part_fields}

    def _item_event(self, what: str, item: Json) -> Json:
        return {"type": f"response.output_item.{what}", "output_index": len(self._output), "item": item}

    def _text_event(self, kind: _Kind, name: str, **fields: Any) -> Json:
        place = {"item_id": self._item_id(kind.id_prefix), "output_index": len(self._output)}
        return {"type": f"response.{name}", **place, "content_index": 0, **fields}

    def _final(self, usage: Usage) -> Json:
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage.total,
        }
        if self._is_cut_off:
            return self._response(
                "incomplete", usage=counts, incomplete_details={"reason": "max_output_tokens"}
            )
        return self._response("completed", usage=counts)

    def _response(self, status: str, **fields: Any) -> Json:
        request = self._request
        return {
            "id": f"resp_{self._head.id}",
            "object": "response",
            "created_at": self._head.created,
            "model": self._head.model,
            "status": status,
            "output": list(self._output),
            "parallel_tool_calls": request.parallel_tool_calls,
            "tool_choice": request.tool_choice,
            "tools": [{"type": "function", **tool["function"]} for tool in request.tools],
            **self._fields,
            **fields,
        }

    def _written(self, events: Sequence[Json]) -> str:
        first, self._sent = self._sent, self._sent + len(events)
        return "".join(
            f"event: {event['type']}\ndata: {json.dumps(event | {'sequence_number': number})}\n\n"
            for number, event in enumerate(events, first)
        )


@dataclass(frozen=True)
class Exchange:
    """A request, and the route that it came by, which decides how its reply is written."""

    request: SamplingRequest
    is_response: bool = False

    @classmethod
    def parse(cls, kind: type[SamplingRequest | ResponsesRequest], raw: bytes) -> "Exchange":
        body = kind.parse(raw)
        return cls(body.as_chat(), True) if isinstance(body, ResponsesRequest) else cls(body)

    def writer(self, head: Head) -> Writer:
        if self.is_response and isinstance(self.request, ChatRequest):
            return ResponsesWriter(self.request, head)
        return CompletionWriter(self.request, head)
