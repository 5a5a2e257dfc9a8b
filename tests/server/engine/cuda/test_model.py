"""Real tiny models through the whole GPU path. The interpreter is slow, so the sequences are short."""

import logging
import sys

import pytest
import torch

from rl.model.loading import load_model
from rl.model.weights import write_weights
from rl.server.engine.batched import BatchedRunner
from rl.server.engine.cuda import attention, layers
from rl.server.engine.cuda.model import GraphModel
from rl.server.engine.generation import SequenceRequest
from rl.server.engine.sampling import SamplingParams
from tests.server.engine.forward.test_steering import steered_model
from tests.server.engine.test_engine import (
    assert_matches_forward_pass,
    build,
    prompt,
    sample,
    sample_cold_and_alone,
    start,
)
from tests.server.engine.test_precision import write_adapter
from tests.support.models import build_model

# A token of the check at the start reads unwritten memory, over which numpy warns.
pytestmark = [pytest.mark.any_device, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

SMALL = {"max_sequences": 16, "max_model_len": 128, "dtype": "float32"}
ORDERS = [SequenceRequest(prompt(3), seed, 3, SamplingParams(0.7)) for seed in (0, 1)]


def has_kernels(engine):
    return isinstance(engine.model.runner._model, GraphModel)


@pytest.mark.parametrize("name", ["qwen3", "gpt2", "soft caps"])
def test_logprobs_match_a_plain_forward_pass_before_and_after_an_update(tmp_path, name):
    old, new = build(tmp_path / "old", name), build(tmp_path / "new", name, seed=1)
    orders = [*ORDERS, SequenceRequest(prompt(10), 2, 2)]
    with start(old, **SMALL) as engine:
        assert has_kernels(engine)
        assert_matches_forward_pass(old, orders, sample(engine, orders))
        graphs = engine.model.runner._store.graphs
        engine.update_weights(new, "1").result(60)
        assert_matches_forward_pass(new, orders, sample(engine, orders))
        assert engine.model.runner._store.graphs is graphs


def test_a_result_is_the_same_alone_or_crowded_and_after_a_sleep(tmp_path):
    path = build(tmp_path, "llama")
    orders = [
        SequenceRequest(prompt(63), 0, 3),
        SequenceRequest(prompt(5) + prompt(2, seed=1), 1, 2, SamplingParams(top_p=0.9, alternatives=2)),
        *ORDERS,
    ]
    with start(path, **SMALL) as engine:
        assert has_kernels(engine)
        crowded = sample(engine, orders)
        assert_matches_forward_pass(path, orders, crowded)
        assert sample_cold_and_alone(engine, path, orders[1:3]) == crowded[1:3]
        engine.sleep().result(60)
        assert engine.model.runner._store.graphs is None
        assert sample(engine, orders[:1]) == crowded[:1]


def test_an_adapter_is_updated_in_place_and_one_of_another_rank_is_captured_anew(tmp_path):
    base, graphs = build(tmp_path / "base", "llama", num_hidden_layers=1), []
    adapters = [write_adapter(base, tmp_path / f"{n}", 0.1 * n, rank) for n, rank in [(1, 4), (2, 4), (3, 2)]]
    with start(base, **SMALL) as engine:
        assert has_kernels(engine)
        for folder in [*adapters, base]:
            write_weights(load_model(folder, "cpu"), tmp_path / "merged")
            found = sample_cold_and_alone(engine, folder, ORDERS[:1])
            assert_matches_forward_pass(tmp_path / "merged", ORDERS[:1], found)
            graphs.append(engine.model.runner._store.graphs)
    assert graphs[0] is graphs[1] is not graphs[2] is not graphs[3]


@torch.no_grad()
def test_bfloat16_with_an_adapter_is_close_to_float32_and_blind_to_the_batch(tmp_path):
    path = write_adapter(build(tmp_path / "base", "qwen3", initializer_range=0.1), tmp_path / "adapter", 0.1)
    orders = [SequenceRequest(prompt(length, length), 0, 3) for length in (2, 20)]
    with start(path, **{**SMALL, "dtype": "bfloat16"}) as engine:
        assert has_kernels(engine) and engine.model.dtype == torch.bfloat16
        results = sample(engine, orders)
        assert sample_cold_and_alone(engine, path, orders[:1]) == results[:1]

    def gap(model):
        ids = [token.id for token in results[1]]
        exact = model(torch.tensor([[*orders[1].prompt, *ids[:-1]]])).logits[0, -3:].log_softmax(1)
        return (exact[range(3), ids] - torch.tensor([token.logprob for token in results[1]])).abs().mean()

    assert 1e-5 < gap(load_model(path, "cpu")) < 0.03 < gap(load_model(tmp_path / "base", "cpu"))


def test_steering_comes_and_goes_with_the_weights(tmp_path):
    steered_model(tmp_path)
    base, steered, orders = tmp_path / "base", tmp_path / "steered", ORDERS[:1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rl.server.engine.startup._suits_kernels", lambda device: False)
        with start(steered, **SMALL) as engine:
            (expected,) = sample(engine, orders)
    with start(base, **SMALL) as engine:
        assert has_kernels(engine)
        plain = sample(engine, orders)
        (found,) = sample_cold_and_alone(engine, steered, orders)
        assert [token.id for token in found] == [token.id for token in expected]
        assert [token.logprob for token in found] == pytest.approx([t.logprob for t in expected], abs=1e-4)
        assert sample_cold_and_alone(engine, base, orders) == plain != [found]


def break_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    for name in [name for name in sys.modules if name.startswith("rl.server.engine.cuda.")]:
        monkeypatch.delitem(sys.modules, name)


def spoil_products(change):
    def spoil(monkeypatch):
        multiply = layers.multiply
        monkeypatch.setattr(layers, "multiply", lambda *args: change(multiply(*args)))

    return spoil


def spoil_tables(monkeypatch):
    """Only a sequence that is longer than a block can show this."""
    pack = attention.pack
    monkeypatch.setattr(attention, "pack", lambda *args: torch.cat([pack(*args)[:-1], torch.tensor([0])]))


FAULTS = {
    "differs from plain attention": spoil_tables,
    "triton": break_triton,
    "differ from a plain forward pass": spoil_products(lambda output: output * 1.1),
    "size of the pass": spoil_products(lambda output: output * (1 + 1e-6 * (output.shape[1] > 16))),
    "waits for the device|synchroniz": spoil_products(
        lambda output: output + 0 * output.isnan().any().item()
    ),
}


@pytest.mark.parametrize("reason", FAULTS)
def test_the_server_says_why_the_kernels_failed_and_goes_on_without(tmp_path, monkeypatch, caplog, reason):
    path = build_model(tmp_path, num_hidden_layers=1, initializer_range=0.3)
    FAULTS[reason](monkeypatch)
    with caplog.at_level(logging.WARNING, "rl"), start(path, **SMALL) as engine:
        assert isinstance(engine.model.runner, BatchedRunner) and not has_kernels(engine)
        assert_matches_forward_pass(path, ORDERS, sample(engine, ORDERS))
    assert any(words in caplog.text for words in reason.split("|"))


def test_a_model_that_cannot_be_batched_is_sampled_plainly(tmp_path):
    path = build_model(tmp_path, "bloom")
    with start(path, **SMALL) as engine:
        assert not isinstance(engine.model.runner, BatchedRunner)
        assert_matches_forward_pass(path, ORDERS, sample(engine, ORDERS))
