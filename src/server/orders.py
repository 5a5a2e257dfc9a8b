"""The sequences that a request stands for, within the server's limits."""

import secrets
from collections.abc import Iterator, Sequence

from ..core.seeds import derive_seed
from ..model.tokenizer import ChatTokenizer
from ..protocol.errors import ApiError
from ..protocol.requests import ChatRequest, CompletionRequest, SamplingRequest
from .engine.generation import SequenceRequest
from .engine.sampling import SamplingParams
from .engine.startup import LoadedModel
from .limits import SEQUENCES_PER_REQUEST, Limits

_PIECE_CHARACTERS = 1 << 14

Prompts = Sequence[str | list[int]]


def orders_for(
    request: SamplingRequest, prompts: Prompts, tokenizer: ChatTokenizer, model: LoadedModel
) -> list[SequenceRequest]:
    """`n` orders for each prompt in turn."""
    seed = secrets.randbits(63) if request.seed is None else request.seed
    top_k = request.top_k if request.top_k > 0 else None
    alternatives = min(request.alternatives() or 0, model.vocabulary_size)
    of_prompt = request.prompt_alternatives()
    ends = frozenset(request.stop_token_ids) | (
        frozenset() if request.ignore_eos else tokenizer.end_token_ids
    )
    # Special tokens may be what marks a thought or a call.
    is_parsed = isinstance(request, ChatRequest) and request.is_parsed
    return [
        SequenceRequest(
            prompt=prompt,
            seed=derive_seed(seed, sample),
            max_tokens=max_tokens,
            sampling=SamplingParams(request.temperature, top_k, request.top_p, alternatives),
            end_tokens=ends,
            stop=request.stop_strings,
            continues_text=isinstance(request, CompletionRequest),
            skip_special_tokens=request.skip_special_tokens and not is_parsed,
            prompt_alternatives=of_prompt and min(of_prompt, model.vocabulary_size),
        )
        for prompt, max_tokens in list(_within_limits(request, prompts, tokenizer, model))
        for sample in range(request.n)
    ]


def _within_limits(
    request: SamplingRequest, prompts: Prompts, tokenizer: ChatTokenizer, model: LoadedModel
) -> Iterator[tuple[tuple[int, ...], int]]:
    """Each prompt's ids and its most new tokens. It gives up at the first prompt that is too much."""
    length = model.max_model_len
    if len(prompts) * request.n > SEQUENCES_PER_REQUEST:
        message = (
            f"The request is for {len(prompts) * request.n:,} sequences (prompts times n), and the limit is "
            f"{SEQUENCES_PER_REQUEST:,}. Send it in parts."
        )
        raise ApiError(400, message, param="n", code="request_too_large")
    tokens, limit = 0, Limits(length).tokens_per_request
    for prompt in prompts:
        if isinstance(prompt, str):
            _refuse_long_text(prompt, tokenizer, length)
            prompt = tokenizer.encode(prompt, add_special_tokens=isinstance(request, CompletionRequest))
        ids = _checked(prompt, model)
        max_tokens = min(request.token_limit() or length, length - len(ids))
        of_prompt = len(ids) * (1 + (request.prompt_alternatives() or 0))
        tokens += request.n * (of_prompt + max_tokens * (1 + (request.alternatives() or 0)))
        if tokens > limit:
            message = (
                f"The reply could hold over {limit:,} tokens, counting each sequence's prompt, "
                "max_tokens and top logprobs. Lower n or max_tokens, or send it in parts."
            )
            raise ApiError(400, message, param="n", code="request_too_large")
        yield ids, max_tokens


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
