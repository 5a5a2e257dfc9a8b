import math

import pytest
import torch

from rl.trainer.config import ClipLossConfig, DPPOLossConfig, GSPOLossConfig, RatioLossConfig, SAPOLossConfig
from rl.trainer.objectives.loss_function import LossFunction
from rl.trainer.objectives.policy_gradient import divisor, with_penalties


def tokens(ratios, advantages):
    """Tokens to which the policy gives a logprob of -2."""
    logprobs = torch.full((len(ratios),), -2.0, requires_grad=True)
    sampler = -2 - torch.tensor(ratios, dtype=torch.float64).log().float()
    columns = {"sampler_logprobs": sampler, "advantages": torch.tensor(advantages)}
    return {"logprobs": logprobs, "entropies": torch.full_like(sampler, 3.0), **columns}


def check(config, inputs, *, losses, gradient):
    result = with_penalties(config, LossFunction(config)(inputs), inputs)
    result.losses.sum().backward()
    assert result.losses.tolist() == pytest.approx(losses, abs=1e-5)
    assert inputs["logprobs"].grad.tolist() == pytest.approx(gradient, abs=1e-5)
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
    check(GSPOLossConfig(), tokens([12.1, 0.1], [1.0, 1.0]), losses=[-1.1, -1.1], gradient=[-1.1, -1.1])
    check(GSPOLossConfig(), tokens([1, 4], [1.0, 1.0]), losses=[-1.2, -1.2], gradient=[0, 0])


def test_dppo_masks_by_how_far_the_probability_has_moved_in_the_direction_of_the_advantage():
    # The policy gives 0.135, and the sampler 0.034, 0.068 and 0.541.
    ratios, advantages, kept = [4, 4, 2, 0.25, 0.25], [1.0, -1.0, 1.0, 1.0, -1.0], [0, 1, 1, 1, 0]
    terms = [(keep * a * r, math.log(r)) for keep, a, r in zip(kept, advantages, ratios, strict=True)]
    metrics = check(
        DPPOLossConfig(delta_high=0.1),
        tokens(ratios, advantages),
        losses=[0.001 * log**2 - gain for gain, log in terms],
        gradient=[0.002 * log - gain for gain, log in terms],
    )
    assert metrics["clip_share"] == [1, 0, 0, 0, 1]


def test_sapo_has_the_plain_gradient_at_a_ratio_of_one_and_fades_beyond():
    gate = 1 / (1 + math.exp(-1.05 * 2))
    losses, gradient = [-2, 2 / 1.05, 4 / 1.05 * gate], [-1, 1, 3 * 4 * gate * (1 - gate)]
    check(SAPOLossConfig(), tokens([1, 1, 3], [1.0, -1.0, -1.0]), losses=losses, gradient=gradient)


@pytest.mark.parametrize(
    ("config", "loss", "slope"), [(ClipLossConfig(), -1.2, 0), (RatioLossConfig(), 8, -4)]
)
def test_a_ratio_beyond_float32_is_clipped_like_any_other(config, loss, slope):
    check(config, tokens([1e60], [1.0]), losses=[loss], gradient=[slope])


def test_the_kl_penalty_and_the_entropy_bonus_are_added_to_each_token():
    inputs = tokens([1, 1], [0.0, 0.0]) | {"reference_logprobs": torch.tensor([-2.0, -1.0])}
    config, kl = RatioLossConfig(kl_coef=0.5, entropy_coef=0.1), math.e - 2
    metrics = check(config, inputs, losses=[-0.3, 0.5 * kl - 0.3], gradient=[0, 0.5 * (1 - math.e)])
    assert metrics["kl"] == pytest.approx([0, kl])


@pytest.mark.parametrize(
    ("keys", "expected"),
    [({}, 100), ({"norm_type": "sequence"}, 28), ({"norm_type": "constant", "norm_length": 64}, 256)],
)
def test_normalisers(keys, expected):
    assert divisor(RatioLossConfig(**keys), own_tokens=7, step_tokens=100, step_rollouts=4) == expected
