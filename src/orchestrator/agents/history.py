"""Finding the model's own turns in a history that an agent has written back in its own way."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ...core.records import Completion, Message, Usage
from ...core.seeds import derive_seed
from ...model.chat.turns import Turn
from ...protocol.replies import Delta

CallName = tuple[int, int, int]
"""A call's content, how many identical calls came before it, and which of the request's choices it is."""


@dataclass(frozen=True)
class Context:
    """A request's messages, with each of the model's turns as it was sampled."""

    messages: tuple[Message, ...]
    calls: tuple["Call", ...]
    """Those that the turns came from, in order."""
    key: int
    """The same for every way of writing these messages."""


@dataclass(frozen=True)
class Sampled:
    prompt_ids: tuple[int, ...]
    """Empty from a server that takes none."""
    completion: Completion
    turn: Turn
    message: Message
    """The turn, for the template to show later."""

    @property
    def usage(self) -> Usage:
        return self.completion.usage or Usage(len(self.prompt_ids), len(self.completion.token_ids))


@dataclass(frozen=True, eq=False)
class Call:
    """One answered call."""

    name: CallName
    context: Context
    sampled: Sampled
    reply: Delta
    """What the agent was sent."""
    is_cut_by_run: bool
    """Whether the run's limit ended it, and not the model or the agent's own limit."""

    @property
    def messages(self) -> tuple[Message, ...]:
        return (*self.context.messages, self.sampled.message)


class History:
    def __init__(self) -> None:
        self._replies: defaultdict[int, list[Call]] = defaultdict(list)

    def add(self, call: Call) -> None:
        self._replies[call.context.key].append(call)

    def restore(self, messages: Sequence[Message]) -> Context:
        """A turn is found only after the very messages that it answered."""
        restored: list[Message] = []
        calls: list[Call] = []
        key = 0
        for message in messages:
            call = self._source_of(message, key) if message["role"] == "assistant" else None
            if call is None:
                restored.append(message)
                key = derive_seed(key, gist(message))
            else:
                restored.append(_with_ids(call.sampled.message, message))
                calls.append(call)
                key = derive_seed(key, *call.name)
        return Context(tuple(restored), tuple(calls), key)

    def _source_of(self, message: Message, key: int) -> Call | None:
        """Several turns may look alike without their reasoning. Which came first in time decides nothing."""
        ids = [call.get("id") for call in message.get("tool_calls", ())]
        reasoning = (message.get("reasoning_content") or "").strip()

        def distance(call: Call) -> tuple[bool, bool, bool, CallName]:
            reply = call.reply
            has_other_ids = ids != [each.id for each in reply.calls]
            has_other_reasoning = bool(reasoning) and reasoning != reply.reasoning.strip()
            return has_other_ids, has_other_reasoning, message["content"] != reply.content, call.name

        alike = [call for call in self._replies.get(key, ()) if _stands_for(message, call)]
        return min(alike, key=distance, default=None)


def gist(message: Message) -> str:
    """What a message says, without the ids and the layout that agents make up anew."""
    return json.dumps([message["role"], message["content"], _calls_in(message)], sort_keys=True)


def _stands_for(message: Message, call: Call) -> bool:
    content, calls, turn = message["content"].strip(), _calls_in(message), call.sampled.turn
    if calls != [(each.name, _arguments(each.arguments)) for each in call.reply.calls]:
        return False
    # Agents drop the reasoning, and the words around a call.
    return content in (call.reply.content.strip(), turn.content.strip()) or bool(calls and not content)


def _calls_in(message: Message) -> list[tuple[str, Any]]:
    functions = (call["function"] for call in message.get("tool_calls", ()))
    return [(function["name"], _arguments(function.get("arguments"))) for function in functions]


def _arguments(written: Any) -> Any:
    with suppress(ValueError, TypeError, RecursionError):
        written = json.loads(written)
    return written or {}


def _with_ids(sampled: Message, written: Message) -> Message:
    """The results that follow name the agent's ids, which need not be ours."""
    if not (calls := sampled.get("tool_calls")):
        return sampled
    ids = ({"id": call["id"]} if "id" in call else {} for call in written.get("tool_calls", ()))
    return sampled | {"tool_calls": [call | next(ids, {}) for call in calls]}
