"""How a step's time and memory grow with the batch and the sequence, and the trainer's FLOP/s."""

import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from benchmarks._duel import MODEL, measure
from benchmarks._figures import meets
from benchmarks._stories import story_args
from transformers import AutoConfig

from rl.model.kernels.linear import project_into

NEW_TOKENS, GROUP = 8, 8


@dataclass(frozen=True)
class Step:
    seconds: float
    peak_bytes: int
    operations: float
    """The trainer's multiplications and additions, with each shared token once, and causal attention."""
    gradient_seconds: float


def main() -> bool:
    short, many, long = step(GROUP, 200), step(10 * GROUP, 200), step(GROUP, 2000)
    ceiling = matmul_rate()
    print(f"  Matmul: {ceiling / 1e9:.0f} GFLOP/s.")
    for name, each in {"8 x 200 tokens": short, "80 x 200": many, "8 x 2,000": long}.items():
        rate = each.operations / each.gradient_seconds
        print(
            f"  {name}: {each.seconds:.1f} s, peak {each.peak_bytes / 1e9:.2f} GB, "
            f"trainer {rate / 1e9:.0f} GFLOP/s ({rate / ceiling:.0%})"
        )
    needed = round(long.operations / short.operations, 1)
    verdicts = [
        meets("Time at 10 times the batch", [many.seconds / short.seconds], at_most=10),
        meets("Memory at 10 times the batch", [many.peak_bytes / short.peak_bytes], at_most=10),
        meets("Time at 10 times the prompt", [long.seconds / short.seconds], at_most=needed),
        meets("Memory at 10 times the prompt", [long.peak_bytes / short.peak_bytes], at_most=10),
    ]
    return all(verdicts)


def step(rollouts: int, prompt_tokens: int) -> Step:
    """The second step of a run: the first also pays for fresh memory."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "run"
        args = story_args(
            Path(scratch), prompt_tokens=prompt_tokens, new_tokens=NEW_TOKENS, steps=2, rollouts=rollouts
        )
        run = measure([sys.executable, "-m", "rl", *args, "--output-dir", folder], folder, lambda rows: False)
    row, model = run.rows[-1], AutoConfig.from_pretrained(MODEL)
    width, key_width = model.hidden_size, model.num_key_value_heads * model.head_dim
    layer = width * (2 * width + 2 * key_width + 3 * model.intermediate_size + prompt_tokens)
    products = row["tokens/computed"] * model.num_hidden_layers * layer
    products += row["tokens/trained"] * width * model.vocab_size
    return Step(row["time/step"], run.peak_bytes, 6 * products, row["time/gradient"])


def matmul_rate(size: int = 2048) -> float:
    """The best of a few large products, by either of torch's libraries."""
    square, out, times = torch.randn(size, size), torch.zeros(size, size), []
    for multiply in [
        lambda: torch.mm(square, square, out=out),
        lambda: project_into(out, square, square),
    ] * 8:
        started = time.perf_counter()
        multiply()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)
