"""Finding out how a template wants to be used, by rendering small conversations and reading them back."""

import json
from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import takewhile
from typing import Any

from ...core.errors import UserError
from ...core.records import Message
from .calls import CALL_FORMATS, LLAMA, TEXT, CallFormat
from .reader import TurnReader
from .template import ChatTemplate, Messages, Tools
from .thoughts import thought_format
from .turns import ToolCall
from .vocabulary import Vocabulary

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

_THOUGHT, _ANSWER, _RESULT = "Probe thought", "Probe answer", "Probe result"
_CALL = ToolCall("probe_tool", {"word": "a b", "count": 3})
_PROPERTIES = {
    "word": {"type": "string", "description": "A word."},
    "count": {"type": "integer", "description": "A count."},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["word"]}
PROBE_TOOLS = (
    {
        "type": "function",
        "function": {"name": _CALL.name, "description": "Probes.", "parameters": _PARAMETERS},
    },
)
_USER = {"role": "user", "content": "Probe question"}
_REPLY = {"role": "assistant", "content": _ANSWER}


def call_entry(call: ToolCall, call_id: str, *, as_text: bool = False) -> dict[str, Any]:
    """One of a message's `tool_calls`."""
    arguments = json.dumps(call.arguments, ensure_ascii=False) if as_text else call.arguments
    return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


