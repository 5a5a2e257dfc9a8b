"""The experts' kernels against transformers' plain loop in float64, and in another batch."""

import copy

import pytest
import torch

from rl.model.experts import find_experts
from rl.model.loading import load_model
from rl.server.engine.cuda import experts as kernels
from tests.server.engine.cuda.test_model import ORDERS, SMALL, has_kernels
from tests.server.engine.test_engine import assert_matches_forward_pass, sample, start
from tests.support.architectures import build_family

pytestmark = [pytest.mark.any_device, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("qwen3_moe", torch.float32), ("gpt_oss", torch.bfloat16), ("nemotron_h", torch.bfloat16)],
    ids=str,
)
@torch.no_grad()
def test_experts_are_right_and_the_same_in_any_crowd(tmp_path, monkeypatch, device, name, dtype):
    monkeypatch.setattr(kernels, "_GROUPING_STEP", 64)
    experts = find_experts(load_model(build_family(tmp_path, name), device, dtype))[0]
    plain, generator = copy.deepcopy(experts.module).double(), torch.Generator().manual_seed(0)
    plain.config._experts_implementation = "eager"
    states, shares = torch.randn(70, 32, generator=generator), torch.rand(70, 2, generator=generator)
    # Expert 2 fills more than a tile, and the first and the last get no token.
    chosen = torch.tensor([[2, (1, 3, 4)[row % 3]][:: -1 if row % 2 else 1] for row in range(70)])
    inputs = states.to(device, dtype), chosen.to(device), shares.to(device)
    together, expected = kernels.mix(experts, *inputs), plain(inputs[0].double(), *inputs[1:])
    assert (together - expected).norm() / expected.norm() < (1e-6 if dtype == torch.float32 else 1e-2)
    for count in (1, 17):
        assert torch.equal(kernels.mix(experts, *(each[-count:] for each in inputs)), together[-count:])


@pytest.mark.parametrize("is_normalised", [True, False])
@torch.no_grad()
def test_the_routing_kernel_chooses_and_weighs_as_the_stock_router(tmp_path, device, is_normalised):
    sizes = {"n_group": 1, "n_routed_experts": 11, "num_experts_per_tok": 3, "norm_topk_prob": is_normalised}
    model = load_model(build_family(tmp_path, "glm4_moe", **sizes), device)
    (router,) = find_experts(model)[0].routers
    states = torch.randn(19, 32, generator=torch.Generator().manual_seed(0)).to(device)

    def by_expert():
        logits, shares, chosen = router(states)
        return torch.zeros_like(logits).scatter(1, chosen, shares)

    expected = by_expert()
    kernels.use_expert_kernels(model)
    torch.testing.assert_close(by_expert(), expected)
    assert router(states * torch.nan)[2].tolist() == 19 * [router.e_score_correction_bias.topk(3)[1].tolist()]


@pytest.mark.parametrize("name", ["gpt_oss", "glm4_moe"])
def test_an_expert_model_is_captured_and_outlasts_an_update(tmp_path, name):
    layers = {
        "gpt_oss": {"layer_types": ["sliding_attention"]},
        "glm4_moe": {"first_k_dense_replace": 0, "n_group": 1},
    }[name]
    old, new = (
        build_family(tmp_path / str(seed), name, seed, num_hidden_layers=1, **layers) for seed in (0, 1)
    )
    with start(old, **SMALL) as engine:
        assert has_kernels(engine)
        engine.update_weights(new, "1").result(60)
        assert_matches_forward_pass(new, ORDERS, sample(engine, ORDERS))
