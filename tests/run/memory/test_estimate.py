import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from transformers import AutoModelForCausalLM

from rl.model.adapter_config import LoraConfig
from rl.model.adapters import Adapter
from rl.model.files.source import ModelSource
from rl.model.tree import build_rows
from rl.run.memory.choose import settle_sizes
from rl.run.memory.estimate import estimate, kept_bytes
from rl.run.memory.machine import GIB, Machine, _host_memory
from rl.run.memory.shape import ModelShape
from rl.run.resume.choices import choices_in
from tests.support.architectures import build_family, build_hybrid
from tests.support.models import ARCHITECTURES, build_model
from tests.support.published import h100s, in_bfloat16
from tests.support.samples import make_trainer

LEAN = ["--trainer.activation-checkpointing", "--trainer.micro-batch-tokens", 2048, "--inference.cache-gb", 4]


@pytest.mark.parametrize(
    ("name", "billions", "cache_bytes"),
    [("Qwen3-1.7B", 1.72, 114688), ("Qwen3-8B", 8.19, 147456), ("Qwen3-30B-A3B", 30.53, 98304)],
)
def test_published_models_have_their_published_sizes(shape_of, name, billions, cache_bytes):
    assert round(shape_of(name).parameters / 1e9, 2) == billions
    assert 2 * shape_of(name).keys_and_values == cache_bytes


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2", "bloom"])
def test_a_shape_has_the_cache_and_the_adapter_of_the_real_model(tmp_path, architecture):
    shape = ModelShape.read(build_model(tmp_path, architecture))
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    layers = model(torch.tensor([[1]]), use_cache=True).past_key_values.layers
    assert shape.keys_and_values == sum(layer.keys.numel() + layer.values.numel() for layer in layers)
    one_kind = next(iter(shape.linear_layers)).rpartition(".")[2]
    for lora in LoraConfig(rank=3), LoraConfig(rank=2, target_modules=[one_kind]):
        adapted = Adapter(lora, ModelSource("tiny", tmp_path, "sha256:0"), torch.device("cpu"), 0).model
        assert shape.adapter(lora) == sum(each.numel() for each in adapted.parameters() if each.requires_grad)


def test_a_token_meets_only_its_own_experts(tmp_path):
    def shape(experts, chosen):
        sizes = ARCHITECTURES["llama"] | {"num_experts": experts, "num_experts_per_tok": chosen}
        return ModelShape.read(build_model(tmp_path, "qwen3_moe", moe_intermediate_size=24, **sizes))

    few, many, busy = shape(4, 2), shape(16, 2), shape(4, 3)
    assert many.parameters - few.parameters == few.layers * 12 * few.width * (3 * 24 + 1)
    assert many.activations - few.activations == few.layers * 12  # The router's further outputs.
    assert many.expert_activations == few.expert_activations
    assert busy.expert_activations == few.layers * 3 * (2 * few.width + 3 * 24)


@pytest.mark.parametrize(
    ("name", "dtype", "lora"),
    [("gpt_oss", "bfloat16", None), ("gemma4_moe", "float32", None), ("qwen3_moe", "float32", {"rank": 2})],
)
def test_the_estimate_has_what_experts_keep_for_the_backward_pass(tmp_path, name, dtype, lora):
    """By what a third choice adds, since the rest of a tiny model is unlike a real one."""

    def estimated_and_kept(choices):
        key = "top_k_experts" if name == "gemma4_moe" else "num_experts_per_tok"
        folder, kept = build_family(tmp_path / str(choices), name, **{key: choices}), {}
        scorer = make_trainer(folder, dtype=dtype, lora=lora)._trained.scorer
        with saved_tensors_hooks(lambda each: kept.setdefault(each.data_ptr(), each), lambda each: each):
            scorer.states(build_rows([tuple(range(40))]))
        estimated = kept_bytes(ModelShape.read(folder), "cpu", dtype, is_adapted=bool(lora))
        return torch.tensor([40 * estimated, sum(each.nbytes for each in kept.values())])

    estimated, kept = estimated_and_kept(3) - estimated_and_kept(2)
    assert 0.8 < estimated / kept < 1.2


