"""From the engine's chunks to the parts of a reply, with vLLM's token id fields."""

import secrets
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict, replace
from functools import cache

from ..core.records import Usage
from ..model.chat.format import ChatFormat
from ..model.chat.reader import TurnStream
from ..model.chat.turns import Turn
from ..model.tokenizer import ChatTokenizer
from ..protocol.errors import ApiError
from ..protocol.replies import Delta, Head
from ..protocol.requests import ChatRequest, Json
from ..protocol.responses import Exchange
from ..protocol.turns import whole_turn
from .engine.generation import OutputChunk, SequenceRequest
from .engine.sampling import Token


class TurnParser:
    """Takes each choice of a chat request apart, into its reasoning, its content and its calls."""

    def __init__(self, request: ChatRequest, chat: ChatFormat, prompt: str) -> None:
        self._request, self._chat, self._prompt = request, chat, prompt
        self._ids: defaultdict[int, list[int]] = defaultdict(list)
        self._streams: defaultdict[int, TurnStream] = defaultdict(
            lambda: chat.stream(prompt, request.callable_tools)
        )

    def read(self, chunk: OutputChunk) -> Delta:
        request, ids = self._request, self._ids[chunk.index]
        ids += (token.id for token in chunk.tokens)
        if not request.is_parsed:
            aside = {} if request.stream else self._aside(chunk.text, ids)
            return Delta(chunk.text, finish_reason=chunk.finish_reason, choice_fields=aside)
        if chunk.finish_reason is None:
            part = self._streams[chunk.index].feed(chunk.text)
            return Delta(part.content, part.reasoning)
        turn = self._chat.read(self._prompt, ids, request.callable_tools, request.stop_strings)
        whole = whole_turn(request, turn, secrets.randbits(63), chunk.finish_reason, chunk.index)
        if request.callable_tools and not request.stream:
            calls = {"tool_calls": list(map(asdict, turn.tool_calls)), "message": self._chat.message(turn)}
            return replace(whole, choice_fields={"turn": _parts(turn) | calls})
        if chunk.index not in self._streams:
            return whole
        rest = self._streams[chunk.index].finish(replace(turn, content=whole.content))
        return replace(whole, content=rest.content, reasoning=rest.reasoning)

    def _aside(self, content: str, ids: Sequence[int]) -> Json:
        """What a grader cannot tell from `content`, such as that all of it is a thought that was cut off."""
        turn = self._chat.read(self._prompt, ids, (), self._request.stop_strings)
        if (turn.text, turn.content) == (content, Turn.from_text(content).content):
            return {}
        return {"turn": _parts(turn)}


def _parts(turn: Turn) -> Json:
    return {"text": turn.text, "reasoning": turn.reasoning, "content": turn.content}


class Reply:
    """The answer to one request: either `whole`, or as `events`."""

    def __init__(
        self,
        exchange: Exchange,
        orders: Sequence[SequenceRequest],
        model: str,
        tokenizer: ChatTokenizer,
        parser: TurnParser | None,
    ) -> None:
        self.request, self.orders, self._parser = exchange.request, orders, parser
        self._writer = exchange.writer(Head(uuid.uuid4().hex, int(time.time()), model))
        self._decode = cache(lambda token: tokenizer.decode([token], skip_special_tokens=False))
        self._chat = isinstance(self.request, ChatRequest)
        self._tokens_sent: Counter[int] = Counter()
        self._characters_sent: Counter[int] = Counter()

    def whole(self, chunks: Sequence[OutputChunk]) -> str:
        choices = [self._delta(chunk) for chunk in chunks]
        return self._writer.whole(choices, self._usage())

    async def events(self, first: OutputChunk, rest: AsyncIterator[OutputChunk]) -> AsyncIterator[str]:
        yield self._writer.events(self._delta(first))
        try:
            async for chunk in rest:
                yield self._writer.events(self._delta(chunk))
        except ApiError as error:
            yield self._writer.failure(error)
        else:
            yield self._writer.end(self._usage())

    def _delta(self, chunk: OutputChunk) -> Delta:
        request, prompt = self.request, self.orders[chunk.index].prompt
        of_reply: Json = {"weight_version": chunk.weight_version}
        of_choice: Json = {}
        if request.alternatives() is not None:
            of_choice["logprobs"] = self._chat_logprobs(chunk) if self._chat else self._text_logprobs(chunk)
        if request.prompt_alternatives() is not None:
            of_choice["prompt_logprobs"] = [None, *map(self._prompt_logprobs, chunk.prompt_tokens)]
        if request.return_token_ids:
            of_choice["token_ids"] = [token.id for token in chunk.tokens]
            if self._chat and not self._tokens_sent:
                of_reply["prompt_token_ids"] = prompt
            elif not self._chat and chunk.index not in self._tokens_sent:
                of_choice["prompt_token_ids"] = prompt
        self._tokens_sent[chunk.index] += len(chunk.tokens)
        said = (
            self._parser.read(chunk) if self._parser else Delta(chunk.text, finish_reason=chunk.finish_reason)
        )
        return replace(
            said, index=chunk.index, choice_fields=said.choice_fields | of_choice, reply_fields=of_reply
        )

    def _text_logprobs(self, chunk: OutputChunk) -> Json:
        texts, offsets = [self._text(token) for token in chunk.tokens], []
        for text in texts:
            offsets.append(self._characters_sent[chunk.index])
            self._characters_sent[chunk.index] += len(text)
        return {
            "tokens": texts,
            "token_logprobs": [token.logprob for token in chunk.tokens],
            "text_offset": offsets,
            "top_logprobs": [
                {self._text(other): other.logprob for other in (*token.alternatives, token)}
                for token in chunk.tokens
            ],
        }

    def _prompt_logprobs(self, token: Token) -> Json:
        ranks = {other.id: rank for rank, other in enumerate(token.alternatives, 1)}
        return {
            str(each.id): {
                "logprob": each.logprob,
                "rank": ranks.get(each.id),
                "decoded_token": self._text(each),
            }
            for each in (token, *token.alternatives)
        }

    def _chat_logprobs(self, chunk: OutputChunk) -> Json:
        def entry(token: Token) -> Json:
            text = self._text(token)
            partial = "\N{REPLACEMENT CHARACTER}" in text
            return {
                "token": text,
                "logprob": token.logprob,
                "bytes": None if partial else list(text.encode()),
            }

        return {
            "content": [
                {**entry(token), "top_logprobs": [entry(other) for other in token.alternatives]}
                for token in chunk.tokens
            ]
        }

    def _text(self, token: Token) -> str:
        return self._decode(token.id)

    def _usage(self) -> Usage:
        prompt = sum(len(order.prompt) for order in self.orders[:: self.request.n])
        return Usage(prompt, self._tokens_sent.total())
