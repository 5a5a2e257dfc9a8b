"""Choosing tokens where their logits lie, in such a way that no other row can change a row's rounding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...model.devices import send

_GREEDY_BELOW = 1e-5
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity; this is the figure that OpenAI reports.
_STRETCH = 512  # A running sum is slow, so a draw finds its stretch of tokens first, and sums only that.
_LOGITS_AT_ONCE = 20 << 20  # Bounds the memory of drawing on a device.


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    alternatives: int = 0
    """How many of the likeliest tokens to report beside the one chosen."""

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW


@dataclass(frozen=True)
class Token:
    id: int
    logprob: float
    alternatives: tuple["Token", ...] = ()


@dataclass(frozen=True)
class Draw:
    """A token to choose: the one that `uniform`, a number in [0, 1), stands for."""

    logits: Tensor
    sampling: SamplingParams
    uniform: float
    given: int | None = None
    """The token, if it is known already and only its logprob is wanted."""


def draw_tokens(draws: Sequence[Draw]) -> list[Token | None]:
    """The token of each draw, or None where its logits are not numbers."""
    return draw_on_host(draws) if all(draw.logits.is_cpu for draw in draws) else draw_on_device(draws)


def draw_on_host(draws: Sequence[Draw]) -> list[Token | None]:
    """One row at a time, while it is in the processor's cache."""
    tokens: list[Token | None] = []
    last = None
    for draw in draws:
        try:
            if last is None or draw.logits is not last.logits or draw.sampling != last.sampling:
                distribution, last = Distribution(draw.logits, draw.sampling), draw
            given = draw.given
            tokens.append(distribution.draw(draw.uniform) if given is None else distribution.token(given))
        except FloatingPointError:
            tokens.append(None)
    return tokens


class Distribution:
    """The next token's distribution. Its logprobs are after temperature, and before top-k and top-p."""

    def __init__(self, logits: Tensor, sampling: SamplingParams) -> None:
        """Raises `FloatingPointError` if the logits are not numbers."""
        logits = logits.float()
        if not sampling.is_greedy and sampling.temperature != 1:
            logits = logits / sampling.temperature
        probabilities = logits.softmax(0)
        self._logits, self._kept = logits.numpy(), probabilities.numpy()
        peak = self._kept.argmax()
        if math.isnan(self._kept[peak]):  # One bad logit spreads to every probability.
            raise FloatingPointError
        self._normaliser = float(self._logits[peak]) - math.log(self._kept[peak])
        top_k = 1 if sampling.is_greedy else sampling.top_k
        self._ids = _candidates(logits, probabilities, top_k, sampling.top_p)
        if self._ids is not None:
            self._kept = probabilities[self._ids].numpy()
        stretches = np.add.reduceat(self._kept, np.arange(0, len(self._kept), _STRETCH))
        self._cumulative = stretches.cumsum(dtype=np.float64)
        likeliest = logits.topk(sampling.alternatives).indices.tolist() if sampling.alternatives else ()
        self._alternatives = tuple(Token(token, self._logprob(token)) for token in likeliest)

    def draw(self, uniform: float) -> Token:
        """The token that a number in [0, 1) stands for."""
        # Searching for a point in (0, total] never lands on a token of no probability.
        point = (1 - uniform) * self._cumulative[-1]
        stretch = int(self._cumulative.searchsorted(point))
        low, high = self._cumulative[stretch - 1] if stretch else 0.0, self._cumulative[stretch]
        within = self._kept[stretch * _STRETCH :][:_STRETCH].cumsum(dtype=np.float64)
        index = stretch * _STRETCH + int(within.searchsorted((point - low) / (high - low) * within[-1]))
        return self.token(index if self._ids is None else int(self._ids[index]))

    def token(self, token: int) -> Token:
        return Token(token, self._logprob(token), self._alternatives)

    def _logprob(self, token: int) -> float:
        # Rounded to float32, in which the trainer reads it.
        logprob = min(float(self._logits[token]) - self._normaliser, 0.0)
        return float(np.float32(max(logprob, _LOWEST_LOGPROB)))


