import math
from dataclasses import replace

import pytest
import torch

from rl.trainer.config import ClipLossConfig, GSPOLossConfig, RatioLossConfig
from rl.trainer.objectives.policy_gradient import LossInputs, divisor, token_losses


def tokens(ratios, advantages):
    """Tokens to which the policy gives a logprob of -2."""
    logprobs = torch.full((len(ratios),), -2.0, requires_grad=True)
    sampler = -2 - torch.tensor(ratios, dtype=torch.float64).log().float()
    return LossInputs(logprobs, torch.full_like(sampler, 3.0), sampler, torch.tensor(advantages))


def check(config, inputs, *, losses, gradient):
    result = token_losses(config, inputs)
    result.losses.sum().backward()
    assert result.losses.tolist() == pytest.approx(losses, abs=1e-5)
    assert inputs.logprobs.grad.tolist() == pytest.approx(gradient, abs=1e-5)
    return {name: values.tolist() for name, values in result.metrics.items()}


def test_the_importance_weight_is_capped_and_carries_no_gradient():
    inputs = tokens([0.5, 1, 10], [2.0, -1.0, 0.5])
    metrics = check(RatioLossConfig(), inputs, losses=[2, -2, 4], gradient=[-1, 1, -2])
    assert metrics["clip_share"] == [0, 0, 1]
    assert metrics["mismatch_kl"] == pytest.approx([math.log(2) - 0.5, 0, 9 - math.log(10)], abs=1e-5)


def test_the_clip_stops_only_moves_in_the_direction_of_the_advantage():
    inputs = tokens([1.1, 2, 2, 0.5, 0.5], [1.0, 1.0, -1.0, 1.0, -1.0])
    config = ClipLossConfig(epsilon_low=0.1, epsilon_high=0.3)
    metrics = check(config, inputs, losses=[-1.1, -1.3, 2, -0.5, 0.9], gradient=[-1.1, 0, 2, -0.5, 0])
    assert metrics["clip_share"] == [0, 1, 0, 0, 1]


def test_gspo_clips_the_rollouts_ratio_and_not_the_tokens():
    # The geometric means are 1.1 and 2.
    inputs = tokens([12.1, 0.1, 1, 4], [1.0, 1.0, 1.0, 1.0])
    inputs = replace(inputs, rollout_log_ratios=torch.tensor([1.1, 1.1, 2, 2]).log())
    check(GSPOLossConfig(), inputs, losses=[-1.1, -1.1, -1.2, -1.2], gradient=[-1.1, -1.1, 0, 0])


@pytest.mark.parametrize(
    ("config", "loss", "slope"), [(ClipLossConfig(), -1.2, 0), (RatioLossConfig(), 8, -4)]
)
def test_a_ratio_beyond_float32_is_clipped_like_any_other(config, loss, slope):
    check(config, tokens([1e60], [1.0]), losses=[loss], gradient=[slope])


def test_the_kl_penalty_and_the_entropy_bonus_are_added_to_each_token():
    inputs = replace(tokens([1, 1], [0.0, 0.0]), reference_logprobs=torch.tensor([-2.0, -1.0]))
    config, kl = RatioLossConfig(kl_coef=0.5, entropy_coef=0.1), math.e - 2
    metrics = check(config, inputs, losses=[-0.3, 0.5 * kl - 0.3], gradient=[0, 0.5 * (1 - math.e)])
    assert metrics["kl"] == pytest.approx([0, kl])


@pytest.mark.parametrize(
    ("keys", "expected"),
    [({}, 100), ({"norm_type": "sequence"}, 28), ({"norm_type": "constant", "norm_length": 64}, 256)],
)
def test_normalisers(keys, expected):
    assert divisor(RatioLossConfig(**keys), own_tokens=7, step_tokens=100, step_rollouts=4) == expected
