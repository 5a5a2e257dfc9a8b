"""The embedded server at a real model's size, where a GPU has many kernels to choose from."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from rl.server.config import InferenceConfig
from rl.server.engine import startup
from rl.server.engine.generation import SequenceRequest
from rl.server.engine.runner import Context
from rl.server.engine.sampling import SamplingParams
from tests.server.engine.test_engine import crowd, prompt, sample, sample_cold_and_alone, start
from tests.support.models import build_wide_model

pytestmark = pytest.mark.gpu

MODELS = {
    "SmolLM2-135M": {"num_hidden_layers": 30, "vocab_size": 49152},
    "two layers of Qwen3-1.7B": {
        "architecture": "qwen3",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "initializer_range": 0.02,
    },
    "two layers of Gemma 2": {
        "architecture": "gemma2",
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window": 1000,
    },
    "heads of 96": {"num_attention_heads": 6, "num_key_value_heads": 6},
}
both_precisions = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def path_of(engine):
    return type(engine.model.runner._model).__name__


@both_precisions
@pytest.mark.parametrize("path_taken", ["GraphModel", "BlockModel"])
@pytest.mark.parametrize("name", MODELS)
def test_it_is_the_same_alone_or_crowded_and_cold_or_warm(tmp_path, monkeypatch, name, path_taken, dtype):
    monkeypatch.setattr(startup, "_suits_kernels", lambda device: path_taken == "GraphModel")
    path = build_wide_model(tmp_path, **MODELS[name])
    # Torch's softmax changes its kernel with the length of a row, and the longest prompt fills a pass.
    orders = [
        *crowd(),
        *(SequenceRequest(prompt(length, 99), length, 3, SamplingParams()) for length in (1023, 1100, 2300)),
    ]
    with start(path, dtype=dtype) as engine:
        assert path_of(engine) == path_taken
        crowded = sample(engine, orders)
        assert sample(engine, orders[::-1])[::-1] == crowded
        assert sample_cold_and_alone(engine, path, orders[::2]) == crowded[::2]


@both_precisions
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_graphs_that_were_captured_before_an_update_compute_with_the_new_weights(tmp_path, name, dtype):
    old, new = (build_wide_model(tmp_path / str(seed), seed=seed, **MODELS[name]) for seed in (0, 1))
    order = SequenceRequest(prompt(2300), 0, 64)
    with start(old, dtype=dtype) as engine:
        sample(engine, [order])
        graphs = engine.model.runner._store.graphs
        (tokens,) = sample_cold_and_alone(engine, new, [order])
        assert engine.model.runner._store.graphs is graphs
    ids = [token.id for token in tokens]

    def plainly(dtype):
        model = AutoModelForCausalLM.from_pretrained(new, attn_implementation="eager", dtype=dtype).cuda()
        logits = model(torch.tensor([[*order.prompt, *ids[:-1]]], device="cuda")).logits[0, -len(ids) :]
        return logits.float().log_softmax(1)[range(len(ids)), ids].cpu()

    exact = plainly(torch.float32)
    allowed = 1e-3 + 2 * (plainly(getattr(torch, dtype)) - exact).abs().mean()
    assert (torch.tensor([token.logprob for token in tokens]) - exact).abs().mean() < allowed


@torch.inference_mode()
def test_a_decoding_pass_is_one_replay_for_which_the_host_does_not_wait(tmp_path, monkeypatch):
    runner = startup.load_runner(build_wide_model(tmp_path), InferenceConfig(), None).runner
    contexts = [Context([token]) for token in range(32)]
    runner.predict(contexts)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    monkeypatch.setattr(runner._model, "_forward", None)
    for context in contexts:
        context.tokens.append(7)
    torch.cuda.set_sync_debug_mode("error")
    try:
        predictions = runner.predict(contexts)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(replays) == 1
    assert [each.logits.is_cuda for each in predictions] == [True] * 32


def test_sleep_gives_back_the_cache_and_the_graphs(tmp_path):
    path = build_wide_model(tmp_path)
    with start(path, cache_gb=1) as engine:
        before = sample_cold_and_alone(engine, path, crowd()[:2])
        held = torch.cuda.memory_reserved()
        engine.sleep().result(60)
        assert torch.cuda.memory_reserved() <= held - 0.9 * 2**30
        assert sample(engine, crowd()[:2]) == before