def _candidates(logits: Tensor, probabilities: Tensor, top_k: int | None, top_p: float) -> Tensor | None:
    """The tokens that top-k and then top-p leave, or None for all."""
    if top_k == 1:
        return torch.tensor([logits.numpy().argmax()])  # Many times as fast as torch's.
    if top_k is None and top_p == 1:
        return None
    ids = logits.topk(min(top_k or len(logits), len(logits))).indices
    cumulative = probabilities[ids].cumsum(0, dtype=torch.float64)
    return ids[: int((cumulative < top_p * cumulative[-1]).sum()) + 1]


def draw_on_device(draws: Sequence[Draw]) -> list[Token | None]:
    """Many rows at a time, in a number of calls that does not grow with theirs."""
    tokens: dict[int, Token | None] = {}
    most = max(1, _LOGITS_AT_ONCE // len(draws[0].logits))
    for ranked in (False, True):
        places = [place for place, draw in enumerate(draws) if _is_truncated(draw.sampling) == ranked]
        for part in (places[start : start + most] for start in range(0, len(places), most)):
            rows = _draw_rows([draws[place] for place in part], ranked).tolist()
            for place, row in zip(part, rows, strict=True):
                tokens[place] = _read_row(row, draws[place].sampling.alternatives)
    return [tokens[place] for place in range(len(draws))]


def _is_truncated(sampling: SamplingParams) -> bool:
    is_single = sampling.is_greedy or sampling.top_k == 1
    return not is_single and (sampling.top_k is not None or sampling.top_p < 1)


def _draw_rows(draws: Sequence[Draw], ranked: bool) -> Tensor:
    """For each draw, the id and logprob of its token and then of the likeliest: [draw, token, 2].

    Probabilities are added as integers, whose sum is the same in whatever order a kernel takes them.
    """
    scores = torch.stack([draw.logits for draw in draws]).float()
    size = scores.shape[1]
    settings = torch.tensor([_settings(draw, size) for draw in draws], dtype=torch.float64)
    temperature, top_k, top_p, share = send(settings, scores.device)[:, :, None].unbind(1)
    peak, best = scores.max(1, keepdim=True)
    scores.sub_(peak).div_(temperature.float())
    alternatives = max(draw.sampling.alternatives for draw in draws)
    ordered, ids = scores, best
    if ranked or alternatives:
        ordered, ids = scores.sort(descending=True, stable=True)  # Unlike `topk`, it breaks ties in one way.
    unit = 2.0 ** (62 - size.bit_length())
    cumulative = (ordered if ranked else scores).exp().mul_(unit).long().cumsum_(1)

    def reach(fraction: Tensor, total: Tensor) -> Tensor:
        """The first place whose sum is this fraction of `total`. It is never one of no probability."""
        point = (fraction * total).ceil().long().clamp(min=1).minimum(total)
        return torch.searchsorted(cumulative, point).clamp(max=size - 1)

    if ranked:
        kept = cumulative.gather(1, reach(top_p, cumulative.gather(1, top_k.long() - 1)))
        chosen = ids.gather(1, reach(share, kept))
    else:
        chosen = torch.where(top_k == 1, best, reach(share, cumulative[:, -1:]))
    if any(draw.given is not None for draw in draws):
        given = send(
            torch.tensor([[-1 if each.given is None else each.given] for each in draws]), scores.device
        )
        chosen = torch.where(given < 0, chosen, given)
    tokens = torch.cat([chosen, ids[:, :alternatives]], dim=1)
    logprobs = scores.gather(1, tokens) - (cumulative[:, -1:].double() / unit).log()
    logprobs = torch.where(peak.isfinite(), logprobs.clamp(_LOWEST_LOGPROB, 0).float(), math.nan)
    return torch.stack([tokens.double(), logprobs.double()], dim=2)


def _settings(draw: Draw, vocabulary: int) -> tuple[float, ...]:
    sampling = draw.sampling
    if sampling.is_greedy:
        return 1, 1, 1, 1
    top_k = min(sampling.top_k or vocabulary, vocabulary)
    return sampling.temperature, top_k, sampling.top_p, 1 - draw.uniform


def _read_row(row: list[list[float]], alternatives: int) -> Token | None:
    (token, logprob), *likeliest = row[: 1 + alternatives]
    if math.isnan(logprob):
        return None
    return Token(int(token), logprob, tuple(Token(int(other), its) for other, its in likeliest))
