"""The first steps of the shipped reverse-text config, here and in TRL's GRPOTrainer."""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

import psutil

from orchestrator.environments.factory import build_environment
from rl.settings.resolve import resolve_settings

STEPS = 10
CONFIGS = Path(__file__).parents[2] / "configs" / "reverse_text"
ARGS = ["--trainer", f"@{CONFIGS}/train.toml", "--orchestrator", f"@{CONFIGS}/orch.toml"]


@dataclass(frozen=True)
class Measured:
    rows: list[dict]
    wall_seconds: float
    peak_bytes: int

    @property
    def step_seconds(self) -> list[float]:
        return [row["time/step"] for row in self.rows]

    def __str__(self) -> str:
        steps, rewards = self.step_seconds, [row["reward/mean"] for row in self.rows]
        return (
            f"{sum(steps):6.1f} s in steps (median {median(steps):.1f}, "
            f"{min(steps):.1f} to {max(steps):.1f}), {self.wall_seconds:.1f} s from launch to exit, "
            f"peak {self.peak_bytes / 1e9:.2f} GB, "
            f"reward {fmean(rewards[:3]):.2f} -> {fmean(rewards[-3:]):.2f}"
        )


def main() -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        here, there = Path(scratch) / "rl", Path(scratch) / "trl"
        ours = measure(
            [sys.executable, "-m", "rl", *ARGS, "--max-steps", str(STEPS), "--output-dir", here], here
        )
        print(f"rl : {ours}", flush=True)
        there.mkdir()
        (there / "work.json").write_text(json.dumps(describe_work(here)))
        theirs = measure([sys.executable, "-P", Path(__file__).with_name("_trl_run.py"), there], there)
        print(f"TRL: {theirs}")
    speed, memory = sum(theirs.step_seconds) / sum(ours.step_seconds), ours.peak_bytes / theirs.peak_bytes
    print(
        f"The first {STEPS} steps are {speed:.1f}x as fast (target 4), or "
        f"{theirs.wall_seconds / ours.wall_seconds:.1f}x from launch to exit, in {memory:.2f} of the memory."
    )
    return speed >= 4 and memory < 1


def describe_work(run: Path) -> dict:
    """Our settings, and the problems that our run drew, in its order."""
    config = resolve_settings(ARGS).config
    group = config.orchestrator.rollouts_per_example
    logs = [read_rows(run / "rollouts" / f"step_{step}.jsonl") for step in range(1, STEPS + 1)]
    environment = build_environment(config.orchestrator.environments[0])
    problems = [environment.problem("", {"prompt": row["prompt"]}) for log in logs for row in log[::group]]
    return {
        "model": config.model.name,
        "steps": STEPS,
        "lr": config.trainer.optim.lr,
        "batch_size": config.orchestrator.batch_size,
        "group": group,
        "max_tokens": config.orchestrator.sampling.max_tokens,
        "rows": [
            {"prompt": asyncio.run(environment.messages(problem)), "answer": problem.answer}
            for problem in problems
        ],
    }


def measure(command: list, folder: Path) -> Measured:
    """Memory is the resident size summed over all processes, so shared libraries count once for each."""
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
        try:
            while process.poll() is None and time.perf_counter() - started < 3600:
                with suppress(psutil.NoSuchProcess):
                    family = [process, *process.children(recursive=True)]
                    peak = max(peak, sum(member.memory_info().rss for member in family))
                time.sleep(0.1)
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        if process.wait(30):
            log.seek(0)
            sys.exit(log.read())
    return Measured(read_rows(folder / "metrics.jsonl"), time.perf_counter() - started, peak)


def read_rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]
