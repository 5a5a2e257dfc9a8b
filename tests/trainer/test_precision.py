"""bfloat16 in the trainer: close to float32, with frozen weights rounded and nothing else."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from rl.model import devices
from rl.model.devices import pick_dtype
from rl.model.files.source import ModelSource
from rl.model.kernels import rounded_head
from rl.model.kernels.logprobs import Head, Targets
from rl.model.kernels.rounded_head import RoundedHead
from rl.model.kernels.tree_attention import BLOCK_NODES
from rl.model.precision import dither
from rl.model.tree import build_rows
from rl.trainer.communicator import Communicator
from rl.trainer.config import TrainerConfig
from rl.trainer.model import TrainedModel
from rl.trainer.optimizer import Optimizer
from tests.support.architectures import build_family
from tests.support.models import ARCHITECTURES, build_model
from tests.support.samples import gradient_of, make_batch, make_trainer, relative_error, train

STILL = {"lr": 0.0, "max_norm": 0.0}


@pytest.mark.parametrize(
    ("name", "has_instructions", "width", "expected"),
    [
        ("auto", True, 576, torch.bfloat16),
        ("auto", False, 576, torch.float32),
        ("auto", True, 32, torch.float32),
        ("float32", True, 576, torch.float32),
        ("bfloat16", False, 32, torch.bfloat16),
    ],
)
def test_auto_is_bfloat16_where_that_is_faster(monkeypatch, name, has_instructions, width, expected):
    monkeypatch.setattr(devices, "cpu_has_bfloat16", lambda: has_instructions)
    assert pick_dtype(name, torch.device("cpu"), lambda: width) == expected


@pytest.mark.parametrize("chunk_rows", [2, 9])
@pytest.mark.parametrize(("scale", "cap"), [(1.0, None), (0.25, None), (3.0, 1.5)])
def test_the_rounded_head_has_the_plain_ones_scores_and_gradients(monkeypatch, chunk_rows, scale, cap):
    monkeypatch.setitem(rounded_head.CHUNK_LOGITS, "cpu", 6 * chunk_rows)
    monkeypatch.setitem(rounded_head._BLOCK_LOGITS, "cpu", 6 * 4)
    monkeypatch.setitem(rounded_head._SLAB_NUMBERS, "cpu", 4 * 4)
    torch.manual_seed(0)
    # Small multiples of a quarter, whose products bfloat16 holds exactly.
    linear, start = torch.nn.Linear(4, 6), torch.randint(-4, 5, (7, 4)) / 4
    linear.weight.data = torch.randint(-4, 5, (6, 4)) / 4
    rows, tokens = torch.tensor([6, 2, 0, 0, 1, 0, 3, 4, 5]), torch.tensor([5, 1, 1, 1, 0, 3, 2, 4, 4])
    targets, direction, found = Targets(torch.rand(7) + 0.5, rows, tokens), torch.randn(2, 9), []
    for kind in (RoundedHead, Head):
        linear.zero_grad()
        scores = kind(linear, scale, cap).score(states := start.clone().requires_grad_(), targets)
        both = torch.stack([scores.logprobs, scores.entropies])
        both.backward(direction)
        found.append(
            (both, torch.cat([each.grad.flatten() for each in (states, linear.weight, linear.bias)]))
        )
    torch.testing.assert_close(found[0][0], found[1][0])
    assert relative_error(found[0][1], found[1][1]) < 0.01


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["whole", "lora"])
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma2", "gpt2", "mixtral", "mamba"])
def test_the_gradient_is_close_to_float32s_on_the_same_path(tmp_path, monkeypatch, architecture, lora):
    monkeypatch.setitem(BLOCK_NODES, "cpu", 8)
    sizes = ARCHITECTURES.get(architecture, ARCHITECTURES["llama"])
    folder, found = build_model(tmp_path, architecture, **sizes), []
    for dtype in ("bfloat16", "float32"):
        trainer = make_trainer(folder, dtype=dtype, optim=STILL, lora=lora, loss={"kl_coef": 0.1})
        metrics = train(trainer, make_batch())
        found.append((gradient_of(trainer.model).float(), trainer._trained.largest_tree))
        assert metrics["kl"] < 1e-6
    assert 0 < relative_error(found[0][0], found[1][0]) < 0.03
    assert found[0][1] == found[1][1]


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["whole", "lora"])
def test_what_trains_is_float32_and_frozen_matrices_are_not(tiny_model, lora):
    trainer = make_trainer(tiny_model, dtype="bfloat16", lora=lora, loss={"kl_coef": 0.1})
    train(trainer, make_batch())
    with trainer._trained.reference() as reference:
        weights = {*trainer.model.parameters(), *reference.model.parameters()}
    frozen = [weight for weight in weights if not weight.requires_grad and weight.ndim > 1]
    assert {weight.dtype for weight in frozen} == {torch.bfloat16}
    assert len(frozen) == 2 + 2 * 7 - trainer.model.config.tie_word_embeddings
    optimizer: Optimizer = trainer.parts()["optimizer"]
    trained = [weight for weight in weights if weight.requires_grad]
    assert {each.dtype for each in (*trained, *optimizer._state.values())} == {torch.float32}


def test_dither_leaves_the_rounded_weights_and_lets_them_follow_a_small_update():
    torch.manual_seed(0)
    start = (torch.randn(2000, 500) / 5).bfloat16().float()
    start[0], start[1] = 0.0, torch.rand(500).view(torch.int32).bitwise_or(1).view(torch.float32)

    def dithered(rows):
        layer = torch.nn.Linear(500, len(rows))
        layer.weight.data = rows.clone()
        dither(layer)
        return layer.weight.data

    def share_that_arrives(weights):
        return ((weights + update).bfloat16().float() - start.bfloat16().float()).mul(update).mean() / 2e-5**2

    weights, update = dithered(start), torch.randn_like(start).sign() * 2e-5
    assert weights.bfloat16().equal(start.bfloat16()) and weights[:2].equal(start[:2])
    assert share_that_arrives(start) < 0.1 and 0.97 < share_that_arrives(weights) < 1.03
    assert dithered(start[777:]).equal(weights[777:])


@pytest.mark.parametrize("family", ["gemma4", "gpt_oss", "qwen3_5_moe", "nemotron_h"])
def test_dithered_master_weights_compute_the_same_bits_as_the_published_ones(tmp_path, family):
    file = build_family(tmp_path, family) / "model.safetensors"
    save_file({name: each.bfloat16() for name, each in load_file(file).items()}, file, {"format": "pt"})
    trained = make_trainer(tmp_path, dtype="bfloat16", loss={"kl_coef": 0.1})._trained
    rows, master = build_rows([tuple(range(5, 25))]), trained.language_model.get_input_embeddings().weight
    assert not master.equal(master.bfloat16().float())
    with torch.no_grad(), trained.reference() as reference:
        assert trained.scorer.states(rows).equal(reference.states(rows))


@pytest.mark.parametrize(("device", "expected"), [("cpu", True), ("meta", False)])
def test_layers_that_wait_on_the_host_for_a_gpu_get_no_cpu_kernels(tiny_model, monkeypatch, device, expected):
    class LoadsOnTheHost(Communicator):
        """As a sharded model does. The meta device stands in for the GPU."""

        def device(self, name):
            return torch.device(device)

        def load(self, path, device, dtype):
            return super().load(path, "cpu", dtype)

    monkeypatch.setitem(BLOCK_NODES, "meta", 1024)
    monkeypatch.setattr("rl.model.kernels.linear._suits", lambda weight: weight.is_cpu)
    config, source = TrainerConfig(dtype="bfloat16"), ModelSource("tiny", tiny_model, "pin")
    model = TrainedModel(config, source, 0, LoadsOnTheHost(), needs_reference=False).language_model
    assert ("forward" in vars(model.model.layers[0].self_attn.q_proj)) == expected
