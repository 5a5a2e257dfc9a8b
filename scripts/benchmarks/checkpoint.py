"""How long a save holds up training, against one in-memory copy of the same state."""

import tempfile
import time
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch
from benchmarks._duel import REVERSE_TEXT
from safetensors.torch import load_file

from rl.cli import main as rl
from rl.orchestrator.checkpoint.manager import CheckpointManager

SAVES = 5


def main() -> bool:
    stalls, commits = [], []
    with (
        tempfile.TemporaryDirectory() as scratch,
        patch.object(CheckpointManager, "save", timed(CheckpointManager.save, stalls)),
        patch.object(CheckpointManager, "_commit", timed(CheckpointManager._commit, commits)),
    ):
        flags = [
            "--max-steps",
            str(2 * SAVES),
            "--ckpt.interval",
            "2",
            "--ckpt.keep",
            "1",
            "--log.level",
            "error",
        ]
        if status := rl([*REVERSE_TEXT, *flags, "--output-dir", scratch]):
            raise SystemExit(status)
        files = Path(scratch).glob("checkpoints/step_*/**/*.safetensors")
        state = [tensor.clone() for file in files for tensor in load_file(file).values()]
    copies = []
    for _ in range(SAVES):
        timed(lambda: [torch.clone(tensor) for tensor in state], copies)()
    ratio = median(stalls) / median(copies)
    print(f"The state is {sum(tensor.nbytes for tensor in state) / 1e9:.2f} GB. Median (range), in s:")
    for name, seconds in [
        ("an in-memory copy", copies),
        ("a save's stall", stalls),
        ("its commit, behind", commits),
    ]:
        print(f"  {name:<20}{median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})")
    print(f"A save stalls training for {ratio:.2f} copies (target: at most 2).")
    return ratio <= 2


def timed(function, seconds: list[float]):
    def call(*arguments):
        started = time.perf_counter()
        result = function(*arguments)
        seconds.append(time.perf_counter() - started)
        return result

    return call
