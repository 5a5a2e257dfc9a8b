"""An example's tokens: those that sampling would have recorded, had the model said these words."""

import asyncio
import copy
import logging
from collections.abc import Sequence
from contextlib import suppress

from ...core.errors import UserError
from ...core.plugins import describe_error
from ...core.records import Completion, Message, RolloutRequest, Trace
from ...data.chats import without_weight
from ...model.tokenizer import ChatTokenizer
from ..clients.connection import NoRoom
from ..environments.base import Environment, Episode
from ..environments.players import player_for
from ..environments.task import EnvironmentSet
from ..rollouts.dialogue import Template, TokenDialogue, ToolSchemas
from .examples import Example

logger = logging.getLogger(__name__)

_REASONING_KEYS = {"reasoning_content", "reasoning", "thinking"}


class Unusable(Exception):
    """An example cannot be trained. The message is the reason that it is counted under."""


class _Script:
    """Takes the server's place, and says what it is told to."""

    def __init__(self) -> None:
        self.next_turn = Completion((), (), "", "stop")

    async def complete(
        self, prompt_ids: Sequence[int], *, seed: int, temperature: float, max_tokens: int, top_p: float = 1.0
    ) -> Completion:
        if len(self.next_turn.token_ids) > max_tokens:
            raise NoRoom
        return self.next_turn


class ExampleEncoder:
    def __init__(
        self, task: EnvironmentSet, tokenizer: ChatTokenizer, *, seq_len: int, timeout: float
    ) -> None:
        self._task, self._seq_len, self._timeout = task, seq_len, timeout
        self._template = Template(tokenizer)
        self._end = _end_of_turn(tokenizer)
        self._as_written = player_for(Environment())
        self._noted_reasoning = False

    async def encode(self, example: Example) -> tuple[Trace, ...]:
        """One trace, unless the template rewrites earlier turns. Raises `Unusable`: nothing is cut to fit."""
        messages, tools = await self._opening(example)
        turns = example.completion
        if isinstance(turns, str):
            turns = [{"role": "assistant", "content": turns}]
        script = _Script()
        dialogue = TokenDialogue(RolloutRequest(example.problem), script, self._template, self._seq_len)
        for turn in turns:
            if turn["role"] == "assistant" and turn.get("weight", 1):
                self._check_fields(turn)
                ends = not (example.is_cut_off and turn is turns[-1])
                ids = (*self._template.encode(turn["content"]), *(self._end if ends else ()))
                if not ids:
                    raise Unusable("empty")
                script.next_turn = Completion(ids, (0.0,) * len(ids), turn["content"], "length")
                try:
                    await dialogue.reply(messages, tools)
                except NoRoom:
                    raise Unusable("longer than seq_len") from None
            messages.append(without_weight(turn))
        if not dialogue.traces:
            raise Unusable("whose answers all have weight 0")
        return dialogue.traces

    def _check_fields(self, turn: Message) -> None:
        """Only a turn's content is trained."""
        if turn.get("tool_calls"):
            raise Unusable("with tool_calls, which are trained only if written out in the content instead")
        if not self._noted_reasoning and (keys := sorted(key for key in _REASONING_KEYS if turn.get(key))):
            self._noted_reasoning = True
            logger.warning("A message's %s is not trained. To train it, write it into the content.", keys[0])

    async def _opening(self, example: Example) -> tuple[list[Message], ToolSchemas]:
        """What the model would see at its first turn."""
        episode = Episode(copy.deepcopy(example.problem))
        seen: list[tuple[list[Message], ToolSchemas]] = []

        async def look(tools: ToolSchemas) -> bool:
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


def _end_of_turn(tokenizer: ChatTokenizer) -> tuple[int, ...]:
    """Of a model's end tokens, the one that its template closes an answer with."""
    question, answer = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
    opening = tokenizer.encode_chat([question], add_generation_prompt=False)
    closing = tokenizer.encode_chat([question, answer], add_generation_prompt=False)[len(opening) :]
    ends = [token for token in closing if token in tokenizer.end_token_ids]
    return tuple(ends or sorted(tokenizer.end_token_ids))[:1]
