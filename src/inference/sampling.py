"""Choosing a token. Each row of logits is treated alone, so no other row can change its rounding."""

from dataclasses import dataclass

import torch
from torch import Tensor

_GREEDY_BELOW = 1e-5
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity; this is the figure that OpenAI reports.


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    alternatives: int = 0
    """How many of the likeliest tokens to report beside the one chosen."""


@dataclass(frozen=True)
class Token:
    id: int
    logprob: float
    alternatives: tuple["Token", ...] = ()


class Distribution:
    """The next token's distribution. Its logprobs are after temperature, and before top-k and top-p."""

    def __init__(self, logits: Tensor, sampling: Sampling) -> None:
        """Raises `FloatingPointError` if the logits are not numbers."""
        greedy = sampling.temperature < _GREEDY_BELOW
        self._logprobs = (logits / (1.0 if greedy else sampling.temperature)).log_softmax(0)
        if self._logprobs[0].isnan():  # One bad logit spreads to every logprob.
            raise FloatingPointError("The model gave logits that are not finite.")
        self._ids = _candidates(self._logprobs, 1 if greedy else sampling.top_k, sampling.top_p)
        kept = self._logprobs if self._ids is None else self._logprobs[self._ids]
        self._cumulative = kept.exp().cumsum(0, dtype=torch.float64).numpy()
        likeliest = self._logprobs.topk(sampling.alternatives).indices if sampling.alternatives else ()
        self._alternatives = tuple(Token(int(token), self._logprob(int(token))) for token in likeliest)

    def draw(self, uniform: float) -> Token:
        """The token that a number in [0, 1) stands for."""
        # Searching for a point in (0, total] never lands on a token of no probability.
        index = int(self._cumulative.searchsorted((1 - uniform) * self._cumulative[-1]))
        token = index if self._ids is None else int(self._ids[index])
        return Token(token, self._logprob(token), self._alternatives)

    def _logprob(self, token: int) -> float:
        return max(float(self._logprobs[token]), _LOWEST_LOGPROB)


def _candidates(logprobs: Tensor, top_k: int | None, top_p: float) -> Tensor | None:
    """The tokens that top-k and then top-p leave, or None for all."""
    if top_k == 1:
        return logprobs.argmax()[None]
    if top_k is None and top_p == 1:
        return None
    ranked, ids = logprobs.topk(min(top_k or len(logprobs), len(logprobs)))
    cumulative = ranked.exp().cumsum(0, dtype=torch.float64)
    return ids[: int((cumulative < top_p * cumulative[-1]).sum()) + 1]
