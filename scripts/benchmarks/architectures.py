"""A step of expert models and hybrids, against a dense model of the same active size, on shared prompts."""

import json
import random
import string
import tempfile
from pathlib import Path
from statistics import median

from benchmarks._duel import ROUNDS, Measured, run_ours
from benchmarks._figures import meets, spread

from rl.model.experts import find_experts
from rl.model.loading import empty_model
from tests.support.architectures import FAMILIES
from tests.support.models import build_model

PROMPT_TOKENS, NEW_TOKENS, ROLLOUTS, GROUP, STEPS = 150, 32, 32, 8, 5
DENSE = "qwen3"

_SIZES = {
    "hidden_size": 256,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.02,
}
# A token meets 4 of 32 experts, as in gpt-oss-20b, so these models hold 7 times the dense one's weights.
MODELS = {
    DENSE: {"intermediate_size": 1024},
    "qwen3_moe": {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 256},
    "gpt_oss": {
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "intermediate_size": 256,
        "sliding_window": 128,
        "layer_types": 4 * ["sliding_attention", "full_attention"],
    },
    "qwen3_5": {
        "intermediate_size": 864,
        "layer_types": 2 * [*3 * ["linear_attention"], "full_attention"],
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 4,
    },
    # A mixer and an MLP, which elsewhere make one layer, are two here.
    "nemotron_h": {
        "num_hidden_layers": 16,
        "layers_block_type": 2 * [*3 * ["linear_attention", "mlp"], "full_attention", "mlp"],
        "intermediate_size": 1152,
        "mamba_num_heads": 8,
        "mamba_head_dim": 64,
        "ssm_state_size": 64,
        "n_groups": 1,
        "chunk_size": 128,
    },
}


def main() -> bool:
    runs = {name: [] for name in MODELS}
    with tempfile.TemporaryDirectory() as scratch:
        args = {name: prepare(Path(scratch), name) for name in MODELS}
        for _ in range(ROUNDS):
            for name in MODELS:
                print(name, flush=True)
                runs[name].append(run_ours(args[name], lambda rows: len(rows) >= STEPS - 1))
                print(f"       {cpu_time(runs[name][-1]):.2f} s of processor time a step", flush=True)
    dense, met = runs.pop(DENSE), []
    for name, own in runs.items():
        pairs = list(zip(own, dense, strict=True))
        print(
            f"{name}, to {DENSE} in processor time: {spread([cpu_time(a) / cpu_time(b) for a, b in pairs])}."
        )
        met.append(meets("  On the clock", [wall_time(a) / wall_time(b) for a, b in pairs], at_most=2))
    return all(met)


def wall_time(run: Measured) -> float:
    """Of a step, without the first, in which a run takes its memory."""
    return median(run.column("time/step")[1:])


def cpu_time(run: Measured) -> float:
    """The same in processor time, which other work on the machine changes far less."""
    first, *_, last = run.cpu_seconds
    return (run.cpu_seconds[last] - run.cpu_seconds[first]) / (last - first)


def prepare(folder: Path, name: str) -> list[str]:
    """Write the model and its problems, and return a run's flags. Each byte is a token."""
    model_type, settings = FAMILIES[name]
    model = build_model(folder / name, model_type, **{**settings, **_SIZES, **MODELS[name]})
    print(f"  {name}: {describe(model)}")
    rng, data = random.Random(0), folder / "problems.jsonl"
    # The chat template adds 19 tokens.
    texts = (
        "".join(rng.choices(string.ascii_letters, k=PROMPT_TOKENS - 19)) for _ in range(STEPS * ROLLOUTS)
    )
    data.write_text("".join(json.dumps({"prompt": text, "answer": text[:60]}) + "\n" for text in texts))
    flags = {
        "model-name": model,
        "data": data,
        "reward": "similarity",
        "max-steps": STEPS,
        "async-level": 0,
        "trainer.optim.lr": 1e-6,
        "orchestrator.batch-size": ROLLOUTS,
        "orchestrator.rollouts-per-example": GROUP,
        "orchestrator.seq-len": 256,
        "orchestrator.sampling.max-tokens": NEW_TOKENS,
    }
    return [word for key, value in flags.items() for word in (f"--{key}", str(value))]


def describe(path: Path) -> str:
    model = empty_model(path)
    total = active = model.num_parameters()
    for experts in find_experts(model):
        idle = 1 - model.config.num_experts_per_tok / experts.module.num_experts
        active -= idle * sum(weight.numel() for weight in experts.module.parameters())
    return f"{total / 1e6:.1f}M weights, of which a token meets {active / 1e6:.1f}M"
