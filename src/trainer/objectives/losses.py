"""The policy losses, as functions from one record to a value for each token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..config import LossConfig

# Far beyond any clip, and small enough that a clipped token's gradient is 0, not 0 times infinity.
MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class LossInputs:
    """One value for each trainable token of a pass."""

    logprobs: Tensor
    entropies: Tensor
    sampler_logprobs: Tensor
    advantages: Tensor
    rollout_log_ratios: Tensor | None = None
    """The mean of log(trainer / sampler) over the token's whole rollout, for gspo."""
    reference_logprobs: Tensor | None = None


@dataclass(frozen=True)
class TokenLosses:
    losses: Tensor
    metrics: dict[str, Tensor]
    """Also by token. The step reports their means."""


def token_losses(config: LossConfig, tokens: LossInputs) -> TokenLosses:
    losses, clipped = _policy_losses(config, tokens)
    log_ratios = tokens.logprobs.detach() - tokens.sampler_logprobs
    metrics = {
        "entropy": tokens.entropies.detach(),
        "mismatch_kl": kl_estimate(log_ratios.clamp(max=MAX_LOG_RATIO)),
        "clip_share": clipped.float(),
    }
    if tokens.reference_logprobs is not None:
        kl = kl_estimate(tokens.reference_logprobs - tokens.logprobs)
        losses = losses + config.kl_coef * kl
        metrics["kl"] = kl.detach()
    if config.entropy_coef:
        losses = losses - config.entropy_coef * tokens.entropies
    return TokenLosses(losses, metrics)


def divisor(config: LossConfig, *, own_tokens: int, step_tokens: int, step_rollouts: int) -> int:
    """What a rollout's summed token losses are divided by, so that the step's loss is a plain sum."""
    if config.norm_type in (None, "token"):
        return step_tokens
    return step_rollouts * (config.norm_length or own_tokens)


def _policy_losses(config: LossConfig, tokens: LossInputs) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether the cap or the clip changed it."""
    log_ratios = tokens.logprobs - tokens.sampler_logprobs
    if config.type == "gspo":
        assert tokens.rollout_log_ratios is not None
        # The rollout's ratio in value, the token's own in gradient. Summed over a rollout, that is the
        # gradient of the rollout's ratio, even if its tokens lie in several passes.
        log_ratios = tokens.rollout_log_ratios + (tokens.logprobs - tokens.logprobs.detach())
    ratios = log_ratios.clamp(max=MAX_LOG_RATIO).exp()
    if config.type == "ratio":
        weights = ratios.detach().clamp(max=config.clip_ratio)
        return -weights * tokens.advantages * tokens.logprobs, ratios > config.clip_ratio
    free = ratios * tokens.advantages
    bounded = ratios.clamp(1 - config.epsilon_low, 1 + config.epsilon_high) * tokens.advantages
    clipped = bounded < free
    return -torch.where(clipped, bounded, free), clipped


def kl_estimate(log_ratios: Tensor) -> Tensor:
    return torch.expm1(log_ratios) - log_ratios
