"""Pieces of completions, in the shapes of OpenAI's API with vLLM's token id fields."""

import json
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

from ..model.tokenizer import ChatTokenizer
from .engine.generation import OutputChunk, SequenceRequest
from .engine.sampling import Token
from .requests import ChatRequest, SamplingRequest

Json = dict[str, Any]

_dump = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


class Reply:
    """The answer to one request: either `whole`, or a `chunk` for each chunk."""

    def __init__(
        self,
        request: SamplingRequest,
        orders: Sequence[SequenceRequest],
        model: str,
        tokenizer: ChatTokenizer,
    ) -> None:
        self._request, self._orders = request, orders
        self._decode = cache(lambda token: tokenizer.decode([token], skip_special_tokens=False))
        self._chat = isinstance(request, ChatRequest)
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head: Json = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": kind if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._tokens_sent: Counter[int] = Counter()
        self._characters_sent: Counter[int] = Counter()

    def whole(self, chunks: Sequence[OutputChunk]) -> str:
        """As JSON text, a choice at a time: one call for all would hold up every other thread."""
        head = self._head_of(chunks[0])
        choices = ",".join(
            _dump(self._choice(chunk)) for chunk in sorted(chunks, key=lambda chunk: chunk.index)
        )
        return f'{_dump(head)[:-1]},"choices":[{choices}],"usage":{_dump(self._usage())}}}'

    def chunk(self, chunk: OutputChunk) -> Json:
        return {**self._head_of(chunk), "choices": [self._choice(chunk)]}

    def usage_chunk(self) -> Json:
        return {**self._head, "choices": [], "usage": self._usage()}

    def _head_of(self, chunk: OutputChunk) -> Json:
        self._head["weight_version"] = chunk.weight_version
        body = dict(self._head)
        if self._chat and self._request.return_token_ids and not self._tokens_sent:
            body["prompt_token_ids"] = self._orders[0].prompt
        return body

    def _choice(self, chunk: OutputChunk) -> Json:
        first = chunk.index not in self._tokens_sent
        self._tokens_sent[chunk.index] += len(chunk.tokens)
        choice: Json = {"index": chunk.index, "finish_reason": chunk.finish_reason, "logprobs": None}
        if self._chat:
            role = {"role": "assistant"} if first else {}
            choice["delta" if self._request.stream else "message"] = {**role, "content": chunk.text}
        else:
            choice["text"] = chunk.text
        if self._request.alternatives() is not None:
            choice["logprobs"] = self._chat_logprobs(chunk) if self._chat else self._text_logprobs(chunk)
        if self._request.return_token_ids:
            choice["token_ids"] = [token.id for token in chunk.tokens]
            if first and not self._chat:
                choice["prompt_token_ids"] = self._orders[chunk.index].prompt
        return choice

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

    def _usage(self) -> Json:
        prompt = sum(len(order.prompt) for order in self._orders[:: self._request.n])
        completion = self._tokens_sent.total()
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
