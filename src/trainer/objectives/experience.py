"""PPO's view of a batch before it trains on it: token rewards, values, and advantages by GAE."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...core.records import Sample
from ...model.heads import ValueHead
from ..batching.passes import Passes, read_batch, results_by_piece
from ..batching.segments import Piece
from ..config import PPOConfig
from ..trlx import PPORLElement
from .losses import MAX_LOG_RATIO, kl_estimate

_MAX_IMPORTANCE = 4.0


@dataclass(frozen=True)
class Experience:
    elements: list[PPORLElement]
    """One for each piece."""
    metrics: dict[str, float]
    computed_tokens: int


@dataclass(frozen=True)
class _Episode:
    """A value for each action of a rollout, by the weights at the step's start."""

    logprobs: Tensor
    values: Tensor
    over_reference: Tensor
    """The logprob less the starting model's."""
    over_sampler: Tensor


def generalised_advantages(rewards: Tensor, values: Tensor, *, gamma: float, lam: float) -> Tensor:
    """GAE over one episode's actions. Nothing follows the last."""
    next_values = torch.cat([values[1:], values.new_zeros(1)])
    advantages, later = [], 0.0
    for surprise in reversed((rewards + gamma * next_values - values).tolist()):
        later = surprise + gamma * lam * later
        advantages.append(later)
    return torch.tensor(advantages[::-1], dtype=values.dtype)


def whiten(values: Tensor) -> Tensor:
    variance = values.var() if len(values) > 1 else values.new_zeros(())
    return (values - values.mean()) * torch.rsqrt(variance + 1e-8)


@torch.no_grad()
def make_experience(
    config: PPOConfig,
    kl_coef: float,
    passes: Passes,
    head: ValueHead,
    samples: Sequence[Sample],
    cancelled: threading.Event,
) -> Experience:
    pieces = passes.pieces(samples)
    if not pieces:
        return Experience([], {}, 0)
    episodes, computed = _assess(passes, head, pieces, cancelled)
    rewards, advantages = [], []
    for rollout, episode in episodes.items():
        earned = -kl_coef * episode.over_reference
        earned[-1] += samples[rollout].rollout.reward or 0.0
        rewards.append(earned)
        advantages.append(generalised_advantages(earned, episode.values, gamma=config.gamma, lam=config.lam))
    step = _Episode(*map(torch.cat, zip(*(vars(each).values() for each in episodes.values()), strict=True)))
    over_sampler = step.over_sampler.clamp(max=MAX_LOG_RATIO)
    columns = {
        "logprobs": step.logprobs,
        "values": step.values,
        "rewards": torch.cat(rewards),
        # The clip is around the step's first weights. This corrects for a sampler that had older ones, or
        # that saw more than a window.
        "advantages": whiten(torch.cat(advantages)) * over_sampler.exp().clamp(max=_MAX_IMPORTANCE),
        "returns": torch.cat(advantages) + step.values,
    }
    metrics = {"mismatch_kl": kl_estimate(over_sampler).mean().item()}
    if passes.reference is not None:
        kl = kl_estimate((-step.over_reference).clamp(max=MAX_LOG_RATIO))
        metrics |= {"kl": kl.mean().item(), "kl/rollout": kl.sum().item() / len(episodes), "kl/coef": kl_coef}
    elements, start = [], 0
    for piece in pieces:
        own = slice(start, start := start + len(piece.positions))
        elements.append(_element(piece, {name: column[own] for name, column in columns.items()}))
    return Experience(elements, metrics, computed)


def _assess(
    passes: Passes, head: ValueHead, pieces: Sequence[Piece], cancelled: threading.Event
) -> tuple[dict[int, _Episode], int]:
    """Each rollout's pieces joined again, in the rollouts' order; and the tokens that took this rank."""
    own: list[tuple[int, int, list[list[float]]]] = []
    computed = 0
    for batch in passes.over(pieces, cancelled):
        reference = passes.reference_logprobs(batch)
        reading = read_batch(passes.policy, batch)
        logprobs = passes.policy.head.score(reading.states, reading.targets).logprobs
        columns = [
            logprobs,
            reading.by_token(head(reading.states)),
            logprobs - (logprobs if reference is None else reference),
            logprobs - passes.sampler_logprobs(batch),
        ]
        for piece, part in results_by_piece(batch, torch.stack(columns, dim=1)):
            own.append((piece.rollout, piece.first_action, part.tolist()))
        computed += 0 if batch.is_filler else batch.layout.input_ids.numel()
    found: defaultdict[int, dict[int, Tensor]] = defaultdict(dict)
    for rollout, first_action, rows in passes.pooled(own):
        found[rollout][first_action] = torch.tensor(rows, dtype=torch.float32)
    return {
        rollout: _Episode(*torch.cat([parts[first] for first in sorted(parts)]).T)
        for rollout, parts in sorted(found.items())
    }, computed


def _element(piece: Piece, by_action: dict[str, Tensor]) -> PPORLElement:
    response = slice(piece.positions[0], piece.positions[-1] + 1)
    mask = torch.tensor(piece.trace.trainable[response])
    spread = {name: torch.zeros(len(mask)).masked_scatter(mask, values) for name, values in by_action.items()}
    return PPORLElement(
        query_tensor=torch.tensor(piece.trace.token_ids[: response.start]),
        response_tensor=torch.tensor(piece.trace.token_ids[response]),
        action_mask=mask,
        temperature=piece.temperature,
        **spread,
    )
