"""Two gloo ranks against one process. The second rank is a real process, which all these tests share."""

import json
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from rl.core.config import ModelConfig
from rl.core.stateful import Slot
from rl.model.adapter_config import LoraConfig
from rl.model.adapters import Adapter
from rl.model.experts import find_experts
from rl.model.files.shards import Share, own_rows
from rl.model.files.source import ModelSource, resolve_model
from rl.model.kernels.tree_attention import BLOCK_NODES
from rl.run.config import RunConfig
from rl.run.ranks import Ranks
from rl.trainer.errors import LossFailed, StepCancelled
from rl.trainer.handover import HandOver
from tests.support.architectures import build_family, build_hybrid
from tests.support.models import build_model, build_tokenizer
from tests.support.runs import PLUGINS
from tests.support.samples import (
    SetAfter,
    make_batch,
    make_pairs,
    make_sample,
    make_trace,
    make_trainer,
    relative_error,
    saved_files,
    train,
    weights_of,
)

WORKERS = 2
# Adam turns the rounding in a gradient that is nearly zero into a full step, which SGD does not.
SGD = {"type": "sgd", "lr": 0.05, "max_norm": 0.5}
WINDOWS = {"max_seq_len": 6, "burn_in_len": 2}
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


@pytest.fixture(scope="module")
def make_leader(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("ranks")

    def make(folder, *, algorithm="grpo", **trainer):
        table = {"model": {"name": "tiny"}, "max_steps": 10, "algorithm": algorithm}
        config = RunConfig.model_validate({**table, "trainer": {"device": "cpu", **trainer}})
        teacher = config.trainer.teacher and ModelSource("teacher", Path(config.trainer.teacher.name), "pin")
        return ranks.trainer(config, ModelSource("tiny", folder, "pin"), 1, scratch, teacher)

    with Ranks() as ranks:
        ranks.start(WORKERS)
        yield make


def batch(seed):
    return [replace(each, rollout=replace(each.rollout, reward=each.advantage)) for each in make_batch(seed)]


def saved_tensors(trainer, folder):
    """A checkpoint's tensors by folder and name, whichever files hold them."""
    files = [name for name in saved_files(trainer, folder) if name.suffix == ".safetensors"]
    return {(name.parent, key): value for name in files for key, value in load_file(folder / name).items()}


def restore(trainer, folder):
    for name, part in trainer.parts().items():
        part.restore(Slot(folder, name))
    return trainer


def assert_alike(leader, alone, batches, folder, tolerance=1e-5):
    for step, samples in enumerate(batches, start=1):
        ours, theirs = train(leader, samples, step), train(alone, samples, step)
        del ours["tokens/computed"], theirs["tokens/computed"]
        assert ours == pytest.approx(theirs, rel=10 * tolerance, abs=tolerance)
    assert theirs["grad_norm"] > 0
    ours, theirs = saved_tensors(leader, folder / "leader"), saved_tensors(alone, folder / "alone")
    torch.testing.assert_close(ours, theirs, rtol=10 * tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"micro_batch_tokens": 16, "loss": {"norm_type": "sequence", "kl_coef": 0.1, "entropy_coef": 0.01}},
        {"loss": {"type": "gspo", "epsilon_high": 9, "epsilon_low": 1}, **WINDOWS},
        {"algorithm": "rloo", "activation_checkpointing": True},
        {"algorithm": "sft"},
        {"algorithm": "ppo", "ppo": {"epochs": 2, "minibatches": 2, "kl_target": 0.1}},
        {"algorithm": "ilql", "ilql": {"target_interval": 1, "target_rate": 0.5}, **WINDOWS},
        {"lora": {"rank": 2}, "loss": {"kl_coef": 0.1}, "activation_checkpointing": True},
    ],
    ids=["grpo", "kl", "gspo", "rloo", "sft", "ppo", "ilql", "lora"],
)
def test_two_workers_train_as_one_does_and_resume_exactly(make_leader, tiny_model, tmp_path, config):
    leader, alone = (
        make_leader(tiny_model, optim=SGD, **config),
        make_trainer(tiny_model, optim=SGD, **config),
    )
    # In the second step, one rank has nothing to train.
    assert_alike(leader, alone, [batch(0), batch(1)[:1], batch(2)], tmp_path)
    expected = train(leader, batch(3), 4), saved_files(leader, tmp_path / "twin")
    restore(leader, tmp_path / "leader")
    assert (train(leader, batch(3), 4), saved_files(leader, tmp_path / "resumed")) == expected


