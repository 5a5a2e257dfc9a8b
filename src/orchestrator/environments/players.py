"""The environment's side of one episode: the opening, then a reply to each turn."""

import copy
import reprlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from ...core.concurrency import call_user_code
from ...core.errors import UserError
from ...core.records import Message
from .base import Environment, Episode
from .tools import Toolbox

TakeTurn = Callable[[Sequence[Mapping[str, Any]]], Awaitable[bool]]
"""Given the tools' schemas, has the model add a turn to the episode. False if there was no room for one."""


@runtime_checkable
class Player(Protocol):
    async def play_episode(self, episode: Episode, take_turn: TakeTurn) -> None:
        """Lead the episode from its opening to its end."""


def player_for(environment: Environment) -> Player:
    """An adapter for another library's environments runs that library's loop instead of ours."""
    return environment if isinstance(environment, Player) else TurnByTurn(environment)


def has_turns(environment: Environment) -> bool:
    """Whether it may answer the model."""
    responds = type(environment).respond is not Environment.respond
    return responds or bool(environment.tools) or isinstance(environment, Player)


class TurnByTurn:
    def __init__(self, environment: Environment) -> None:
        if not isinstance(environment.max_turns, int) or environment.max_turns < 1:
            raise UserError(f"An environment's max_turns must be 1 or more, not {environment.max_turns!r}.")
        self._environment = environment
        self._toolbox = Toolbox(environment.tools)

    async def play_episode(self, episode: Episode, take_turn: TakeTurn) -> None:
        opening = await call_user_code(self._environment.messages, episode.problem)
        episode.messages = _as_messages(opening, "messages")
        if not episode.messages:
            raise ValueError("messages() returned no message.")
        while await take_turn(self._toolbox.schemas):
            reply = await self._reply(episode)
            if not reply or episode.turns >= self._environment.max_turns:
                return
            episode.messages.extend(reply)

    async def _reply(self, episode: Episode) -> list[Message]:
        if episode.last_turn and (calls := episode.last_turn.tool_calls):
            return await self._toolbox.answer(calls, episode)
        reply = await call_user_code(self._environment.respond, episode)
        return [] if reply is None else _as_messages(reply, "respond")


def _as_messages(value: object, method: str) -> list[Message]:
    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    messages = [value] if isinstance(value, Mapping) else value
    if not isinstance(messages, Sequence) or not all(
        isinstance(message, Mapping) and "role" in message for message in messages
    ):
        raise TypeError(f"{method}() must return text or messages with a role, not {reprlib.repr(value)}.")
    return [copy.deepcopy(dict(message)) for message in messages]
