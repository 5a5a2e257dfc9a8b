"""Reading a turn. transformers' response parser cuts it into regions, by a template made of the formats."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from .calls import LLAMA, TEXT, CallFormat
from .template import Tools
from .thoughts import ThoughtFormat
from .turns import ToolCall, Turn, trimmed

_MAX_CALLS = 32
_PIECE = 128

_Event = Mapping[str, Any]


@dataclass(frozen=True)
class TurnReader:
    thoughts: ThoughtFormat
    calls: CallFormat

    def read(self, prompt: str, text: str, tools: Tools = (), *, is_cut_off: bool = False) -> Turn:
        """Without tools nothing is a call, and whatever looks like one is content."""
        parser = self._parser(prompt, tools)
        events = [*_feed(parser, text), *parser.finalize()[1]]
        regions = [(event["field"], event["value"]) for event in events if event["type"] == "region_close"]
        thoughts: list[str] = []
        said: list[str] = []
        calls: list[ToolCall] = []
        for number, (field, value) in enumerate(regions, 1):
            is_last = number == len(regions)
            if field == "content" and value:
                said.append(value)
            elif field == "syntax" and said and not said[-1].endswith("\n"):
                said.append("\n")  # Or else 5 in one message and 3 in the next would be graded as 53.
            elif field == "reasoning":
                # Whatever comes before the end of a thought was a part of it.
                if not is_last or _ends_with(self.thoughts.closing, text):
                    thoughts, said, calls = [*thoughts, *said], [], []
                elif tools and not is_cut_off:
                    value, calls = self._split_off_calls(value, tools) or (value, calls)
                thoughts.append(value)
            elif field in ("call", "text_call"):
                is_open = is_last and is_cut_off and not _ends_with(self.calls.closing, text)
                calls += self._read_calls(value["opening"], value["body"], tools, is_open)
        content = "".join(said)
        if tools and not calls and (calls := LLAMA.read("", content, tools)):
            content = ""
        if len(calls) > _MAX_CALLS:
            calls = [ToolCall("", {}, f"Make at most {_MAX_CALLS} calls in one turn.")]
        reasoning = "".join(thoughts).strip() if thoughts else None
        content = content if content == text else trimmed(content)
        return Turn(text, reasoning, content, tuple(calls), prompt, is_cut_off=is_cut_off)

    def stream(self, prompt: str, tools: Tools = ()) -> "TurnStream":
        return TurnStream(self._parser(prompt, tools), may_call=bool(tools))

    def _parser(self, prompt: str, tools: Tools) -> Any:
        from transformers.utils.chat_parsing import ResponseParser

        template = _response_template(self.thoughts, self.calls if tools else None)
        return ResponseParser(template, prefix=self.thoughts.opened_by(prompt))

    def _split_off_calls(self, thought: str, tools: Tools) -> tuple[str, list[ToolCall]] | None:
        """A model that ends its turn with calls may have forgotten to close its thought first."""
        if not (first := re.search(self.calls.opening, thought)):
            return None
        rest = self.read("", thought[first.start() :], tools, is_cut_off=True)
        if rest.content or rest.reasoning or any(call.error for call in rest.tool_calls):
            return None
        return thought[: first.start()], list(rest.tool_calls)

    def _read_calls(self, opening: str, body: str, tools: Tools, is_open: bool) -> Sequence[ToolCall]:
        # JSON shows whether it is whole. A list of tags that was cut off may only lack its last arguments.
        is_whole = not is_open or body.rstrip().endswith(("}", "]", "</function>"))
        calls = (is_whole and self.calls.read(opening, body, tools)) or TEXT.read(opening, body, tools)
        unreadable = ToolCall("", {}, f"Write a call as {self.calls.example}.")
        return calls or [replace(unreadable, text=opening + body)]


def _feed(parser: Any, text: str) -> list[_Event]:
    """In pieces. After each region the parser searches all that it has, and a model may repeat a marker."""
    return [
        event for start in range(0, len(text), _PIECE) for event in parser.feed(text[start : start + _PIECE])
    ]


def _ends_with(pattern: str, text: str) -> bool:
    return bool(re.search(rf"(?:{pattern})\Z", text[-64:]))


@cache
def _response_template(thoughts: ThoughtFormat, calls: CallFormat | None) -> Any:
    """Calls stay text here, so that one which is malformed spoils neither the others nor the reasoning."""
    from transformers.utils.chat_parsing.response_templates import load_response_template

    def region(opening: str, closing: str) -> dict[str, Any]:
        return {"open_pattern": opening, "close_pattern": closing, "content_args": {"strip": False}}

    def call(form: CallFormat) -> dict[str, Any]:
        transform = {"opening": "{opening}", "body": "{content}"}
        return region(f"(?P<opening>{form.opening})", form.closing) | {"transform": transform}

    # A model that is used to a prompt which opens the thought writes only the closing tag.
    opening = f"{thoughts.opening}|(?={thoughts.closing})" if thoughts.tags else thoughts.opening
    # Where two openings match alike, the field whose name sorts first wins.
    fields = {"content": {"content_args": {"strip": False}}, "reasoning": region(opening, thoughts.closing)}
    if calls:
        fields |= {"call": call(calls), "text_call": call(TEXT)}
    if syntax := "|".join(filter(None, (thoughts.headers, calls.wrapper if calls else None))):
        fields["syntax"] = region(syntax, "")
    return load_response_template({"start_anchor_pattern": r"\A", "fields": fields})


@dataclass(frozen=True, slots=True)
class Delta:
    reasoning: str = ""
    content: str = ""


class TurnStream:
    """The reasoning and content of a turn as it is sampled. Its calls are known only at the end."""

    def __init__(self, parser: Any, *, may_call: bool) -> None:
        self._parser = parser
        self._reasoning = _Outlet("reasoning")
        # A turn that is one JSON object may yet turn out to be a call.
        self._content = _Outlet("content", holds="{" if may_call else None)

    def feed(self, text: str) -> Delta:
        """`text` has its special tokens, but no end token."""
        events = _feed(self._parser, text)
        return Delta(self._reasoning.take(events), self._content.take(events))

    def finish(self, turn: Turn) -> Delta:
        """What `turn` has beyond all that `feed` returned."""
        return Delta(self._reasoning.rest_of(turn.reasoning or ""), self._content.rest_of(turn.content))


class _Outlet:
    """One field's text, less the blank space at its ends."""

    def __init__(self, field: str, holds: str | None = None) -> None:
        self._field, self._holds = field, holds
        self._sent: list[str] = []
        self._held = ""

    def take(self, events: Iterable[_Event]) -> str:
        for event in events:
            self._held += self._text_of(event)
        if self._sent:
            text = self._held.rstrip()
        elif self._holds and self._held.lstrip().startswith(self._holds):
            return ""
        else:
            text = trimmed(self._held) if self._field == "content" else self._held.strip()
        if text:
            self._sent.append(text)
            self._held = self._held[len(self._held.rstrip()) :]
        return text

    def rest_of(self, whole: str) -> str:
        sent = "".join(self._sent)
        _, found, rest = whole.partition(sent) if sent else ("", "all", whole)
        return rest if found else ""

    def _text_of(self, event: _Event) -> str:
        if event["type"] == "region_chunk" and event["field"] == self._field:
            return str(event["text"])
        is_between = (event["type"], event["field"], self._field) == ("region_close", "syntax", "content")
        return "\n" * bool(is_between and (self._sent or self._held) and not self._held.endswith("\n"))
