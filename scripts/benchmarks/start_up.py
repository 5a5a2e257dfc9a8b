"""`rl --help` and `rl --dry-run`, against `import torch`."""

import subprocess
import sys
import time
from pathlib import Path

from benchmarks._duel import REVERSE_TEXT
from benchmarks._figures import meets, spread

ROUNDS = 9


def main() -> bool:
    rl = Path(sys.executable).with_name("rl")
    commands = {
        "import torch": [sys.executable, "-c", "import torch"],
        "rl --help": [rl, "--help"],
        "rl --dry-run": [rl, *REVERSE_TEXT, "--dry-run"],
    }
    rounds = [{name: seconds(command) for name, command in commands.items()} for _ in range(ROUNDS)]
    for name in commands:
        print(f"  {name}: {spread([times[name] for times in rounds])} s")
    verdicts = [
        meets(f"{name}, as a share", [times[name] / times["import torch"] for times in rounds], at_most=0.2)
        for name in list(commands)[1:]
    ]
    return all(verdicts)


def seconds(command: list) -> float:
    started = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True, timeout=120)
    return time.perf_counter() - started
