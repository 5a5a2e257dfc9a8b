"""An example's tokens: those that sampling would have recorded, had the model said these words."""

import asyncio
import copy
import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from ...core.errors import UserError
from ...core.plugins import describe_error
from ...core.records import Message, Problem, Trace
from ...data.chats import without_weight
from ...model.chat.targets import (
    Target,
    Unwritable,
    followed_target,
    is_as_sampled,
    rendered_target,
    sampled_target,
)
from ...model.chat.template import Tools
from ...model.chat.turns import Turn
from ...model.tokenizer import ChatTokenizer
from ..clients.connection import NoRoom
from ..environments.base import Environment, Episode
from ..environments.players import player_for
from ..environments.task import EnvironmentSet
from ..rollouts.dialogue import Transcript
from .examples import Example

logger = logging.getLogger(__name__)


class Unusable(Exception):
    """An example cannot be trained. The message is the reason that it is counted under."""


class ExampleEncoder:
    def __init__(
        self, task: EnvironmentSet, tokenizer: ChatTokenizer, *, seq_len: int, timeout: float
    ) -> None:
        self._task, self._seq_len, self._timeout = task, seq_len, timeout
        self._chat = tokenizer.chat
        self._as_written = player_for(Environment())
        self._noted_reasoning = False

    async def encode(self, example: Example) -> tuple[Trace, ...]:
        """One trace, unless the template rewrites earlier turns. Raises `Unusable`: nothing is cut to fit."""
        history, tools = await self._opening(example)
        try:
            traces = self._traces(example, history, tools or _tools_of(example.problem))
        except Unwritable as reason:
            raise Unusable(str(reason)) from None
        except UserError as error:
            raise UserError(f"Problem {example.problem.id}: {error}") from None
        if not traces:
            raise Unusable("whose answers all have weight 0")
        return traces

    def _traces(self, example: Example, history: list[Message], tools: Tools) -> tuple[Trace, ...]:
        chat, messages, transcript = self._chat, example.completion, Transcript()
        if isinstance(messages, str):
            messages = [{"role": "assistant", "content": messages}]
        for given, following in zip_longest(messages, messages[1:]):
            message = _without_padding(without_weight(given), tools)
            if message["role"] == "assistant" and given.get("weight", 1):
                text, ends = message["content"], bool(following) or not example.is_cut_off
                if example.problem.raw_prompt:
                    prompt = "".join(each["content"] for each in history)
                    target = sampled_target(chat, prompt, text, ends=ends)
                    turn = chat.read(prompt, target.token_ids)
                elif example.is_sampled or not ends or is_as_sampled(chat, text):
                    target = sampled_target(chat, chat.render(history, tools), text, ends=ends, tools=tools)
                    turn = chat.read(target.prompt, target.token_ids, tools)
                    message = chat.message(turn)
                else:
                    inside = followed_target(chat, history, message, following, tools) if following else None
                    target = inside or rendered_target(chat, history, message, tools)
                    turn = chat.read(target.prompt, target.token_ids, tools)
                transcript = self._extended(transcript, target, turn)
            history.append(message)
        return transcript.traces

    def _extended(self, transcript: Transcript, target: Target, turn: Turn) -> Transcript:
        if target.loses_reasoning and not self._noted_reasoning:
            self._noted_reasoning = True
            logger.warning(
                "The chat template writes no reasoning here, so reasoning_content is not trained. "
                "To train it, write it into the content."
            )
        *earlier, context = transcript.prompted(self._chat, target.prompt).traces
        kept = len(context.token_ids) - target.overlap
        if not target.token_ids or kept < 1:
            raise Unusable("empty")
        if kept + len(target.token_ids) > self._seq_len:
            raise Unusable("longer than seq_len")
        context = Trace(context.token_ids[:kept], context.trainable[:kept], context.logprobs[:kept])
        return replace(transcript, traces=(*earlier, context)).answered(turn, (0.0,) * len(target.token_ids))

    async def _opening(self, example: Example) -> tuple[list[Message], Tools]:
        """What the model would see at its first turn."""
        episode = Episode(copy.deepcopy(example.problem))
        seen: list[tuple[list[Message], Tools]] = []

        async def look(tools: Tools) -> bool:
            seen.append((list(episode.messages), tools))
            raise NoRoom

        player = self._task.player(example.problem) if example.is_known else self._as_written
        try:
            async with asyncio.timeout(self._timeout):
                with suppress(NoRoom):
                    await player.play_episode(episode, look)
            return seen[0]
        except Exception as error:
            raise UserError(
                f"The environment cannot open problem {example.problem.id}: {describe_error(error)}"
            ) from error


def _tools_of(problem: Problem) -> Tools:
    """The row's `tools`, if they are schemas. A column of that name may also hold something else."""
    tools = problem.info.get("tools")
    if isinstance(tools, str):
        with suppress(ValueError, RecursionError):
            tools = json.loads(tools)
    if not isinstance(tools, list) or not all(isinstance(tool, Mapping) for tool in tools):
        return ()
    schemas = [
        tool if "function" in tool else {"type": "function", "function": tool}
        for tool in _without_nulls(tools)
    ]
    functions = (schema["function"] for schema in schemas)
    is_valid = all(isinstance(each, Mapping) and each.keys() > {"name"} for each in functions)
    return schemas if is_valid else ()


def _without_nulls(value: Any) -> Any:
    """Parquet gives each schema every key that any of them has."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value


def _without_padding(message: Message, tools: Tools) -> Message:
    """Parquet also gives each call every other call's arguments, as nulls."""
    functions = (tool["function"] for tool in tools)
    with suppress(LookupError, TypeError, AttributeError):  # Calls of any other shape stay as they are.
        calls = copy.deepcopy(message["tool_calls"])
        known = {each["name"]: each.get("parameters", {}).get("properties", {}) for each in functions}
        for function in (call["function"] for call in calls):
            names, given = known[function["name"]], function["arguments"].items()
            function["arguments"] = {key: value for key, value in given if value is not None or key in names}
        return {**message, "tool_calls": calls}
    return message
