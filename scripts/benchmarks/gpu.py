"""A step on one GPU, here and in TRL, on random weights. It has no target."""

import sys
import tempfile
from pathlib import Path
from statistics import median

import torch
from benchmarks._duel import MODEL, Measured, duel, fastest_trl, measure
from benchmarks._stories import story_args
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

# Changes to SmolLM2-135M's config. The larger one has the layers of Llama 3.2 1B.
SIZES = {
    "135M": {},
    "1B": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "initializer_range": 0.02,
    },
}
WORK = {"long prompts": (512, 16), "long completions": (32, 128)}
STEPS = 4


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU.")
    print(f"On {torch.cuda.get_device_name()}. Medians, without the first step.")
    for size in SIZES:
        with tempfile.TemporaryDirectory() as scratch:
            model = build(Path(scratch) / "model", size)
            for work in WORK:
                print(f"{size}, {work}:", flush=True)
                compare(model, work)


def build(folder: Path, size: str) -> Path:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL, **SIZES[size]))
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return folder


def compare(model: Path, work: str) -> None:
    prompt_tokens, new_tokens = WORK[work]
    with tempfile.TemporaryDirectory() as scratch:
        args = story_args(Path(scratch), prompt_tokens=prompt_tokens, new_tokens=new_tokens, steps=STEPS)
        args += ["--model-name", str(model)]
        ours, theirs = duel(args, fastest_trl(args), is_done=_has_all_steps)
        folder = Path(scratch) / "unordered"
        command = [sys.executable, "-m", "rl", *args, "--no-trainer.deterministic", "--output-dir", folder]
        unordered = measure(command, folder, _has_all_steps)
    step, gradient = _seconds(ours, "step"), _seconds(ours, "gradient")
    print(f"  A step: {step:.2f} s, {_seconds(theirs, 'step') / step:.2f} times as fast as TRL's.")
    print(f"  Its gradient: {gradient:.2f} s, or {_seconds(unordered, 'gradient'):.2f} s in no fixed order.")


def _has_all_steps(rows: list[dict]) -> bool:
    return len(rows) == STEPS


def _seconds(run: Measured, part: str) -> float:
    return median(run.column(f"time/{part}")[1:])
