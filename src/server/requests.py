"""The bodies that the server accepts, and the orders that they stand for."""

import json
import secrets
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..core.errors import suggest
from ..core.seeds import derive_seed
from ..model.tokenizer import ChatTokenizer
from .engine.generation import SequenceRequest
from .engine.sampling import SamplingParams
from .engine.startup import LoadedModel
from .errors import ApiError
from .limits import SEQUENCES_PER_REQUEST, Limits

# Clients send these as a matter of course. They are accepted only at the value that changes nothing.
_NEUTRAL: dict[str, Any] = {
    "best_of": 1,
    "echo": False,
    "frequency_penalty": 0,
    "include_stop_str_in_output": False,
    "logit_bias": {},
    "min_p": 0,
    "min_tokens": 0,
    "modalities": ["text"],
    "presence_penalty": 0,
    "prompt_logprobs": None,
    "repetition_penalty": 1,
    "response_format": {"type": "text"},
    "skip_special_tokens": True,
    "store": False,
    "suffix": "",
}

_PIECE_CHARACTERS = 1 << 14

_T = TypeVar("_T")
# Otherwise a long list of the wrong kind would make an error for each item.
_List = Annotated[list[_T], Field(fail_fast=True)]
_Stop = Annotated[str, Field(min_length=1)]


class Body(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            content = json.loads(raw)
            json.dumps(content, ensure_ascii=False).encode()  # Half a surrogate pair could not be sent back.
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"The body is not valid JSON: {error}.") from error
        if not isinstance(content, dict):
            raise ApiError(400, "The body must be a JSON object.")
        try:
            body = cls.model_validate({key: value for key, value in content.items() if value is not None})
        except ValidationError as error:
            problem = max(error.errors(), key=lambda problem: len(problem["loc"]))
            param = str(problem["loc"][0])
            raise ApiError(400, f"Invalid {param}: {problem['msg']}.", param=param) from error
        for name, value in (body.model_extra or {}).items():
            if name not in _NEUTRAL:
                name = name[:100]
                raise ApiError(400, f"Unknown parameter {name}.{suggest(name, cls.model_fields)}", param=name)
            if value != _NEUTRAL[name]:
                raise ApiError(400, f"{name} is supported only as {json.dumps(_NEUTRAL[name])}.", param=name)
        return body


class WeightUpdate(Body):
    path: str = Field(min_length=1)
    version: str = Field(min_length=1)


class _StreamOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    include_usage: bool = False


class SamplingRequest(Body):
    """What the two kinds of completion have in common."""

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=1e6)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(-1, ge=-1)
    n: int = Field(1, ge=1, le=1024)
    seed: int | None = None
    stop: _Stop | _List[_Stop] = Field([], max_length=1024)
    stop_token_ids: _List[int] = Field([], max_length=1024)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    return_token_ids: bool = False
    weight_version: str | None = None
    user: str | None = None

    def prompts(self, tokenizer: ChatTokenizer) -> Sequence[str | list[int]]:
        raise NotImplementedError

    def alternatives(self) -> int | None:
        """How many other tokens to report with each logprob, or None for no logprobs."""
        raise NotImplementedError

    def token_limit(self) -> int | None:
        return self.max_tokens

    def orders(self, tokenizer: ChatTokenizer, model: LoadedModel) -> list[SequenceRequest]:
        """`n` orders for each prompt in turn."""
        seed = secrets.randbits(63) if self.seed is None else self.seed
        top_k = self.top_k if self.top_k > 0 else None
        alternatives = min(self.alternatives() or 0, model.vocabulary_size)
        ends = frozenset(self.stop_token_ids) | (frozenset() if self.ignore_eos else tokenizer.end_token_ids)
        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
        return [
            SequenceRequest(
                prompt=prompt,
                seed=derive_seed(seed, sample),
                max_tokens=max_tokens,
                sampling=SamplingParams(self.temperature, top_k, self.top_p, alternatives),
                end_tokens=ends,
                stop=stop,
                continues_text=isinstance(self, CompletionRequest),
            )
            for prompt, max_tokens in list(self._within_limits(tokenizer, model))
            for sample in range(self.n)
        ]

    def _within_limits(
        self, tokenizer: ChatTokenizer, model: LoadedModel
    ) -> Iterator[tuple[tuple[int, ...], int]]:
        """Each prompt's ids and its most new tokens. It gives up at the first prompt that is too much."""
        prompts, length = self.prompts(tokenizer), model.max_model_len
        if len(prompts) * self.n > SEQUENCES_PER_REQUEST:
            message = (
                f"The request is for {len(prompts) * self.n:,} sequences (prompts times n), and the limit is "
                f"{SEQUENCES_PER_REQUEST:,}. Send it in parts."
            )
            raise ApiError(400, message, param="n", code="request_too_large")
        tokens, limit = 0, Limits(length).tokens_per_request
        for prompt in prompts:
            if isinstance(prompt, str):
                _refuse_long_text(prompt, tokenizer, length)
                prompt = tokenizer.encode(prompt, add_special_tokens=isinstance(self, CompletionRequest))
            ids = _checked(prompt, model)
            max_tokens = min(self.token_limit() or length, length - len(ids))
            tokens += self.n * (len(ids) + max_tokens * (1 + (self.alternatives() or 0)))
            if tokens > limit:
                message = (
                    f"The reply could hold over {limit:,} tokens, counting each sequence's prompt, "
                    "max_tokens and top logprobs. Lower n or max_tokens, or send it in parts."
                )
                raise ApiError(400, message, param="n", code="request_too_large")
            yield ids, max_tokens


