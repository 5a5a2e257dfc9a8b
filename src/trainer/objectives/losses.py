"""The built-in policy losses, written as a user's own would be: copy one to a file, and change it.

A call holds the trained tokens of one rollout, and returns a loss for each of them.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

Result = tuple[Tensor, dict[str, Tensor]]

# Far beyond any clip, and small enough that a clipped token's gradient is 0, not 0 times infinity.
MAX_LOG_RATIO = 20.0


def ratio(logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor, clip_ratio: float) -> Result:
    ratios = (logprobs.detach() - sampler_logprobs).exp()
    return -ratios.clamp(max=clip_ratio) * advantages * logprobs, {"clip_share": ratios > clip_ratio}


def clip(
    logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor, epsilon_low: float, epsilon_high: float
) -> Result:
    ratios = (logprobs - sampler_logprobs).clamp(max=MAX_LOG_RATIO).exp()
    free, bounded = ratios * advantages, ratios.clamp(1 - epsilon_low, 1 + epsilon_high) * advantages
    return -torch.where(bounded < free, bounded, free), {"clip_share": bounded < free}


def gspo(
    logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor, epsilon_low: float, epsilon_high: float
) -> Result:
    # The rollout's ratio in value and the token's own in gradient, so that each token keeps its advantage.
    log_ratios = (logprobs.detach() - sampler_logprobs).mean() + (logprobs - logprobs.detach())
    return clip(log_ratios, torch.zeros_like(log_ratios), advantages, epsilon_low, epsilon_high)


def dppo(
    logprobs: Tensor,
    sampler_logprobs: Tensor,
    advantages: Tensor,
    delta_low: float,
    delta_high: float,
    mismatch_coef: float,
) -> Result:
    log_ratios, moves = logprobs - sampler_logprobs, logprobs.exp() - sampler_logprobs.exp()
    masked = ((advantages > 0) & (moves > delta_high)) | ((advantages < 0) & (moves < -delta_low))
    gains = torch.where(masked, 0.0, advantages) * log_ratios.clamp(max=MAX_LOG_RATIO).exp()
    return mismatch_coef * log_ratios.square() - gains, {"clip_share": masked}


def sapo(
    logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor, tau_positive: float, tau_negative: float
) -> Tensor:
    ratios = (logprobs - sampler_logprobs).clamp(max=MAX_LOG_RATIO).exp()
    taus = torch.where(advantages > 0, tau_positive, tau_negative)
    return -advantages * (4 / taus) * torch.sigmoid(taus * (ratios - 1))


LOSSES: Mapping[str, Callable[..., Any]] = {each.__name__: each for each in (ratio, clip, gspo, dppo, sapo)}
