"""An agent's calls as requests to the run's server: as token ids, or as chat where it takes none."""

import json
from dataclasses import dataclass, replace

from ...core.records import Message
from ...core.seeds import derive_seed
from ...model.chat.format import ChatFormat
from ...model.chat.turns import ToolCall
from ...protocol.requests import ChatRequest
from ...protocol.turns import format_for
from ..agents.history import Context, Sampled, gist
from ..agents.recorder import Prompt
from ..clients.connection import NoRoom
from .dialogue import ChatDialogue, Dialogue, TokenDialogue, sample_turn, turn_of

_CHARACTERS_PER_TOKEN = 16
"""Far more than text has on average."""


def prepare(dialogue: Dialogue, request: ChatRequest, context: Context) -> Prompt:
    """The call, for the server that `dialogue` talks to."""
    if isinstance(dialogue, ChatDialogue):
        return _ChatPrompt(dialogue, request, context)
    assert isinstance(dialogue, TokenDialogue)
    chat = format_for(request, dialogue.chat)
    text = chat.render(context.messages, request.tools)
    # A tool may return a whole file, and encoding all of it would hold up the run.
    start = text[: _CHARACTERS_PER_TOKEN * dialogue.seq_len]
    if start != text and len(chat.vocabulary.encode(start)) > dialogue.seq_len:
        return _TooLong(derive_seed(len(text)), dialogue.seq_len)
    return _TokenPrompt(dialogue, request, chat, text, _ids_of(text, context, chat))


def _ids_of(text: str, context: Context, chat: ChatFormat) -> tuple[int, ...]:
    """They extend those of the latest turn that the template still shows as it was sampled."""
    for call in reversed(context.calls):
        if (added := chat.continuation(call.sampled.turn, text)) is not None:
            return call.sampled.prompt_ids + call.sampled.completion.token_ids + added
    return chat.encode(text)


@dataclass(frozen=True)
class _TooLong:
    key: int
    seq_len: int

    async def sample(self, seed: int, max_tokens: int | None) -> Sampled:
        raise NoRoom(f"The prompt has more tokens than seq_len, which is {self.seq_len}.")


@dataclass(frozen=True)
class _TokenPrompt:
    dialogue: TokenDialogue
    request: ChatRequest
    chat: ChatFormat
    text: str
    ids: tuple[int, ...]

    @property
    def key(self) -> int:
        return derive_seed(*self.ids)

    async def sample(self, seed: int, max_tokens: int | None) -> Sampled:
        dialogue, chat = self.dialogue, self.chat
        stop = (*dialogue.request.stop, *self.request.stop_strings)
        own = replace(dialogue.request, seed=seed, max_tokens=max_tokens, stop=stop)
        completion = await sample_turn(dialogue.completer, chat, own, self.ids, dialogue.seq_len)
        turn = chat.read(self.text, completion.token_ids, self.request.callable_tools, stop)
        return Sampled(self.ids, completion, turn, chat.message(turn))


@dataclass(frozen=True)
class _ChatPrompt:
    dialogue: ChatDialogue
    request: ChatRequest
    context: Context

    @property
    def key(self) -> int:
        return derive_seed(json.dumps(self.request.tools), *map(gist, self.context.messages))

    async def sample(self, seed: int, max_tokens: int | None) -> Sampled:
        rollout, request = self.dialogue.request, self.request
        passed_on = {
            "tools",
            "tool_choice",
            "parallel_tool_calls",
            "reasoning_effort",
            "chat_template_kwargs",
        }
        completion = await self.dialogue.endpoint.chat(
            self.context.messages,
            seed=seed,
            temperature=rollout.temperature,
            top_p=rollout.top_p,
            max_tokens=max_tokens,
            stop=(*rollout.stop, *request.stop_strings),
            fields=request.model_dump(include=passed_on, exclude_defaults=True),
        )
        turn, calls = turn_of(completion), tuple(map(_read_call, completion.tool_calls))
        turn = replace(turn, tool_calls=turn.tool_calls or calls)
        message: Message = {"role": "assistant", "content": completion.text}
        if completion.reasoning:
            message["reasoning_content"] = completion.reasoning
        if readable := [
            raw for raw, call in zip(completion.tool_calls, calls, strict=True) if not call.error
        ]:
            message["tool_calls"] = readable if request.parallel_tool_calls else readable[:1]
        return Sampled((), completion, turn, message)


def _read_call(call: Message) -> ToolCall:
    try:
        function = call["function"]
        return ToolCall(str(function["name"]), {**json.loads(function["arguments"] or "{}")})
    except (LookupError, TypeError, ValueError, RecursionError):
        return ToolCall("", {}, "The call cannot be read.", json.dumps(call))
