"""A request for one turn as token ids, and its answer. All three kinds of server share these shapes."""

import math
from collections.abc import Sequence
from typing import Protocol

from ...core.errors import RunError
from ...core.records import Completion
from .connection import Json

# Servers fill omitted fields from the model's generation config, which would change the distribution.
_NEUTRAL_SAMPLING = {
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}


class NoRoom(Exception):
    """The conversation leaves no room for another token."""


class RequestFailed(Exception):
    """One request got no usable answer, retries included. Its rollout fails; the run goes on."""


class Completer(Protocol):
    async def complete(
        self, prompt_ids: Sequence[int], *, seed: int, temperature: float, max_tokens: int
    ) -> Completion:
        """Sample one turn. Raises `RequestFailed`, or `RunError` when no request could succeed."""


class Aborted(RequestFailed):
    """The server dropped the request halfway, and says so under HTTP 200."""


def completion_request(prompt_ids: Sequence[int], *, seed: int, temperature: float, max_tokens: int) -> Json:
    return {
        "prompt": list(prompt_ids),
        "seed": seed,
        "temperature": temperature,
        "max_tokens": max_tokens,
        "logprobs": 0,
        "return_token_ids": True,
        **_NEUTRAL_SAMPLING,
    }


def read_completion(answer: Json) -> Completion:
    choice = (answer.get("choices") or [{}])[0]
    finish_reason = choice.get("finish_reason")
    if finish_reason not in ("stop", "length"):
        kind = Aborted if finish_reason == "abort" else RequestFailed
        raise kind(f"the server ended the completion with {finish_reason!r}")
    token_ids = choice.get("token_ids")
    logprobs = (choice.get("logprobs") or {}).get("token_logprobs")
    if not token_ids:
        raise RunError(
            "The server returned no token ids. Training needs the ids that it sampled, not text: "
            "use a release that knows return_token_ids."
        )
    if logprobs is None or len(logprobs) != len(token_ids):
        raise RunError("The server did not return one logprob for each sampled token.")
    if not all(isinstance(logprob, int | float) and math.isfinite(logprob) for logprob in logprobs):
        raise RequestFailed("the server returned a logprob that is not finite")
    return Completion(tuple(token_ids), tuple(map(float, logprobs)), choice.get("text") or "", finish_reason)
