"""The trainer on a GPU: its gradient is the plain one, and its bits repeat."""

import random

import pytest
import torch
from safetensors.torch import load_file
from transformers.models.llama.modeling_llama import LlamaMLP

from rl.model.files.source import ModelSource
from rl.model.kernels.tree_attention import BlockwiseMask
from rl.model.loading import load_model
from rl.trainer.config import TrainerConfig
from rl.trainer.distributed.fsdp import FSDPCommunicator
from rl.trainer.distributed.rank import RankInfo
from rl.trainer.distributed.rendezvous import destroy_process_groups, init_process_groups
from rl.trainer.trainer import Trainer
from tests.support.architectures import build_family
from tests.support.models import build_model
from tests.support.samples import (
    gradient_of,
    make_batch,
    make_sample,
    make_trace,
    make_trainer,
    relative_error,
    saved_files,
    train,
)
from tests.trainer.objectives.test_policy_gradient import MODELS, SHARP, STILL, plain_loss

pytestmark = pytest.mark.gpu

TOLERANCES = {"float32": 1e-4, "bfloat16": 5e-2}


def long_batch(prompt_tokens):
    """Two groups of eight."""
    generator = random.Random(0)
    prompts = [generator.choices(range(256), k=prompt_tokens) for _ in range(2)]
    return [
        make_sample(make_trace(prompt, generator.choices(range(256), k=24)), advantage=generator.gauss())
        for prompt in prompts * 8
    ]


def gradient(folder, samples, device="cuda", **config):
    trainer = make_trainer(folder, device=device, optim=STILL, **config)
    train(trainer, samples)
    return gradient_of(trainer.model).cpu()


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", MODELS)
def test_every_architecture_gives_the_cpus_gradient_and_repeats_it(tmp_path, name, dtype):
    architecture, overrides, _ = MODELS[name]
    folder = build_model(tmp_path, architecture, **overrides, **(SHARP if dtype == "float32" else {}))
    trainer = make_trainer(folder, device="cuda", dtype=dtype, optim=STILL)
    train(trainer, make_batch())
    found = gradient_of(trainer.model).cpu()
    assert relative_error(found, gradient(folder, make_batch(), "cpu")) < TOLERANCES[dtype]
    assert trainer.inexact_reason is None
    assert torch.equal(gradient(folder, make_batch(), dtype=dtype), found)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "glm4_moe"])
def test_experts_and_sinks_give_the_cpus_gradient_in_blocks_and_repeat_it(tmp_path, name, dtype):
    folder = build_family(tmp_path, name, initializer_range=0.05, max_position_embeddings=131072)
    found = gradient(folder, long_batch(1300), dtype=dtype)
    # Rounding sends a few tokens to other experts.
    assert relative_error(found, gradient(folder, long_batch(1300), "cpu")) < 3 * TOLERANCES[dtype]
    assert torch.equal(gradient(folder, long_batch(1300), dtype=dtype, activation_checkpointing=True), found)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("prompt_tokens", "is_blockwise"), [(200, False), (1300, True)])
def test_a_trees_gradient_is_that_of_plain_rows(wide_model, monkeypatch, dtype, prompt_tokens, is_blockwise):
    samples, plain = long_batch(prompt_tokens), load_model(wide_model, "cuda")
    with torch.device("cuda"):
        plain_loss(plain, samples, loss={}).backward()
    sizes, build = [], BlockwiseMask.of
    monkeypatch.setattr(
        BlockwiseMask, "of", lambda tree, *rest: sizes.append(len(tree.depths)) or build(tree, *rest)
    )

    found = gradient(wide_model, samples, dtype=dtype)
    error = relative_error(found, gradient_of(plain).cpu())
    print(f"{dtype}, {prompt_tokens} tokens: relative error {error:.1e}")
    assert error < TOLERANCES[dtype]
    assert (max(sizes, default=0) > prompt_tokens) == is_blockwise
    assert torch.equal(gradient(wide_model, samples, dtype=dtype, activation_checkpointing=True), found)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_the_bits_repeat_only_while_deterministic_is_on(wide_model, dtype):
    def outcomes(deterministic):
        trainer = make_trainer(
            wide_model, device="cuda", dtype=dtype, optim=STILL, deterministic=deterministic
        )
        assert (trainer.inexact_reason is None) == deterministic
        found = set()
        for _ in range(5):
            train(trainer, long_batch(1300))
            found.add(gradient_of(trainer.model).cpu().numpy().tobytes())
        return len(found)

    assert outcomes(True) == 1 < outcomes(False)


def add_unordered_operation(monkeypatch, *, from_length):
    forward = LlamaMLP.forward

    def pooled(self, states):
        if states.shape[1] >= from_length:
            states = states + torch.nn.functional.adaptive_avg_pool2d(states[..., None], (None, 2))[..., 0]
        return forward(self, states)

    monkeypatch.setattr(LlamaMLP, "forward", pooled)


@pytest.mark.parametrize(("from_length", "notice"), [(1, "A resume will lose no draw"), (24, "From here on")])
def test_a_model_with_an_unordered_operation_trains_and_the_run_says_so(
    run, monkeypatch, from_length, notice
):
    add_unordered_operation(monkeypatch, from_length=from_length)
    flags = ["--orchestrator.client.max-logprob-gap", 9, "--max-steps", 2, "--ckpt"]
    result = run("run", *flags).succeeded()
    assert result.output.count("bit for bit") == 1
    assert notice in result.output and "adaptive_avg_pool2d_backward" in result.output
    assert result.saved(2, "manifest.json")["exact"] is False
    assert all(row["grad_norm"] > 0 for row in result.metrics)


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    """NCCL takes one rank a GPU, so this is as much of FSDP2 as one GPU can show."""
    rank_info = RankInfo(0, 1, 0, tmp_path_factory.mktemp("leader") / "store")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            patch.setenv(name, "lo")
        init_process_groups(rank_info)
        yield FSDPCommunicator(rank_info, "cuda")
        destroy_process_groups()


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    "more", [{}, {"lora": {"rank": 2}, "activation_checkpointing": True}], ids=["full", "lora"]
)
def test_a_sharded_model_trains_like_a_whole_one(wide_model, one_rank, tmp_path, dtype, more):
    table = {"device": "cuda", "dtype": dtype, "optim": {"type": "sgd", "lr": 0.05}, "loss": {"kl_coef": 0.1}}
    config, source = TrainerConfig.model_validate(table | more), ModelSource("wide", wide_model, "pin")
    whole = make_trainer(wide_model, **table, **more)
    sharded = Trainer(config, source, max_steps=10, seed=0, micro_batch_size=None, communicator=one_rank)
    assert sharded.inexact_reason is None
    moves = []
    for name, trainer in {"sharded": sharded, "whole": whole}.items():
        start = saved_weights(trainer, tmp_path / f"{name}-start")
        for step in (1, 2):
            train(trainer, long_batch(600), step)
        moves.append(saved_weights(trainer, tmp_path / name) - start)
    assert relative_error(*moves) < TOLERANCES[dtype]


def saved_weights(trainer, folder):
    saved_files(trainer, folder)
    files = folder.glob("model/*.safetensors")
    tensors = {name: tensor for file in files for name, tensor in load_file(file).items()}
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])
