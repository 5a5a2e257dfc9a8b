"""Expert models in the engine, beyond what tests/run/test_architectures.py shows of each family."""

from statistics import median

import pytest
import torch
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

from rl.server.engine.batched import BatchedRunner, BlockModel
from rl.server.engine.forward import experts
from tests.server.engine.test_engine import (
    assert_matches_forward_pass,
    crowd,
    sample,
    sample_cold_and_alone,
    start,
)
from tests.support.architectures import FAMILIES, build_family
from tests.support.models import build_model
from tests.support.samples import make_trainer


@pytest.mark.any_device
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "glm4_moe"])
def test_in_bfloat16_it_is_close_to_the_trainer_and_blind_to_the_batch(tmp_path, name):
    path, orders = build_family(tmp_path, name, initializer_range=0.1), crowd()[1::4]
    with start(path, dtype="bfloat16") as engine:
        assert isinstance(engine.model.runner, BatchedRunner)
        results = sample(engine, orders)
        engine.update_weights(path, "same").result(60)
        engine.sleep().result(60)
        assert sample_cold_and_alone(engine, path, orders[::2]) == results[::2]
    trainer, gaps = make_trainer(path, dtype="bfloat16"), []
    for order, tokens in zip(orders, results, strict=True):
        expected = trainer.rescore(order.prompt, [token.id for token in tokens], 1.0)
        gaps += [abs(token.logprob - each) for token, each in zip(tokens, expected, strict=True)]
    assert 0 < median(gaps) < 0.01


def test_results_are_invariant_on_two_threads_with_ragged_widths(tmp_path):
    """The shared expert has a gate of one column, whose sigmoid is no module."""
    sizes = {"moe_intermediate_size": 332, "num_experts": 10, "shared_expert_intermediate_size": 8}
    path = build_model(tmp_path, "qwen2_moe", **{**FAMILIES["qwen3_moe"][1], **sizes})
    try:
        with start(path, threads=2) as engine:
            assert isinstance(engine.model.runner, BatchedRunner)
            orders = crowd()[8::3]
            assert sample(engine, orders) == sample_cold_and_alone(engine, path, orders)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(("spoiled", "is_batched"), [(slice(3, 4), True), (slice(None), False)])
def test_the_start_tells_a_token_with_other_experts_from_wrong_experts(
    tmp_path, monkeypatch, spoiled, is_batched
):
    """In bfloat16, rounding does to the odd token what is done to the fourth here."""
    path, mix = build_family(tmp_path, "qwen3_moe", num_hidden_layers=1), experts._mix
    tokens = [(258 // 3 + 37 * index) % 258 for index in range(7)][spoiled]
    seen, run = [], BlockModel.run
    monkeypatch.setattr(BlockModel, "run", lambda *args: seen.append(args[2]) or run(*args))

    def rerouted(own, up, down, states, chosen, shares):
        shifts = torch.tensor([[node.token in tokens] for node in seen[-1]])
        return mix(own, up, down, states, (chosen + shifts) % 6, shares)

    monkeypatch.setattr(experts, "_mix", rerouted)
    with start(path, dtype="bfloat16") as engine:
        assert isinstance(engine.model.runner, BatchedRunner) == is_batched


def test_a_router_that_multiplies_in_a_way_of_its_own_is_sampled_plainly(tmp_path, monkeypatch):
    def forward(self, states):
        return None, *(states @ self.weight.T).softmax(-1).topk(2)

    monkeypatch.setattr(Qwen3MoeTopKRouter, "forward", forward)
    path, orders = build_family(tmp_path, "qwen3_moe"), crowd()[:2]
    with start(path) as engine:
        assert not isinstance(engine.model.runner, BatchedRunner)
        assert_matches_forward_pass(path, orders, sample(engine, orders))