def test_a_copy_of_the_default_loss_gives_the_same_bits_on_two_workers(make_leader, tiny_model, tmp_path):
    found = []
    for name in ("ratio", f"{Path(__file__).parents[3]}/examples/my_algorithm.py:loss"):
        leader = make_leader(tiny_model, loss={"type": name})
        assert all(train(leader, batch(step), step)["grad_norm"] > 0 for step in (1, 2))
        found.append(saved_files(leader, tmp_path / str(len(found))))
    assert found[0] == found[1]


def test_two_workers_give_a_loss_whole_rollouts_and_a_teachers_logprobs(make_leader, tiny_model, tmp_path):
    teacher = {"name": str(build_model(tmp_path / "teacher", "gpt2", initializer_range=0.2)), "coef": 0.5}
    loss = {"type": f"{PLUGINS / 'own_algorithms.py'}:softest", "args": {"scale": 1}}
    config = {"optim": SGD, "loss": loss, "teacher": teacher, **WINDOWS}
    leader, alone = make_leader(tiny_model, **config), make_trainer(tiny_model, **config)
    assert_alike(leader, alone, [batch(0), batch(1)[-1:]], tmp_path)


@pytest.mark.parametrize("limits", [{}, {"micro_batch_tokens": 14}], ids=["whole", "cut"])
def test_two_workers_train_pairs_as_one_does(make_leader, tiny_model, tmp_path, limits):
    config = {"algorithm": "dpo", "optim": SGD, **limits}
    leader, alone = make_leader(tiny_model, **config), make_trainer(tiny_model, **config)
    assert_alike(leader, alone, [make_pairs(0), make_pairs(1)[-2:], make_pairs(2)], tmp_path)


def test_after_a_fault_in_one_ranks_loss_the_trainer_can_still_be_saved(make_leader, tiny_model, tmp_path):
    leader = make_leader(tiny_model, loss={"type": f"{PLUGINS / 'own_algorithms.py'}:breaks_on_four_tokens"})
    before = saved_files(leader, tmp_path / "before")
    with pytest.raises(LossFailed, match="on a rollout of 4 tokens"):
        train(leader, [make_sample(make_trace((1,), (2, 3))), make_sample(make_trace((9,), (2, 3, 4, 5)))])
    assert saved_files(leader, tmp_path / "after") == before


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        ("gpt2", {}),
        ("mamba", {}),
        ("gemma2", {"vocab_size": 259, "tie_word_embeddings": True}),
        ("bloom", {}),
        ("phi", {**SMALL}),
        ("llama", {"intermediate_size": 1, "tie_word_embeddings": False}),
        (
            "llama",
            {"max_position_embeddings": 14, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
        ),
        ("mixtral", {**SMALL, "num_key_value_heads": 2, "num_local_experts": 3}),
    ],
    ids=[
        "gpt2",
        "recurrent",
        "capped and uneven",
        "no tree",
        "output bias",
        "empty shards",
        "dynamic rope",
        "experts",
    ],
)
def test_other_models_train_alike_and_open_with_transformers(make_leader, tmp_path, architecture, overrides):
    model = build_model(tmp_path / "model", architecture, **overrides)
    leader, alone = make_leader(model, optim=SGD), make_trainer(model, optim=SGD)
    assert leader._passes.packer == alone._passes.packer
    assert_alike(leader, alone, [batch(0), batch(1)], tmp_path)
    leader.save_model(tmp_path / "final")
    opened = AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    assert opened.config.architectures == [type(alone.model).__name__]
    assert relative_error(weights_of(opened), weights_of(alone.model)) < 1e-5
    again = saved_tensors(restore(make_leader(model, optim=SGD), tmp_path / "leader"), tmp_path / "again")
    torch.testing.assert_close(again, saved_tensors(alone, tmp_path / "alone"), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "config"), [("gpt_oss", {"activation_checkpointing": True}), ("glm4_moe", {"lora": {"rank": 2}})]
)
def test_sharded_experts_train_in_bfloat16_as_whole_ones_do(make_leader, tmp_path, name, config):
    model, config = build_family(tmp_path, name), {**config, "dtype": "bfloat16", "loss": {"kl_coef": 0.1}}
    leader, alone = make_leader(model, optim=SGD, **config), make_trainer(model, optim=SGD, **config)
    ours, theirs = train(leader, batch(0)), train(alone, batch(0))
    assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=0.01) and ours["kl"] < 1e-6
    for stack, whole in zip(
        *(find_experts(each.model)[0].module.parameters() for each in (leader, alone)), strict=True
    ):
        assert 2 * len(own_rows(stack)) == len(whole)
        if whole.requires_grad:
            assert relative_error(own_rows(stack.grad), whole.grad.chunk(2)[0]) < 0.03


