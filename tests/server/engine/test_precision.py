"""The engine in bfloat16, and with an adapter beside its weights."""

import copy
import shutil
from functools import partial
from statistics import fmean

import pytest
import torch

from rl.core.config import ModelConfig
from rl.model.adapter_config import LoraConfig
from rl.model.adapters import Adapter
from rl.model.files.source import resolve_model
from rl.model.loading import load_model
from rl.model.tokenizer import ChatTokenizer
from rl.model.weights import write_weights
from rl.server.engine.batched import BatchedRunner, BlockModel
from rl.server.engine.forward import attention, layers
from rl.server.engine.forward.prefixes import Block, Node
from rl.server.engine.generation import SequenceRequest
from tests.server.engine.test_engine import (
    MODELS,
    assert_matches_forward_pass,
    build,
    crowd,
    prompt,
    sample,
    sample_cold_and_alone,
    start,
)
from tests.support.architectures import build_family
from tests.support.models import ARCHITECTURES, build_model
from tests.support.samples import relative_error


def write_adapter(base, folder, size, rank=4):
    source = resolve_model(ModelConfig(name=str(base)))
    adapter = Adapter(LoraConfig(rank=rank), source, torch.device("cpu"), seed=0)
    generator = torch.Generator().manual_seed(rank)
    for factors in adapter._layers.values():
        factors.up.data.normal_(0, size, generator=generator)
    adapter.snapshot()(folder)
    ChatTokenizer.load(base).save(folder)
    return folder


@pytest.mark.any_device
@pytest.mark.parametrize("name", MODELS)
def test_bfloat16_takes_float32s_path_and_is_close_to_it_and_blind_to_the_batch(tmp_path, name):
    path, orders = build(tmp_path, name, initializer_range=0.1), crowd()[1::2]
    with start(path, dtype="bfloat16") as engine:
        assert isinstance(engine.model.runner, BatchedRunner) == MODELS[name][2]
        assert (engine.model.dtype, engine.model.deterministic) == (torch.bfloat16, True)
        results = sample(engine, orders)
        assert results == sample_cold_and_alone(engine, path, orders)
    model, gaps = load_model(path, "cpu"), []
    for order, tokens in zip(orders, results, strict=True):
        ids = torch.tensor([[*order.prompt, *(token.id for token in tokens)]])
        exact = model(ids[:, : len(order.prompt)], use_cache=False).logits[0, -1].log_softmax(0)
        gaps.append(abs(tokens[0].logprob - exact[tokens[0].id].item()))
    assert 1e-5 < fmean(gaps) < 0.03


@pytest.fixture
def packed_bfloat16(monkeypatch):
    """Where oneDNN has no bfloat16, its float32 kernel stands in, with the result rounded."""
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return
    prepare, product = layers.PackedLinear._prepare, layers._product

    def widened_product(*args):
        return product(
            *(each.float() if torch.is_tensor(each) and not each.is_mkldnn else each for each in args)
        ).bfloat16()

    monkeypatch.setattr(layers, "_packable", {})
    monkeypatch.setattr(layers.PackedLinear, "_prepare", lambda self, weight: prepare(self, weight.float()))
    monkeypatch.setattr(layers, "_product", widened_product)


@pytest.mark.usefixtures("packed_bfloat16")
@pytest.mark.parametrize(
    ("name", "is_fused"),
    [("llama", True), ("qwen3", True), ("window", True), ("qwen3_moe", True), ("soft caps", False)],
)
def test_a_fused_layer_is_as_close_to_float32_as_the_stock_one(tmp_path, monkeypatch, name, is_fused):
    monkeypatch.setattr(layers, "_SLAB_OUTPUTS", 24)
    # Every token meets every expert, so that rounding cannot change a choice.
    builder = partial(build_family, num_experts=2) if name == "qwen3_moe" else build
    path, tokens = builder(tmp_path, name, initializer_range=0.15), prompt(40)
    exact = load_model(path, "cpu")
    for weight in exact.parameters():
        weight.data += 0.3 * torch.randn_like(weight) * (weight.ndim == 1)
    stock, model = (copy.deepcopy(exact).bfloat16().requires_grad_(False) for _ in range(2))
    engine = BlockModel(model)
    nodes = [Node(token, position, Block((0,))) for position, token in enumerate(tokens)]
    ours = engine.run(engine.new_store(1), nodes, [], range(len(nodes)))
    expected, theirs = (each(torch.tensor([tokens])).logits[0].float() for each in (exact, stock))
    assert ("forward" in vars(model.model.layers[0])) == is_fused
    assert relative_error(ours.float(), expected) < 1.3 * relative_error(theirs, expected) < 0.1


