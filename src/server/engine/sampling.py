"""Choosing a token. Each row of logits is treated alone, so no other row can change its rounding."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_GREEDY_BELOW = 1e-5
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity; this is the figure that OpenAI reports.
_STRETCH = 512  # A running sum is slow, so a draw finds its stretch of tokens first, and sums only that.


@dataclass(frozen=True)
class SamplingParams:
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

    def __init__(self, logits: Tensor, sampling: SamplingParams) -> None:
        """Raises `FloatingPointError` if the logits are not numbers."""
        greedy = sampling.temperature < _GREEDY_BELOW
        self._logits = logits if greedy or sampling.temperature == 1 else logits / sampling.temperature
        probabilities = self._logits.softmax(0)
        self._kept = probabilities.numpy()
        peak = int(self._kept.argmax())
        if math.isnan(self._kept[peak]):  # One bad logit spreads to every probability.
            raise FloatingPointError("The model gave logits that are not finite.")
        self._normaliser = float(self._logits[peak]) - math.log(self._kept[peak])
        self._ids = _candidates(self._logits, probabilities, 1 if greedy else sampling.top_k, sampling.top_p)
        if self._ids is not None:
            self._kept = probabilities[self._ids].numpy()
        stretches = np.add.reduceat(self._kept, np.arange(0, len(self._kept), _STRETCH))
        self._cumulative = stretches.cumsum(dtype=np.float64)
        likeliest = self._logits.topk(sampling.alternatives).indices if sampling.alternatives else ()
        self._alternatives = tuple(Token(int(token), self._logprob(int(token))) for token in likeliest)

    def draw(self, uniform: float) -> Token:
        """The token that a number in [0, 1) stands for."""
        # Searching for a point in (0, total] never lands on a token of no probability.
        point = (1 - uniform) * self._cumulative[-1]
        stretch = int(self._cumulative.searchsorted(point))
        low, high = self._cumulative[stretch - 1] if stretch else 0.0, self._cumulative[stretch]
        within = self._kept[stretch * _STRETCH :][:_STRETCH].cumsum(dtype=np.float64)
        index = stretch * _STRETCH + int(within.searchsorted((point - low) / (high - low) * within[-1]))
        token = index if self._ids is None else int(self._ids[index])
        return Token(token, self._logprob(token), self._alternatives)

    def _logprob(self, token: int) -> float:
        # Rounded to float32, in which the trainer reads it.
        logprob = min(float(self._logits[token]) - self._normaliser, 0.0)
        return float(np.float32(max(logprob, _LOWEST_LOGPROB)))


def _candidates(logits: Tensor, probabilities: Tensor, top_k: int | None, top_p: float) -> Tensor | None:
    """The tokens that top-k and then top-p leave, or None for all."""
    if top_k == 1:
        return logits.argmax()[None]
    if top_k is None and top_p == 1:
        return None
    ids = logits.topk(min(top_k or len(logits), len(logits))).indices
    cumulative = probabilities[ids].cumsum(0, dtype=torch.float64)
    return ids[: int((cumulative < top_p * cumulative[-1]).sum()) + 1]