@pytest.mark.parametrize(("kind", "lora"), [("delta rule", None), ("mamba2", {"rank": 2})])
def test_a_hybrid_trains_alike_on_trees_whose_layers_are_computed_again(make_leader, tmp_path, kind, lora):
    model = build_hybrid(tmp_path / "model", kind)
    config = {"optim": SGD, "lora": lora, "activation_checkpointing": True}
    leader, alone = make_leader(model, **config), make_trainer(model, **config)
    assert leader._passes.packer.largest_tree
    forked = [make_sample(make_trace(range(40), (first, 8)), advantage=first - 1.5) for first in range(5)]
    assert_alike(leader, alone, [batch(0) + forked], tmp_path)


@pytest.mark.parametrize("slot", [None, 0], ids=["file", "memory"])
def test_two_workers_hand_over_the_same_bytes_as_one(make_leader, tmp_path, slot):
    model = build_model(tmp_path / "model", "mixtral", **SMALL, num_key_value_heads=2, num_local_experts=3)
    leader, alone = make_leader(model), make_trainer(model)
    leader.write_weights(tmp_path / "two", HandOver("bfloat16", slot=slot))
    alone.write_weights(tmp_path / "one", HandOver("bfloat16"))
    two, one = (tmp_path / name / "model.safetensors" for name in ("two", "one"))
    assert (two.is_symlink(), two.read_bytes()) == (slot is not None, one.read_bytes())


