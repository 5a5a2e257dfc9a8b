"""One completion as it grows: its random numbers, its text, and when it ends."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from torch import Tensor

from ...model.tokenizer import ChatTokenizer
from .prompt_scores import PromptScores
from .runner import Context
from .sampling import Draw, SamplingParams, Token

FinishReason = Literal["stop", "length"]

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_LEAD_TOKENS = 4


@dataclass(frozen=True)
class SequenceRequest:
    """What to sample for one choice of a request."""

    prompt: tuple[int, ...]
    seed: int
    max_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    end_tokens: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()
    continues_text: bool = False
    """The text carries on from the prompt's, so a space at its start is kept."""
    skip_special_tokens: bool = True
    """Otherwise they are in the text, and a stop string may hold one."""
    prompt_alternatives: int | None = None
    """If set, the prompt's own tokens get logprobs too, each with this many of the likeliest others."""


@dataclass(frozen=True)
class OutputChunk:
    """The next part of choice number `index`: all of it, unless the request streams."""

    index: int
    tokens: tuple[Token, ...]
    text: str
    finish_reason: FinishReason | None
    weight_version: str | None
    prompt_tokens: tuple[Token, ...] = ()
    """From the prompt's second token on, if their logprobs were asked for."""


class Generation:
    def __init__(self, index: int, order: SequenceRequest, tokenizer: ChatTokenizer) -> None:
        self.order = order
        self.context = Context(list(order.prompt))
        self.finish_reason: FinishReason | None = None
        self._index = index
        self._random = random.Random(order.seed)
        decode = partial(tokenizer.decode, skip_special_tokens=order.skip_special_tokens)
        self._decoder = _Decoder(decode, order.prompt[-_LEAD_TOKENS:] if order.continues_text else ())
        self._tokens: list[Token] = []
        self._text = ""
        self.prompt_scores: PromptScores | None = None
        if order.prompt_alternatives is not None:
            sampling = SamplingParams(order.sampling.temperature, alternatives=order.prompt_alternatives)
            self.prompt_scores = PromptScores(order.prompt, sampling)

    @property
    def contexts(self) -> list[Context]:
        """All that a runner may know."""
        return [self.context, *(self.prompt_scores.contexts if self.prompt_scores else ())]

    def next_contexts(self, most: int) -> list[Context]:
        """Those that it waits for the logits after: its own, unless its prompt is still being scored."""
        scores = self.prompt_scores
        return [self.context] if scores is None or scores.is_done else scores.next_prefixes(most)

    def next_draw(self, context: Context, logits: Tensor) -> Draw:
        """For its own context, this uses up a random number, so `advance` must follow."""
        if self.prompt_scores and context is not self.context:
            return self.prompt_scores.draw(context, logits)
        return Draw(logits, self.order.sampling, self._random.random())

    def advance(self, token: Token) -> None:
        self._tokens.append(token)
        self.context.tokens.append(token.id)
        if token.id in self.order.end_tokens:
            self.finish_reason = "stop"
        else:
            self._decoder.add(token.id)
            if len(self.context.tokens) - len(self.order.prompt) >= self.order.max_tokens:
                self.finish_reason = "length"
        self._extend_text(self._decoder.take(final=self.finish_reason is not None))

    def take_chunk(self, weight_version: str | None) -> OutputChunk:
        """What is new since the last chunk, less any text that may yet turn out to begin a stop string."""
        held = 0 if self.finish_reason else max(map(len, self.order.stop), default=1) - 1
        end = max(0, len(self._text) - held)
        prompt = self.prompt_scores.tokens if self.prompt_scores else ()
        chunk = OutputChunk(
            self._index, tuple(self._tokens), self._text[:end], self.finish_reason, weight_version, prompt
        )
        self._tokens, self._text = [], self._text[end:]
        return chunk

    def _extend_text(self, text: str) -> None:
        searched = len(self._text)
        self._text += text
        found = [self._text.find(stop, max(0, searched - len(stop) + 1)) for stop in self.order.stop]
        if starts := [start for start in found if start >= 0]:
            self._text = self._text[: min(starts)]
            self.finish_reason = "stop"


class _Decoder:
    """Decodes a token at a time. A token's text depends on those before it, and may be half a character."""

    def __init__(self, decode: Callable[[Sequence[int]], str], lead: tuple[int, ...]) -> None:
        self._decode = decode
        self._lead = [] if self._decode(lead).endswith(_UNFINISHED) else list(lead)
        self._pending: list[int] = []

    def add(self, token: int) -> None:
        self._pending.append(token)

    def take(self, *, final: bool) -> str:
        text = self._decode(self._lead + self._pending)[len(self._decode(self._lead)) :]
        if not final and (not text or text.endswith(_UNFINISHED)):
            return ""
        self._lead, self._pending = self._pending, []
        return text
