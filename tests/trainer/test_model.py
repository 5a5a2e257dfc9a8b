"""What a GPU run turns on, as far as a CPU can show it."""

import random

import pytest
import torch

from rl.model.kernels.tree_attention import BLOCK_NODES
from rl.model.tree import Tree
from tests.support.models import build_model
from tests.support.samples import (
    gradient_of,
    make_batch,
    make_sample,
    make_trace,
    make_trainer,
    relative_error,
    train,
    weights_of,
)


def gradient(folder, samples=None, **config):
    trainer = make_trainer(folder, optim={"lr": 0, "max_norm": 0}, **config)
    train(trainer, samples or make_batch())
    return gradient_of(trainer.model)


def kept_for_backward(folder, samples, **config):
    """The sizes of the activations that a step holds between its passes."""
    trainer, sizes = make_trainer(folder, **config), []

    def note(tensor):
        sizes.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        train(trainer, samples)
    return sizes


def bushy(count):
    generator = random.Random(0)
    prompt = tuple(range(12))
    return [make_sample(make_trace(prompt, generator.choices(range(3), k=9))) for _ in range(count)]


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2", "bloom", "mamba"])
def test_activation_checkpointing_keeps_less_and_changes_no_bit(tmp_path, architecture):
    model = build_model(tmp_path, architecture)
    assert torch.equal(gradient(model, activation_checkpointing=True), gradient(model))
    kept = [sum(kept_for_backward(model, bushy(8), activation_checkpointing=on)) for on in (True, False)]
    assert kept[0] < kept[1] / 3


def test_bfloat16_computes_the_layers_and_float32_keeps_small_updates(tiny_model):
    assert 1e-4 < relative_error(gradient(tiny_model, dtype="bfloat16"), gradient(tiny_model)) < 3e-2
    trainer = make_trainer(tiny_model, dtype="bfloat16", optim={"lr": 1e-6}, loss={"kl_coef": 0.1})
    before = weights_of(trainer.model)
    assert train(trainer, make_batch())["kl"] == 0
    assert weights_of(trainer.model).dtype == torch.float32
    assert (weights_of(trainer.model) != before).float().mean() > 0.9


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gpt2", "mistral"])
@pytest.mark.parametrize("block_nodes", [1, 7])
def test_blockwise_attention_gives_the_gradient_of_the_dense_mask(
    tmp_path, monkeypatch, architecture, block_nodes
):
    model, samples = build_model(tmp_path, architecture), [*make_batch(), *bushy(4)]
    monkeypatch.setitem(BLOCK_NODES, "cpu", 10**6)
    dense = gradient(model, samples)
    monkeypatch.setitem(BLOCK_NODES, "cpu", block_nodes)
    build = Tree.attention_mask

    def only_for_probes(tree, *args):
        assert not torch.is_grad_enabled()
        return build(tree, *args)

    monkeypatch.setattr(Tree, "attention_mask", only_for_probes)
    assert relative_error(gradient(model, samples), dense) < 1e-5


def test_blockwise_attention_goes_with_checkpointing_and_bfloat16(tiny_model, monkeypatch):
    dense = gradient(tiny_model)
    monkeypatch.setitem(BLOCK_NODES, "cpu", 7)
    blockwise = gradient(tiny_model, dtype="bfloat16", activation_checkpointing=True)
    assert relative_error(blockwise, dense) < 3e-2


def test_a_model_that_reads_its_mask_itself_keeps_the_dense_one(tmp_path, monkeypatch):
    model = build_model(tmp_path, "gemma2")
    dense = gradient(model)
    monkeypatch.setitem(BLOCK_NODES, "cpu", 7)
    assert torch.equal(gradient(model), dense)