@pytest.mark.parametrize("is_tied", [True, False], ids=["tied", "untied"])
def test_a_rank_reads_and_holds_only_its_rows_of_every_matrix(make_leader, tmp_path, monkeypatch, is_tied):
    sizes = {"num_key_value_heads": 2, "num_local_experts": 4, "tie_word_embeddings": is_tied, **SMALL}
    model, copy, read = build_model(tmp_path / "model", "mixtral", **sizes), Share.copy, []

    def noting(share, tensor, *where):
        copied = copy(share, tensor, *where)
        read.extend([copied.chunk(WORKERS)[1].any()] if copied.dim() > 1 else [])
        return copied

    monkeypatch.setattr(Share, "copy", noting)
    leader = make_leader(model, loss={"kl_coef": 0.1})
    train(leader, batch(0))
    saved_files(leader, tmp_path / "saved")
    restore(leader, tmp_path / "saved")
    matrices = [weight for weight in leader.model.parameters() if weight.dim() > 1]
    # Of the policy, the reference and the checkpoint.
    assert len(read) >= 3 * len(matrices) and not any(read)
    for weight in matrices:
        assert (len(own_rows(weight)), len(own_rows(weight.grad))) == (len(weight) // WORKERS,) * 2


def test_a_checkpoint_goes_from_two_workers_to_one_and_back_without_changing_a_bit(
    make_leader, tiny_model, tmp_path
):
    optim = {"lr": 0.003}
    leader = make_leader(tiny_model, optim=optim)
    train(leader, batch(0))
    written = saved_tensors(leader, tmp_path / "two")
    expected = train(leader, batch(1), 2), saved_files(leader, tmp_path / "twin")

    alone = restore(make_trainer(tiny_model, optim=optim), tmp_path / "two")
    torch.testing.assert_close(saved_tensors(alone, tmp_path / "one"), written, rtol=0, atol=0)
    leader = restore(make_leader(tiny_model, optim=optim), tmp_path / "one")
    assert (train(leader, batch(1), 2), saved_files(leader, tmp_path / "resumed")) == expected

    index = json.loads((tmp_path / "two/model/model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) == WORKERS
    assert len(list(tmp_path.glob("two/state/optimizer/*.safetensors"))) == WORKERS


def test_a_snapshot_keeps_its_step_while_training_goes_on(make_leader, tiny_model, tmp_path):
    leader = make_leader(tiny_model, optim=SGD)
    train(leader, batch(0))
    expected = saved_files(leader, tmp_path / "now")
    snapshots = {name: part.snapshot() for name, part in leader.parts().items()}
    train(leader, batch(1), 2)
    for name, write in snapshots.items():
        write(Slot(tmp_path / "later", name))
    assert {name: (tmp_path / "later" / name).read_bytes() for name in expected} == expected


def test_a_cancelled_or_skipped_step_leaves_every_rank_as_it_was(make_leader, tiny_model, tmp_path):
    config = {"optim": SGD, "micro_batch_tokens": 16}
    leader = make_leader(tiny_model, **config)
    for looks in (0, 1):
        leader.release_memory()
        leader.cancelled = SetAfter(looks)
        with pytest.raises(StepCancelled):
            leader.step(batch(0), 1)
    leader.cancelled = threading.Event()
    assert train(leader, [])["skips/no_tokens"] == 1
    # Sorted last, so it is not rank 0's.
    poison = make_sample(make_trace((255, 255), (1, 2)), advantage=float("inf"))
    assert train(leader, [*batch(0), poison])["skips/non_finite"] == 1
    alone = make_trainer(tiny_model, **config)
    train(alone, [])
    train(alone, [poison])
    assert_alike(leader, alone, [batch(0)], tmp_path)


def test_two_workers_rescore_as_the_model_does_and_then_train(make_leader, tiny_model, tmp_path):
    leader, alone = make_leader(tiny_model, optim=SGD), make_trainer(tiny_model, optim=SGD)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(tiny_model)(torch.tensor([[3, 4, 5, 6]])).logits[0]
    expected = (logits / 0.7).log_softmax(-1)[[1, 2], [5, 6]].tolist()
    assert leader.rescore([3, 4], [5, 6], 0.7) == pytest.approx(expected, abs=1e-5)
    assert_alike(leader, alone, [batch(0)], tmp_path)


def test_a_new_run_goes_on_from_an_adapter_with_all_its_weights(make_leader, tiny_model, tmp_path):
    first = Adapter(
        LoraConfig(rank=2), resolve_model(ModelConfig(name=str(tiny_model))), torch.device("cpu"), 0
    )
    for parameter in first.model.parameters():
        if parameter.requires_grad:
            parameter.data.fill_(0.05)
    first.snapshot()(adapter := tmp_path / "adapter")
    build_tokenizer().save_pretrained(adapter)
    assert_alike(make_leader(adapter, optim=SGD), make_trainer(adapter, optim=SGD), [batch(1)], tmp_path)


@pytest.mark.parametrize("more", [{}, {"lora": {"rank": 2}}], ids=["whole", "lora"])
def test_what_a_gpu_turns_on_is_close_to_one_process(make_leader, tiny_model, tmp_path, monkeypatch, more):
    monkeypatch.setitem(BLOCK_NODES, "cpu", 7)
    config = {
        "optim": SGD,
        "dtype": "bfloat16",
        "activation_checkpointing": True,
        "loss": {"kl_coef": 0.1},
        **more,
    }
    leader, alone = make_leader(tiny_model, **config), make_trainer(tiny_model, **config)
    assert leader._passes.packer == alone._passes.packer and alone._passes.packer.block_nodes == 7
    assert_alike(leader, alone, [batch(0)], tmp_path, tolerance=2e-3)
