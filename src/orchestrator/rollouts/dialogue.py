"""The model's side of one episode: messages go in, turns come out, and the token ids are kept."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from ...core.errors import UserError
from ...core.records import Completion, Message, RolloutRequest, Trace
from ...core.seeds import derive_seed
from ...model.chat.calls import TEXT
from ...model.chat.format import ChatFormat
from ...model.chat.history import tools_as_text
from ...model.chat.reader import TurnReader
from ...model.chat.template import Tools
from ...model.chat.thoughts import THINK
from ...model.chat.turns import ToolCall, Turn
from ..clients.connection import Completer, NoRoom, RequestFailed, Stop
from ..clients.endpoint import Endpoint
from .help import help_ids


class Dialogue(Protocol):
    help_tokens: int

    @property
    def traces(self) -> tuple[Trace, ...]:
        """All that was sampled so far, each in its context."""

    async def reply(self, messages: Sequence[Message], tools: Tools) -> Turn:
        """The model's next turn. Raises `NoRoom` or `RequestFailed`."""


def turn_seed(request: RolloutRequest, turn: int) -> int:
    return request.seed if turn == 0 else derive_seed(request.seed, "turn", turn)


async def sample_turn(
    completer: Completer, chat: ChatFormat, request: RolloutRequest, prompt_ids: Sequence[int], seq_len: int
) -> Completion:
    """One turn, with the seed, the limit and the stop strings of `request`."""
    room = seq_len - len(prompt_ids)
    if room < 1:
        raise NoRoom(f"The prompt has {len(prompt_ids)} tokens, and seq_len is {seq_len}.")
    if not prompt_ids:
        raise UserError("The chat template makes an empty prompt of these messages.")
    max_tokens = min(room, request.max_tokens or room)
    completion = await completer.complete(
        prompt_ids,
        seed=request.seed,
        temperature=request.temperature,
        top_p=request.top_p,
        max_tokens=max_tokens,
        stop=Stop(request.stop, chat.unnamed_ends),
    )
    if completion.finish_reason == "error":
        raise RequestFailed("The server gave up on the request.")
    count = len(completion.token_ids)
    if not 0 < count <= max_tokens or len(completion.logprobs) != count:
        raise RequestFailed(
            f"Asked for up to {max_tokens} tokens, the server returned {count} token ids "
            f"and {len(completion.logprobs)} logprobs."
        )
    # Some servers say "length" of an end token that falls on the limit.
    ended = completion.token_ids[-1] in chat.end_token_ids
    return replace(completion, finish_reason="stop") if ended else completion


def with_context(trace: Trace, ids: Sequence[int]) -> Trace:
    return Trace(
        trace.token_ids + tuple(ids),
        trace.trainable + (False,) * len(ids),
        trace.logprobs + (0.0,) * len(ids),
    )


def with_turn(trace: Trace, ids: Sequence[int], logprobs: Sequence[float]) -> Trace:
    return Trace(
        trace.token_ids + tuple(ids), trace.trainable + (True,) * len(ids), trace.logprobs + tuple(logprobs)
    )


@dataclass(frozen=True)
class Transcript:
    """A conversation's token ids. Only the text that the environment adds is ever tokenised.

    When the template shows earlier turns differently than they were sampled, as one that drops old
    reasoning does, the model has to see that new text, so a new trace begins.
    """

    traces: tuple[Trace, ...] = ()
    last_turn: Turn | None = None

    def prompted(self, chat: ChatFormat, prompt: str) -> "Transcript":
        """Its last trace ends with `prompt`."""
        added = chat.continuation(self.last_turn, prompt) if self.last_turn else None
        if added is None:
            return Transcript((*self.traces, with_context(Trace((), (), ()), chat.encode(prompt))))
        return Transcript((*self.traces[:-1], with_context(self.traces[-1], added)))

    def answered(self, turn: Turn, logprobs: Sequence[float]) -> "Transcript":
        """The turn's tokens before those that have logprobs were given as help."""
        given = len(turn.token_ids) - len(logprobs)
        trace = with_context(self.traces[-1], turn.token_ids[:given])
        return Transcript((*self.traces[:-1], with_turn(trace, turn.token_ids[given:], logprobs)), turn)


