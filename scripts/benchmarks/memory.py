"""The estimate of a run's peak memory against the measured one, and what fits one GPU of 80 GB."""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from benchmarks._duel import MODEL, measure
from benchmarks._figures import meets
from benchmarks._stories import story_args
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from rl.cli.settings.resolve import resolve_settings
from rl.model.devices import cpu_has_bfloat16
from rl.run.memory.check import settle
from rl.run.memory.choose import settle_sizes
from rl.run.memory.estimate import estimate
from rl.run.memory.machine import GIB, HOST, Machine
from rl.run.memory.shape import ModelShape
from rl.run.resume.choices import choices_in
from rl.run.resume.plan import LaunchPlan

NEW_TOKENS, STEPS = 12, 2
BFLOAT16 = "--trainer.dtype bfloat16 --inference.dtype bfloat16"
FLOAT32 = "--trainer.dtype float32 --inference.dtype float32"
SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
)
QWEN3 = {"vocab_size": 151936, "head_dim": 128, "max_position_embeddings": 40960}


@dataclass(frozen=True)
class Case:
    name: str
    sizes: tuple[int, ...]
    prompt_tokens: int
    rollouts: int
    flags: str
    experts: int = 0
    """Of which a token meets four."""


CASES = [
    Case("135M with checkpoints", (30, 576, 1536, 9, 3), 200, 16, f"{BFLOAT16} --ckpt.interval 1"),
    Case("360M", (32, 960, 2560, 15, 5), 500, 8, BFLOAT16),
    Case("1.1B with LoRA", (16, 2048, 8192, 32, 8), 32, 32, f"{BFLOAT16} --trainer.lora"),
    Case("190M with experts", (8, 576, 384, 9, 3), 500, 8, FLOAT32, experts=30),
]


def main() -> bool:
    print(f"  This CPU {'has' if cpu_has_bfloat16() else 'emulates'} bfloat16.")
    verdicts = [compare(case) for case in CASES]
    verdicts.append(fits_one_gpu("Qwen3-8B with LoRA", (36, 4096, 12288, 32, 8), False, "--trainer.lora"))
    verdicts.append(fits_one_gpu("Qwen3-1.7B, whole", (28, 2048, 6144, 16, 8), True, ""))
    return all(verdicts)


def compare(case: Case) -> bool:
    """Rollouts are as long as `seq_len` allows, which is what the estimate assumes."""
    with tempfile.TemporaryDirectory() as scratch:
        model, folder = write_random_model(Path(scratch) / "model", case), Path(scratch) / "run"
        lengths = {"prompt_tokens": case.prompt_tokens, "new_tokens": NEW_TOKENS}
        args = story_args(Path(scratch), **lengths, steps=STEPS, rollouts=case.rollouts)
        args += ["--model-name", str(model), "--output-dir", str(folder), "--trainer.device", "cpu"]
        args += ["--inference.device", "cpu", *case.flags.split()]
        args += ["--orchestrator.seq-len", str(case.prompt_tokens + NEW_TOKENS)]
        shape, machine = ModelShape.read(model), Machine.here()
        expected = estimate(
            settle(LaunchPlan(resolve_settings(args).config, None), shape, machine), shape, machine
        )
        run = measure([sys.executable, "-m", "rl", *args], folder, lambda rows: False)
    assert all(run.column("grad_norm")), "A step without a gradient needs less memory."
    print(f"  {case.name}: measured {run.peak_bytes / GIB:.1f} GiB, estimated {expected.describe(HOST)}")
    is_met = meets("The estimate's error", [abs(expected.peak(HOST) / run.peak_bytes - 1)], at_most=0.2)
    if "--trainer.lora" in case.flags:
        multiple = run.peak_bytes / (2 * shape.parameters)
        is_met &= meets("The peak, in multiples of the bfloat16 weights", [multiple], at_most=3)
    return is_met


def write_random_model(folder: Path, case: Case) -> Path:
    """With the vocabulary, the tied embedding and the stored precision of the other benchmarks' model."""
    config = AutoConfig.from_pretrained(MODEL, **dict(zip(SIZES, case.sizes, strict=True)))
    if case.experts:
        same = {key: getattr(config, key) for key in (*SIZES, "vocab_size", "tie_word_embeddings")}
        config = AutoConfig.for_model(
            "mixtral", **same, num_local_experts=case.experts, num_experts_per_tok=4
        )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return folder


def fits_one_gpu(name: str, sizes: tuple[int, ...], is_tied: bool, flags: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        settings = QWEN3 | dict(zip(SIZES, sizes, strict=True))
        AutoConfig.for_model("qwen3", tie_word_embeddings=is_tied, **settings).save_pretrained(folder)
        shape = ModelShape.read(Path(folder))
    args = f"--model-name {name.split()[0]} --orchestrator.seq-len 4096 {BFLOAT16} {flags}".split()
    machine = Machine(256 * GIB, (80 * 10**9,))
    config = settle_sizes(resolve_settings(args).config, shape, machine)
    expected = estimate(config, shape, machine)
    print(f"  {name}, never run: {expected.describe('cuda:0')}, with {choices_in(config)}")
    return meets("The estimate, in GB", [expected.peak("cuda:0") / 1e9], at_most=80)