@pytest.mark.parametrize(
    ("kind", "count", "sizes"),
    [
        ("delta rule", "linear_num_value_heads", {"linear_key_head_dim": 128, "linear_value_head_dim": 128}),
        ("mamba2", "mamba_num_heads", {"ssm_state_size": 128, "mamba_head_dim": 64}),
    ],
)
def test_the_estimate_has_what_a_scan_keeps_for_the_backward_pass(tmp_path, kind, count, sizes):
    """By what four more heads of a real model's size add."""

    def estimated_and_kept(heads):
        folder, kept = build_hybrid(tmp_path / str(heads), kind, **sizes, **{count: heads}), {}
        scorer = make_trainer(folder)._trained.scorer
        with saved_tensors_hooks(lambda each: kept.setdefault(each.data_ptr(), each), lambda each: each):
            scorer.states(build_rows([tuple(range(256))]))
        estimated = kept_bytes(ModelShape.read(folder), "cpu", "float32", is_adapted=False)
        return torch.tensor([256 * estimated, sum(each.nbytes for each in kept.values())])

    estimated, kept = estimated_and_kept(8) - estimated_and_kept(4)
    assert 0.8 < estimated / kept < 1.2


def test_each_part_is_counted_on_the_device_that_holds_it(shape_of):
    shape, flags = shape_of("Qwen3-8B"), [*LEAN, "--trainer.loss.kl-coef", 0.1, "--ckpt"]
    config = in_bfloat16(*flags, "--trainer.workers", 4, "--trainer.device", "cuda:1")
    parts = estimate(config, shape, h100s(5)).parts
    assert parts["cuda:1"] == parts["cuda:4"]
    state = sum(parts["cuda:1"][name] for name in ("weights", "gradients", "optimizer", "reference"))
    assert state == 18 * shape.parameters / 4
    assert "weights" not in parts["cuda:0"]
    assert parts["cuda:0"]["server's weights"] == 2 * shape.parameters
    assert parts["cuda:0"]["server's cache"] == 4 * GIB
    assert parts["cpu"]["checkpoint copy"] == 12 * shape.parameters

    lora = estimate(in_bfloat16(*flags, "--trainer.lora"), shape, h100s()).parts["cuda:0"]
    assert "reference" not in lora
    assert lora["weights"] == pytest.approx(2 * shape.parameters, rel=0.02)
    assert lora["optimizer"] == 8 * shape.adapter(LoraConfig())


@pytest.mark.parametrize(("name", "flags"), [("Qwen3-8B", ["--trainer.lora"]), ("Qwen3-1.7B", [])])
def test_what_should_fit_one_gpu_does_with_room_to_spare(shape_of, name, flags):
    config = settle_sizes(in_bfloat16("--orchestrator.seq-len", 4096, *flags), shape_of(name), h100s())
    assert estimate(config, shape_of(name), h100s()).peak("cuda:0") < 0.85 * 79 * GIB
    assert config.inference.cache_gb == 16


@pytest.mark.parametrize(
    ("line", "file"), [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/memory.limit_in_bytes")]
)
def test_a_jobs_limit_counts_at_any_level_of_its_control_group(tmp_path, line, file):
    (tmp_path / "groups").write_text(f"1:name=systemd:/\n{line}\n")
    for name, text in {"job/step/memory.max": "max\n", file: "123456\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert _host_memory(tmp_path / "groups", tmp_path) == 123456 < Machine.here().host


def test_vllm_on_the_trainers_gpu_shares_it_only_with_a_trainer_at_rest(shape_of):
    shape, flags = shape_of("Qwen3-1.7B"), ["--inference.engine", "vllm", "--orchestrator.seq-len", 16384]
    config = settle_sizes(in_bfloat16(*flags, "--async-level", 0), shape, h100s())
    assert choices_in(config)["inference.cache_gb"] == 32
    parts = estimate(config, shape, h100s()).parts["cuda:0"]
    assert parts["server's cache"] and parts["optimizer"] and not parts["gradients"]

    apart = settle_sizes(in_bfloat16(*flags, "--inference.gpus", "[1]"), shape, h100s(2))
    assert "inference.cache_gb" not in choices_in(apart)
    assert "cuda:1" not in estimate(apart, shape, h100s(2)).parts
