"""ILQL on random walks, through the command and its server; and training memory under windows."""

import json
import multiprocessing
import random
import resource
import runpy
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]
WALKS = ROOT / "examples" / "random_walks.py"
# Without its kernels, Mamba's backward pass takes time in the square of the length.
WINDOWS = {"llama": 256, "mamba": 48}
MODELS = {
    "llama": {"hidden_size": 256, "intermediate_size": 1024, "max_position_embeddings": 4096},
    "mamba": {"hidden_size": 128, "state_size": 16},
}


def main() -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        return all([random_walks(Path(scratch)), *(memory(Path(scratch) / name, name) for name in MODELS)])


def random_walks(folder: Path) -> bool:
    data = runpy.run_path(str(WALKS))["prepare"](folder / "random_walks")
    steered, plain = (optimality(folder, *flags) for flags in ([], ["--trainer.ilql.beta", "0"]))
    print(f"Random walks: the data {data:.3f}, ILQL {steered:.3f}, at beta 0 {plain:.3f}.")
    print("  Targets: the data under 0.5; ILQL at least 0.85, and 0.2 above beta 0.")
    return data < 0.5 and steered >= max(0.85, plain + 0.2)


def optimality(folder: Path, *flags: str) -> float:
    configs = ROOT / "configs" / "ilql"
    files = ["--trainer", f"@{configs / 'train.toml'}", "--orchestrator", f"@{configs / 'orch.toml'}"]
    command = [sys.executable, "-m", "rl", *files, "--orchestrator.environment.id", str(WALKS), *flags]
    subprocess.run([*command, "--log.level", "error"], cwd=folder, check=True, timeout=1800)
    return json.loads((folder / "outputs/metrics.jsonl").read_text().splitlines()[-1])["eval/reward/mean"]


def memory(folder: Path, architecture: str) -> bool:
    from tests.support.models import build_model

    build_model(folder, architecture, **MODELS[architecture])
    window = WINDOWS[architecture]
    cases = [(window, window), (10 * window, window), (10 * window, None)]
    # A process each, since a peak never falls.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        short, windowed, whole = (pool.submit(step_memory, folder, *case).result(1800) for case in cases)
    print(
        f"{architecture}: a step on 10 windows' length takes {windowed / short:.2f} times the memory of "
        f"one window ({short:.0f} MB), and {whole / short:.1f} times without windows. Target: under 1.5."
    )
    return windowed < 1.5 * short


def step_memory(folder: Path, length: int, window: int | None) -> float:
    """By how many megabytes one step raises the peak."""
    from tests.support.samples import make_sample, make_trace, make_trainer, train

    windows = {"max_seq_len": window, "burn_in_len": window // 4} if window else {}
    trainer = make_trainer(folder, micro_batch_tokens=window or length, **windows)
    train(trainer, [make_sample(make_trace([0], [1, 2]))])
    before = peak()
    train(trainer, [make_sample(make_trace([0], random.Random(0).choices(range(256), k=length - 1)))])
    return peak() - before


def peak() -> float:
    status = Path("/proc/self/status")
    if status.exists():  # On Linux, getrusage would start from the parent's peak.
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1e3
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
