"""One model's chat format, as training, evaluation and the server all use it."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from ...core.records import Message
from .calls import TEXT
from .history import for_template
from .probes import PROBE_TOOLS, REASONING_KEYS, Traits
from .reader import TurnReader, TurnStream
from .template import ChatTemplate, Messages, Tools
from .turns import Turn
from .vocabulary import Vocabulary

logger = logging.getLogger(__name__)


class ChatFormat:
    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary, named_ends: frozenset[int]) -> None:
        """`named_ends` are the end tokens of the tokenizer and the model's configs."""
        template.check_kwargs()
        self.template, self.vocabulary, self._named_ends = template, vocabulary, named_ends
        self.traits = Traits(template, vocabulary, named_ends)
        # The rollouts of a group all open with the same text.
        self.encode = lru_cache(maxsize=64)(self._encode)
        self._noted_fallback = False

    def with_kwargs(self, kwargs: Mapping[str, Any]) -> "ChatFormat":
        merged = {**self.template.kwargs, **kwargs}
        if merged == self.template.kwargs:
            return self
        other = ChatFormat(replace(self.template, kwargs=merged), self.vocabulary, self._named_ends)
        other._noted_fallback = True
        return other

    @property
    def tool_format(self) -> str:
        return self.traits.calls.name

    @property
    def reasoning_format(self) -> str:
        return self.traits.thoughts.name

    @cached_property
    def end_token_ids(self) -> frozenset[int]:
        return self._named_ends | self._template_ends

    @cached_property
    def unnamed_ends(self) -> tuple[int, ...]:
        """The end tokens that only the template knows, so that another server has to be told."""
        return tuple(sorted(self._template_ends - self._named_ends))

    def check_embedded(self) -> None:
        """Refuse a template whose own markers the model cannot read or write."""
        self.vocabulary.check_embedded(
            [*self._template_ends, *self.vocabulary.encode(self.traits.plain_prompt)]
        )

    def render(self, messages: Messages, tools: Tools = (), *, add_generation_prompt: bool = True) -> str:
        """Messages are in OpenAI's shape. Raises `UserError` if the template refuses them."""
        if tools and self.traits.calls is TEXT and not self._noted_fallback:
            self._noted_fallback = True
            logger.warning(
                "The model's chat template has no tool format that rl knows, so calls are read as %s.",
                TEXT.example,
            )
        written, listed = for_template(messages, tools, self.traits)
        return self.template.render(written, listed, add_generation_prompt=add_generation_prompt)

    def read(
        self, prompt: str, token_ids: Sequence[int], tools: Tools = (), stop: Sequence[str] = ()
    ) -> Turn:
        """The turn that was sampled after `prompt`. Only with `tools` can it hold calls."""
        whole = self._text(token_ids)
        text = whole[: min((start for each in stop if (start := whole.find(each)) >= 0), default=None)]
        is_cut_off = text == whole and not self._has_end(token_ids)
        text = text.removeprefix(self.traits.frame[0]).removesuffix(self.traits.frame[1])
        turn = self._reader(tools).read(prompt, text, tools, is_cut_off=is_cut_off)
        return replace(turn, token_ids=tuple(token_ids))

    def stream(self, prompt: str, tools: Tools = ()) -> TurnStream:
        return self._reader(tools).stream(prompt, tools)

    def message(self, turn: Turn) -> Message:
        """The turn as a message of the history."""
        traits, thoughts = self.traits, self.traits.thoughts
        key = traits.reasoning_key if turn.reasoning is not None else None
        opened = thoughts.opened_by(turn.prompt)
        if thoughts.tags and not key and not (turn.tool_calls and traits.takes_calls):
            return {"role": "assistant", "content": opened + turn.text}
        message: Message = {"role": "assistant", "content": turn.content}
        if turn.reasoning is not None and thoughts.tags and not key:
            message["content"] = (
                f"{opened or thoughts.tags[0]}{turn.reasoning}{thoughts.tags[1]}{turn.content}"
            )
        elif turn.reasoning is not None:
            message[REASONING_KEYS[0]] = turn.reasoning
        if turn.tool_calls:
            # Some templates show a result only after a call, so one that could not be read is listed too.
            message["tool_calls"] = [
                {
                    "type": "function",
                    "function": {"name": call.name or "unknown", "arguments": call.arguments},
                }
                for call in turn.tool_calls
            ]
        return message

    def continuation(self, turn: Turn, prompt: str) -> tuple[int, ...] | None:
        """The ids that lead from the end of `turn` to the end of the next `prompt`.

        None if the template now shows the turn, or what came before it, with another meaning. One that drops
        old reasoning does so. Other spacing is no reason to give up the ids that were sampled.
        """
        if not prompt.startswith(turn.prompt):
            return None
        rest, has_end = prompt[len(turn.prompt) :], self._has_end(turn.token_ids)
        added = _after(self._text(turn.token_ids), rest)
        if added is None or (has_end and self._template_ends and not self.end_pattern.match(added.lstrip())):
            added = self._after_same_turn(turn, rest)
        if added is None:
            return None
        if not has_end or not self.end_pattern.match(added.lstrip()):
            return self.encode_after(prompt[: len(prompt) - len(added)], added)
        ids = self._encode(added.lstrip())
        index = next((index for index, token in enumerate(ids) if token in self.end_token_ids), None)
        # Where a template has several ends, each means something else to the model.
        if index is None or (ids[index] != turn.token_ids[-1] and len(self._template_ends) > 1):
            return None
        return ids[index + 1 :]

    def encode_after(self, before: str, text: str) -> tuple[int, ...]:
        """Alone, a text may get a leading space that it does not have in its place."""
        lead, whole = self._encode(before[-64:]), self._encode(before[-64:] + text)
        return whole[len(lead) :] if whole[: len(lead)] == lead else self._encode(text)

    @cached_property
    def end_pattern(self) -> re.Pattern[str]:
        texts = (self.vocabulary.decode([token], False) for token in sorted(self.end_token_ids))
        return re.compile("|".join(re.escape(text) for text in texts if text.strip()) or "(?!)")

    def _after_same_turn(self, turn: Turn, rest: str) -> str | None:
        """What follows the template's own spelling of the turn, if that says the same."""
        if not (end := self.end_pattern.search(rest)):
            return None
        tools = PROBE_TOOLS if turn.tool_calls else ()
        shown = self._reader(tools).read(turn.prompt, rest[: end.start()], tools)
        return rest[end.start() :] if _gist(shown) == _gist(turn) else None

    @cached_property
    def _template_ends(self) -> frozenset[int]:
        return frozenset((*self.traits.answer_ends, *self.traits.call_ends))

    def _reader(self, tools: Tools) -> TurnReader:
        return TurnReader(self.traits.thoughts, self.traits.calls if tools else TEXT)

    def _has_end(self, token_ids: Sequence[int]) -> bool:
        return bool(token_ids) and token_ids[-1] in self.end_token_ids

    def _text(self, token_ids: Sequence[int]) -> str:
        return self.vocabulary.decode_continuation(token_ids[:-1] if self._has_end(token_ids) else token_ids)

    def _encode(self, text: str) -> tuple[int, ...]:
        ids = self.vocabulary.encode(text)
        self.vocabulary.check_embedded(ids)
        return tuple(ids)


def _after(turn: str, text: str) -> str | None:
    """What follows `turn` at the start of `text`. Many templates trim or pad a turn."""
    if text.startswith(turn):
        return text[len(turn) :]
    if not turn.strip():
        return text
    forms = (form for form in (turn.lstrip(), turn.strip()) if text.lstrip().startswith(form))
    return next((text.lstrip()[len(form) :] for form in forms), None)


def _gist(turn: Turn) -> tuple[str | None, str, int]:
    return turn.reasoning, turn.content.strip(), len(turn.tool_calls)