def test_a_feature_that_bfloat16_would_round_away_still_rules_batching_out(tmp_path, monkeypatch):
    path, attend = build(tmp_path, "llama"), attention._attend
    monkeypatch.setattr(attention, "_attend", lambda *args: attend(*args) * 1.005)
    with start(path, dtype="bfloat16") as engine:
        assert not isinstance(engine.model.runner, BatchedRunner)


@pytest.mark.usefixtures("packed_bfloat16")
def test_an_order_of_summing_that_depends_on_the_rows_is_noticed_in_bfloat16(monkeypatch):
    def multiply(self, rows, *_):
        weight = self._parts[0].to_dense().float()
        order = torch.arange(len(weight.T)).roll(7 if len(rows) < 5 else 0)
        return sum(rows.float()[:, [index]] * weight[:, index] for index in order).bfloat16()

    monkeypatch.setattr(layers.PackedLinear, "_multiply", multiply)
    assert not layers.PackedLinear(torch.nn.Linear(64, 16).bfloat16()).is_invariant()


@pytest.mark.any_device
@pytest.mark.parametrize("name", ["llama", "gpt2", "alibi"])
def test_adapters_come_change_and_go_without_a_trace_of_the_one_before(tmp_path, name):
    base, orders = build(tmp_path / "base", name), [SequenceRequest(prompt(70), 0, 3)]
    adapters = [write_adapter(base, tmp_path / f"{n}", 0.1 * n, rank) for n, rank in [(1, 4), (2, 4), (3, 2)]]
    with start(adapters[0]) as engine:
        first = sample(engine, orders)
        for adapter in [*adapters[1:], base, adapters[0]]:
            write_weights(load_model(adapter, "cpu"), tmp_path / "merged")
            engine.update_weights(adapter, adapter.name).result(60)
            assert_matches_forward_pass(tmp_path / "merged", orders, sample(engine, orders))
        # It holds the base, and needs its files no more.
        shutil.rmtree(base)
        engine.sleep().result(60)
        assert sample(engine, orders) == first


@pytest.mark.parametrize(
    ("architecture", "sizes"),
    [
        ("falcon", {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}),
        ("phimoe", {**ARCHITECTURES["llama"], "num_local_experts": 4}),
    ],
)
def test_an_adapter_takes_a_familys_own_linear_layers_and_leaves_its_routers(tmp_path, architecture, sizes):
    base, orders = build_model(tmp_path / "base", architecture, **sizes), [SequenceRequest(prompt(9), 0, 3)]
    adapter = write_adapter(base, tmp_path / "adapter", 0.1)
    write_weights(load_model(adapter, "cpu"), tmp_path / "merged")
    with start(adapter) as engine:
        assert_matches_forward_pass(tmp_path / "merged", orders, sample(engine, orders))


@pytest.mark.parametrize("kind", [layers.PackedLinear, layers.TiledLinear])
def test_an_adapter_far_below_bfloat16s_step_keeps_its_effect(kind):
    if kind is layers.PackedLinear and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN has no bfloat16 kernels for this CPU")
    torch.manual_seed(0)
    stock = torch.nn.Linear(256, 256, bias=False).bfloat16().requires_grad_(False)
    factors, rows = layers.Factors(torch.randn(4, 256), torch.randn(256, 4) * 3e-6), torch.randn(500, 256)
    wanted, layer = rows @ (factors.up @ factors.down).T, kind(stock)
    before = layer(rows.bfloat16()).float()

    def share_kept(after):
        return float(((after.float() - before) * wanted).sum() / wanted.square().sum())

    merged = (stock.weight + factors.up @ factors.down).bfloat16()
    layer.adapt(factors)
    assert share_kept(rows.bfloat16() @ merged.T) < 0.3
    assert share_kept(layer(rows.bfloat16())) == pytest.approx(1, abs=0.05)
