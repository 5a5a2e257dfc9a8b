"""The model as a `verifiers` environment sees it. Importing this needs the `verifiers` extra."""

import json
from collections.abc import Sequence
from typing import Any

from verifiers.clients import Client
from verifiers.errors import OverlongPromptError
from verifiers.types import Response, ResponseMessage, ToolCall, Usage

from ...core.records import Message
from .base import Episode
from .players import TakeTurn

_OUR_CALL = "rl-call-"


class EpisodeClient(Client):  # type: ignore[misc, unused-ignore]
    def __init__(self, episode: Episode, take_turn: TakeTurn) -> None:
        super().__init__(None)
        self._episode = episode
        self._take_turn = take_turn

    async def get_response(
        self, prompt: Sequence[Any], model: str, sampling_args: Any, tools: Any = None, **_: Any
    ) -> Any:
        episode = self._episode
        episode.messages = [_our_message(message) for message in prompt]
        schemas = [
            {"type": "function", "function": tool.model_dump(exclude_none=True)} for tool in tools or ()
        ]
        if not await self._take_turn(schemas):
            raise OverlongPromptError
        calls = [
            ToolCall(
                id=f"{_OUR_CALL}{episode.turns}-{index}",
                name=call.name,
                arguments=call.error or json.dumps(call.arguments),
            )
            for index, call in enumerate(episode.last_turn.tool_calls if episode.last_turn else ())
        ]
        message = ResponseMessage(
            content=episode.completion,
            tool_calls=calls or None,
            finish_reason="length" if episode.truncated else "tool_calls" if calls else "stop",
            is_truncated=episode.truncated,
        )
        sampled = len(episode.completion_ids)
        usage = Usage(prompt_tokens=0, reasoning_tokens=0, completion_tokens=sampled, total_tokens=sampled)
        return Response(id=str(episode.turns), created=0, model=model, usage=usage, message=message)

    def _no_provider(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("This client has no provider behind it; call get_response.")

    setup_client = to_native_tool = to_native_prompt = get_native_response = _no_provider
    raise_from_native_response = from_native_response = _no_provider

    async def close(self) -> None:
        """It holds no connection."""


def _our_message(theirs: Any) -> Message:
    content = theirs.content or ""
    if not isinstance(content, str):
        if any(part.get("type") != "text" for part in content):
            raise ValueError("A message holds something other than text.")
        content = "".join(part["text"] for part in content)
    message: Message = {"role": "user" if theirs.role == "text" else theirs.role, "content": content}
    # The model's own calls are in its text already. Those of a worked example in the prompt are not.
    calls = [call for call in theirs.get("tool_calls") or () if not call.id.startswith(_OUR_CALL)]
    if calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in calls
        ]
    return message