class Traits:
    """What a template can do. Each is probed when it is first needed."""

    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary, named_ends: Collection[int]) -> None:
        self._template, self._vocabulary, self._named_ends = template, vocabulary, named_ends
        self.thoughts = thought_format(template.source)

    @cached_property
    def reasoning_key(self) -> str | None:
        """The key of a message from which the template takes reasoning."""
        for message in (_REPLY, self._calling()):
            for key in REASONING_KEYS:
                if _THOUGHT in self._render([_USER, {**message, key: _THOUGHT}]):
                    return key
        return None

    @cached_property
    def takes_tools(self) -> bool:
        """Whether it lists `tools`, and does not then expect calls in a format that we cannot read."""
        lists = _CALL.name in self._listing
        writes_calls = any(_CALL.name in self._written(self._calling(as_text=each)) for each in (False, True))
        return lists and (self._round_trip is not None or not writes_calls)

    @cached_property
    def takes_bare_tools(self) -> bool:
        """Whether a tool may lack its description and parameters, as it may in OpenAI's API."""
        return bool(self._render([_USER], [{"type": "function", "function": {"name": _CALL.name}}]))

    @cached_property
    def takes_functions(self) -> bool:
        """Whether it lists tools from a system message's `functions` instead, as OLMo's do."""
        system = {"role": "system", "content": "", "functions": _CALL.name}
        return not self.takes_tools and f"<functions>{_CALL.name}" in self._render([system, _USER])

    @cached_property
    def calls(self) -> CallFormat:
        if self.takes_calls and self._round_trip:
            return self._round_trip[0]
        prompt = "<functions>" if self.takes_functions else self._listing if self.takes_tools else ""
        return next((each for each in CALL_FORMATS if each.sign and each.sign in prompt), TEXT)

    @property
    def takes_calls(self) -> bool:
        """Whether it writes a message's `tool_calls`. If not, they belong in the content."""
        return self.takes_tools and self._round_trip is not None

    @property
    def arguments_as_text(self) -> bool:
        return self._round_trip is not None and self._round_trip[1]

    @cached_property
    def takes_parallel_calls(self) -> bool:
        return self._written(self._calling(2, as_text=self.arguments_as_text)).count("a b") == 2

    @cached_property
    def takes_everything_at_once(self) -> bool:
        """Whether one message may have reasoning, content and calls."""
        parts = {"content": _ANSWER, self.reasoning_key or REASONING_KEYS[0]: _THOUGHT}
        return bool(self._written(self._calling(as_text=self.arguments_as_text) | parts))

    @cached_property
    def result_role(self) -> str | None:
        """The role under which it shows a tool's result after a message that has no `tool_calls`."""
        role = "environment" if self.takes_functions else "tool"
        result = {"role": role, "name": _CALL.name, "content": _RESULT}
        return role if _RESULT in self._render([_USER, _REPLY, result]) else None

    @property
    def plain_prompt(self) -> str:
        return self._render([_USER], add_generation_prompt=True)

    @cached_property
    def closing(self) -> str:
        """What it writes after a last answer."""
        return self._render([_USER, _REPLY]).partition(_ANSWER)[2]

    @cached_property
    def frame(self) -> tuple[str, str]:
        """The markers that it puts around an answer, which a model then writes too, as Cohere's do."""
        before = self._render([_USER, _REPLY]).removeprefix(self.plain_prompt).partition(_ANSWER)[0]
        after = self._vocabulary.decode(
            list(takewhile(lambda token: token not in self.answer_ends, self._markers(self.closing))), False
        )
        is_marker = before in self._vocabulary.added_tokens.values() and self.thoughts.tags
        return (before, after) if is_marker and after else ("", "")

    @cached_property
    def answer_ends(self) -> tuple[int, ...]:
        """The tokens that end an answer: a conversation's last, and one that is followed."""
        thinking = {**_REPLY, self.reasoning_key or REASONING_KEYS[0]: _THOUGHT}
        # A token that also parts the thought from the answer ends a message, and not the turn.
        between = self._render([_USER, thinking]).partition(_THOUGHT)[2].partition(_ANSWER)[0]
        inner = set(self._vocabulary.encode(between))
        followed = self._render([_USER, _REPLY, _USER]).partition(_ANSWER)[2]
        last, earlier = (
            [t for t in self._markers(text) if t not in inner] for text in (self.closing, followed)
        )
        earlier = ([token for token in earlier if token in self._named_ends] or earlier)[:1]
        return tuple(dict.fromkeys([*([token for token in last if token in earlier] or last)[:1], *earlier]))

    @cached_property
    def call_ends(self) -> tuple[int, ...]:
        """The token that ends a turn with calls, if the template has one for that."""
        names = {each.end_token for each in CALL_FORMATS if each.end_token}
        if not any(name in self._template.source for name in names):
            return ()
        result = {"role": "tool", "name": _CALL.name, "tool_call_id": "call00000", "content": _RESULT}
        text = self._render([_USER, self._calling(), result], PROBE_TOOLS)
        added = self._vocabulary.added_tokens
        return tuple(token for token, name in added.items() if name in names and name in text)

    @cached_property
    def _round_trip(self) -> tuple[CallFormat, bool] | None:
        """The format that reads back the call that the template wrote, and whether it needed JSON text."""
        for as_text in (False, True):
            text = self._written(self._calling(as_text=as_text)).removesuffix(self.closing)
            # Every reader also understands the text form, and a turn that is one JSON object.
            for each in (each for each in CALL_FORMATS if each.is_used_in(text) or each is LLAMA):
                if TurnReader(self.thoughts, each).read("", text, PROBE_TOOLS).tool_calls == (_CALL,):
                    return each, as_text
        return None

    @cached_property
    def _listing(self) -> str:
        return self._render([_USER], PROBE_TOOLS, add_generation_prompt=True)

    def _calling(self, count: int = 1, *, as_text: bool = False) -> Message:
        calls = [call_entry(_CALL, f"call{index:05}", as_text=as_text) for index in range(count)]
        return {"role": "assistant", "content": "", "tool_calls": calls}

    def _written(self, message: Message) -> str:
        """From where the model would begin."""
        header = self.thoughts.split_prompt(self._listing)[0].rpartition(_USER["content"])[2]
        whole = self._render([_USER, message], PROBE_TOOLS)
        return whole.rpartition(_USER["content"])[2].removeprefix(header)

    def _markers(self, text: str) -> Iterator[int]:
        """The added tokens that `text` begins with."""
        vocabulary = self._vocabulary
        visible = (token for token in vocabulary.encode(text) if vocabulary.decode([token], False).strip())
        return takewhile(lambda token: token in vocabulary.added_tokens or token in self._named_ends, visible)

    def _render(self, messages: Messages, tools: Tools = (), *, add_generation_prompt: bool = False) -> str:
        try:
            return self._template.render(messages, tools, add_generation_prompt=add_generation_prompt)
        except UserError:
            return ""