class TokenDialogue:
    def __init__(self, request: RolloutRequest, completer: Completer, chat: ChatFormat, seq_len: int) -> None:
        self.request = request
        self.completer = completer
        self.chat = chat
        self.seq_len = seq_len
        self.help_tokens = 0
        self._transcript = Transcript()
        self._turns = 0
        self._own: dict[str, Message] = {}

    @property
    def traces(self) -> tuple[Trace, ...]:
        return self._transcript.traces

    async def reply(self, messages: Sequence[Message], tools: Tools) -> Turn:
        chat = self.chat
        request = replace(self.request, seed=turn_seed(self.request, self._turns))
        if request.problem.raw_prompt:
            prompt = "".join(message["content"] for message in messages)
        else:
            prompt = chat.render(_history(messages, self._own), tools)
        prompted = self._transcript.prompted(chat, prompt)
        prompt_ids = prompted.traces[-1].token_ids
        room = self.seq_len - len(prompt_ids)
        given = () if self._turns else help_ids(chat, request, messages, tools, prompt, room)
        self.help_tokens += len(given)
        request = replace(request, max_tokens=request.max_tokens and request.max_tokens - len(given))
        completion = await sample_turn(self.completer, chat, request, prompt_ids + given, self.seq_len)
        turn = chat.read(prompt, given + completion.token_ids, tools, request.stop)
        turn = replace(turn, is_cut_off=completion.finish_reason == "length")
        self._transcript = prompted.answered(turn, completion.logprobs)
        self._turns += 1
        self._own[turn.text] = chat.message(turn)
        return turn


def _history(messages: Sequence[Message], own: Mapping[str, Message]) -> list[Message]:
    """An environment holds each of the model's turns as its text. `own` has what to send in its place."""
    return [
        {**message, **own.get(message["content"], {})}
        if message["role"] == "assistant" and isinstance(message.get("content"), str)
        else message
        for message in messages
    ]


class ChatDialogue:
    """For a server without token ids, or a model without a local tokenizer. Nothing of it can be trained."""

    traces: tuple[Trace, ...] = ()
    help_tokens = 0

    def __init__(self, request: RolloutRequest, endpoint: Endpoint) -> None:
        if request.problem.raw_prompt:
            raise UserError(
                "raw_prompt cannot be used with --base-url, since an endpoint applies its own chat template. "
                "Name the model or the checkpoint instead."
            )
        self.request = request
        self.endpoint = endpoint
        self._turns = 0
        self._own: dict[str, Message] = {}

    async def reply(self, messages: Sequence[Message], tools: Tools) -> Turn:
        seed = turn_seed(self.request, self._turns)
        self._turns += 1
        messages = _history(messages, self._own)
        as_text = bool(tools) and not await self.endpoint.reads_calls()
        completion = await self.endpoint.chat(
            tools_as_text(messages, tools) if as_text else messages,
            seed=seed,
            temperature=self.request.temperature,
            top_p=self.request.top_p,
            max_tokens=self.request.max_tokens,
            stop=self.request.stop,
            fields={"tools": list(tools)} if tools and not as_text else None,
        )
        turn = turn_of(completion)
        if as_text:
            said = TurnReader(THINK, TEXT).read("", turn.content, tools)
            turn = replace(turn, content=said.content, tool_calls=said.tool_calls)
        self._own[turn.text] = (completion.turn or {}).get("message", {"content": completion.text})
        return replace(turn, is_cut_off=completion.finish_reason == "length")


def turn_of(completion: Completion) -> Turn:
    """For a chat endpoint's reply."""
    if parts := completion.turn:
        calls = tuple(ToolCall(**call) for call in parts.get("tool_calls", ()))
        return Turn(parts["text"], parts["reasoning"], parts["content"], calls)
    turn = Turn.from_text(completion.text)
    return replace(turn, reasoning=completion.reasoning or turn.reasoning)