class CompletionRequest(SamplingRequest):
    prompt: str | _List[int] | _List[str] | _List[_List[int]]
    max_tokens: int | None = Field(16, ge=1)
    logprobs: int | None = Field(None, ge=0, le=20)

    def prompts(self, tokenizer: ChatTokenizer) -> Sequence[str | list[int]]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts: Any = self.prompt if several else [self.prompt]
        return list(prompts)

    def alternatives(self) -> int | None:
        return self.logprobs


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class _Message(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: str
    content: _List[_TextPart] | str | None = None

    def for_template(self) -> dict[str, Any]:
        parts = self.content
        content = "\n".join(part.text for part in parts) if isinstance(parts, list) else parts
        return {**self.model_dump(exclude_none=True), "content": content or ""}


class ChatRequest(SamplingRequest):
    messages: _List[_Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: _List[dict[str, Any]] = []
    tool_choice: Literal["none", "auto"] = "auto"

    def prompts(self, tokenizer: ChatTokenizer) -> Sequence[str | list[int]]:
        if self.tools and self.tool_choice != "none":
            message = 'Tool calls are not parsed. With tool_choice "none", the model is shown the tools.'
            raise ApiError(400, message, param="tool_choice")
        messages = [message.for_template() for message in self.messages]
        return [tokenizer.render_chat(messages, tools=self.tools)]

    def alternatives(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        return self.top_logprobs if self.logprobs else None

    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens


def _refuse_long_text(text: str, tokenizer: ChatTokenizer, length: int) -> None:
    """Count in pieces: encoding takes hundreds of bytes for each character, and cannot be stopped."""
    if len(text) <= _PIECE_CHARACTERS:
        return
    tokens = 0
    for start in range(0, len(text), _PIECE_CHARACTERS):
        # A cut may split a token into a few, and 1% of a piece allows for that.
        tokens += len(tokenizer.encode(text[start : start + _PIECE_CHARACTERS])) - _PIECE_CHARACTERS // 100
        if tokens > length:
            raise _too_long(f"over {tokens}", length)


def _too_long(tokens: int | str, length: int) -> ApiError:
    message = (
        f"The prompt has {tokens} tokens, which leaves no room for a completion: "
        f"the maximum context length is {length}."
    )
    return ApiError(400, message, param="prompt", code="context_length_exceeded")


def _checked(prompt: list[int], model: LoadedModel) -> tuple[int, ...]:
    if not prompt:
        raise ApiError(400, "The prompt is empty.", param="prompt")
    if len(prompt) >= model.max_model_len:
        raise _too_long(len(prompt), model.max_model_len)
    if min(prompt) < 0 or max(prompt) >= model.vocabulary_size:
        raise ApiError(400, f"Token ids must be from 0 to {model.vocabulary_size - 1}.", param="prompt")
    return tuple(prompt)
