"""Experts in the trainer: their precision, and the grouped kernel that a GPU takes."""

import pytest
import torch
from safetensors.torch import load, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from rl.core.stateful import Slot
from rl.model.experts import find_experts
from rl.model.kernels import experts as kernels
from rl.model.loading import load_model
from rl.model.tree import build_rows
from rl.model.weights import named_weights
from rl.trainer.handover import HandOver
from tests.support.architectures import FAMILIES, build_family
from tests.support.models import build_model
from tests.support.samples import gradient_of, make_batch, make_trainer, relative_error, saved_files, train

STILL = {"lr": 0.0, "max_norm": 0.0}


class Products(TorchDispatchMode):
    """Notes the precision of each product, by the number of its weights."""

    def __init__(self):
        super().__init__()
        self.dtypes = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten._grouped_mm):
            self.dtypes.setdefault(args[1].shape[-2:].numel(), set()).add(args[1].dtype)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["whole", "lora"])
def test_experts_multiply_in_bfloat16_and_the_routers_scores_are_not_rounded(tmp_path, lora):
    trainer, scores = make_trainer(build_family(tmp_path, "glm4_moe"), dtype="bfloat16", lora=lora), []
    (experts,) = find_experts(trainer.model)
    experts.routers[0].register_forward_hook(lambda router, inputs, outputs: scores.append(outputs[0]))
    with Products() as products:
        trainer._trained.scorer.states(build_rows([(3, 4, 5)]))
    assert [products.dtypes[experts.matrices(name)[0].numel()] for name in experts.names] == 2 * [
        {torch.bfloat16}
    ]
    assert scores[0].dtype == torch.float32 and not torch.equal(scores[0], scores[0].bfloat16().float())


@pytest.mark.parametrize("name", ["gpt_oss", "glm4_moe"])
def test_the_gradient_in_bfloat16_is_close_to_float32s_by_either_kernel(tmp_path, monkeypatch, name):
    # Every token meets every expert, so that rounding cannot change a choice.
    sizes = {"gpt_oss": {"num_local_experts": 3}, "glm4_moe": {"n_routed_experts": 2, "n_group": 1}}[name]
    folder = build_family(tmp_path, name, initializer_range=0.05, **sizes)

    def gradients(dtype):
        trainer = make_trainer(folder, dtype=dtype, optim=STILL, micro_batch_size=3)
        train(trainer, make_batch())
        return gradient_of(trainer.model), gradient_of(find_experts(trainer.model)[0].module)

    exact, by_loop = gradients("float32"), gradients("bfloat16")
    monkeypatch.setattr(kernels, "_suits_grouped_kernel", lambda rows, stack: True)
    for found in (by_loop, gradients("bfloat16")):
        assert all(0 < relative_error(*pair) < 0.03 for pair in zip(found, exact, strict=True))


@pytest.mark.parametrize("model_type", ["glm4_moe", "afmoe"])
def test_balancing_biases_reach_the_server_unchanged(tmp_path, model_type):
    """GLM holds them as a buffer, and AFMoE as a parameter."""
    sizes = {**FAMILIES["glm4_moe"][1], "num_experts": 4, "num_dense_layers": 1}
    folder = build_model(tmp_path, model_type, **sizes, output_router_logits=True)
    trainer = make_trainer(folder, dtype="bfloat16", optim={"lr": 0.1, "weight_decay": 0.5})
    (bias,) = (each for name, each in named_weights(trainer.model).items() if name.endswith("_bias"))
    before = bias.copy_(20 + torch.arange(len(bias)) / 100).clone()
    assert train(trainer, make_batch())["grad_norm"] > 0 and trainer._trained.largest_tree
    trainer.write_weights(tmp_path / "handed", HandOver("bfloat16"))
    handed = named_weights(load_model(tmp_path / "handed", "cpu", torch.bfloat16))
    assert [torch.equal(each, before) for name, each in handed.items() if name.endswith("_bias")] == [True]


def test_an_optimizer_that_once_trained_adapters_on_experts_is_restored_without_them(tmp_path):
    """Release bd49dfd kept state for them, though it never saved the adapters."""
    folder = build_family(tmp_path / "model", "glm4_moe")
    trainer, resumed = (make_trainer(folder, lora={"rank": 2}) for _ in range(2))
    train(trainer, make_batch())
    expected = saved_files(trainer, tmp_path / "saved")
    file = tmp_path / "saved/state/optimizer/optimizer.safetensors"
    save_file(
        {**load(file.read_bytes()), "model.layers.1.mlp.experts.lora_A.default.weight.step": torch.ones(())},
        file,
    )
    for name, part in resumed.parts().items():
        part.restore(Slot(tmp_path / "saved", name))
    assert saved_files(resumed, tmp_path / "again") == expected
