"""The model's side of one episode: messages go in, turns come out, and the token ids are kept."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, Protocol

from ...core.errors import UserError
from ...core.records import Completion, Message, RolloutRequest, Trace
from ...core.seeds import derive_seed
from ...model.tokenizer import ChatTokenizer
from ..clients.connection import Completer, NoRoom, RequestFailed
from ..clients.endpoint import Endpoint
from ..environments.tool_text import tools_as_text

ToolSchemas = Sequence[Mapping[str, Any]]


class Dialogue(Protocol):
    @property
    def traces(self) -> tuple[Trace, ...]:
        """All that was sampled so far, each in its context."""

    async def reply(self, messages: Sequence[Message], tools: ToolSchemas) -> Completion:
        """The model's next turn. Raises `NoRoom` or `RequestFailed`."""


def turn_seed(request: RolloutRequest, turn: int) -> int:
    return request.seed if turn == 0 else derive_seed(request.seed, "turn", turn)


class Template:
    """A model's chat template, able to present tools also where its author did not provide for them."""

    def __init__(self, tokenizer: ChatTokenizer) -> None:
        self.tokenizer = tokenizer
        # The rollouts of a group all open with the same text.
        self.encode = lru_cache(maxsize=64)(lambda text: tuple(tokenizer.encode(text)))

    def render(self, messages: Sequence[Message], tools: ToolSchemas) -> str:
        if tools and not self._knows_tools:
            return self.tokenizer.render_chat(tools_as_text(messages, tools))
        return self.tokenizer.render_chat(messages, tools=tools or None)

    @cached_property
    def _knows_tools(self) -> bool:
        parameters = {"type": "object", "properties": {}}
        probe = {"name": "probe_tool", "description": "", "parameters": parameters}
        try:
            text = self.tokenizer.render_chat(
                [{"role": "user", "content": "Hi"}], tools=[{"type": "function", "function": probe}]
            )
        except UserError:
            return False
        return "probe_tool" in text


class TokenDialogue:
    """Extends the ids that were sampled. Only the text that the environment adds is ever tokenised.

    When the template shows earlier turns differently than they were sampled, as one that drops old
    reasoning does, the model has to see that new text, so a new trace begins.
    """

    def __init__(
        self, request: RolloutRequest, completer: Completer, template: Template, seq_len: int
    ) -> None:
        self._request = request
        self._completer = completer
        self._template = template
        self._end_ids = template.tokenizer.end_token_ids
        self._seq_len = seq_len
        self._traces: list[Trace] = []
        self._turns = 0
        self._prompt_text = ""
        self._turn_text = ""

    @property
    def traces(self) -> tuple[Trace, ...]:
        return tuple(self._traces)

    async def reply(self, messages: Sequence[Message], tools: ToolSchemas) -> Completion:
        if self._request.problem.raw_prompt:
            text = "".join(message["content"] for message in messages)
        else:
            text = self._template.render(messages, tools)
        added = _added_text(text, self._prompt_text, self._turn_text) if self._traces else None
        if added is None:
            context = _with_context(Trace((), (), ()), self._template.encode(text))
        else:
            context = _with_context(self._traces[-1], self._encode_after_turn(added))
        completion = await self._sample(context.token_ids)
        if added is not None:
            self._traces.pop()
        self._traces.append(_with_turn(context, completion))
        self._turns += 1
        self._prompt_text, self._turn_text = text, completion.text
        return completion

    async def _sample(self, prompt_ids: Sequence[int]) -> Completion:
        room = self._seq_len - len(prompt_ids)
        if room < 1:
            raise NoRoom(f"The prompt has {len(prompt_ids)} tokens, and seq_len is {self._seq_len}.")
        if not prompt_ids:
            raise UserError("The chat template makes an empty prompt of these messages.")
        max_tokens = min(room, self._request.max_tokens or room)
        completion = await self._completer.complete(
            prompt_ids,
            seed=turn_seed(self._request, self._turns),
            temperature=self._request.temperature,
            top_p=self._request.top_p,
            max_tokens=max_tokens,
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
        ended = completion.token_ids[-1] in self._end_ids
        return replace(completion, finish_reason="stop") if ended else completion

    def _encode_after_turn(self, text: str) -> Sequence[int]:
        """The ids of `text`, less the template's end of turn if the model has sampled an end itself."""
        ids = self._template.encode(text)
        if self._traces[-1].token_ids[-1] not in self._end_ids:
            return ids
        end = next((index for index, token in enumerate(ids) if token in self._end_ids), None)
        if end is None or self._template.tokenizer.decode(ids[:end], skip_special_tokens=False).strip():
            return ids
        return ids[end + 1 :]


def _added_text(text: str, prompt: str, turn: str) -> str | None:
    """What `text` adds to the last prompt and turn, or None if it does not begin with them."""
    if not text.startswith(prompt):
        return None
    rest = text[len(prompt) :]
    if rest.startswith(turn):
        return rest[len(turn) :]
    # Many templates trim or pad a turn. That is no reason to give up the sampled ids.
    if not turn.strip():
        return rest
    for form in (turn.lstrip(), turn.strip()):
        if rest.lstrip().startswith(form):
            return rest.lstrip()[len(form) :]
    return None


def _with_context(trace: Trace, ids: Sequence[int]) -> Trace:
    return Trace(
        trace.token_ids + tuple(ids),
        trace.trainable + (False,) * len(ids),
        trace.logprobs + (0.0,) * len(ids),
    )


def _with_turn(trace: Trace, turn: Completion) -> Trace:
    return Trace(
        trace.token_ids + tuple(turn.token_ids),
        trace.trainable + (True,) * len(turn.token_ids),
        trace.logprobs + tuple(turn.logprobs),
    )


class ChatDialogue:
    """For a server without token ids, or a model without a local tokenizer. Nothing of it can be trained."""

    traces: tuple[Trace, ...] = ()

    def __init__(self, request: RolloutRequest, endpoint: Endpoint) -> None:
        if request.problem.raw_prompt:
            raise UserError(
                "raw_prompt cannot be used with --base-url, since an endpoint applies its own chat template. "
                "Name the model or the checkpoint instead."
            )
        self._request = request
        self._endpoint = endpoint
        self._turns = 0

    async def reply(self, messages: Sequence[Message], tools: ToolSchemas) -> Completion:
        seed = turn_seed(self._request, self._turns)
        self._turns += 1
        return await self._endpoint.chat(
            tools_as_text(messages, tools) if tools else messages,
            seed=seed,
            temperature=self._request.temperature,
            top_p=self._request.top_p,
            max_tokens=self._request.max_tokens,
        )
