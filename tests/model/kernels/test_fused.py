import copy

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from rl.model.kernels.fused import fuse_layers
from rl.model.loading import load_model
from tests.support.models import ARCHITECTURES, build_model


def slimmed(model):
    fuse_layers(model)
    return {name.rpartition(".")[2] for name, module in model.named_modules() if "forward" in vars(module)}


@pytest.mark.parametrize(
    ("architecture", "overrides", "has_norm", "has_mlp"),
    [
        ("llama", {}, True, True),
        ("qwen3", {}, True, True),
        ("llama", {"hidden_act": "gelu"}, True, False),
        ("llama", {"mlp_bias": True}, True, False),
        ("gemma2", {}, False, False),
        # Its norm has the same attributes as Llama's, and another formula.
        ("olmo2", ARCHITECTURES["llama"], False, True),
    ],
)
def test_only_layers_that_compute_the_same_are_replaced(tmp_path, architecture, overrides, has_norm, has_mlp):
    names = slimmed(load_model(build_model(tmp_path, architecture, **overrides), "cpu"))
    assert ("norm" in names, "mlp" in names) == (has_norm, has_mlp)


def test_a_class_that_the_user_has_patched_is_left_alone(tiny_model, monkeypatch):
    monkeypatch.setattr(LlamaRMSNorm, "forward", lambda self, states: states)
    assert slimmed(load_model(tiny_model, "cpu")) == {"mlp"}


@pytest.mark.parametrize("shape", [(8,), (1, 8), (2, 5, 3, 8)])
def test_a_norm_with_trained_weights_gives_autograds_gradients(shape):
    torch.manual_seed(0)
    plain, inputs, direction, found = LlamaRMSNorm(8, eps=0.1), torch.randn(shape), torch.randn(shape), []
    torch.nn.init.normal_(plain.weight)
    fuse_layers(slim := copy.deepcopy(plain))
    for norm in (plain, slim):
        outputs = norm(own := inputs.clone().requires_grad_())
        found.append([outputs, *torch.autograd.grad(outputs, [own, norm.weight], direction)])
    torch.testing.assert_close(*found)


def test_less_is_kept_for_the_backward_pass(tiny_model):
    def kept_bytes(model):
        kept = {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            model(torch.arange(200)[None], use_cache=False)
        return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())

    model = load_model(tiny_model, "cpu")
    before = kept_bytes(model)
    fuse_layers(model)
    # For each token: a row for each of five norms, and two wide rows for each of two MLPs.
    assert before - kept_bytes(model) >= 200 * 4 * (5 * 32 + 2 * 2 * 64)
