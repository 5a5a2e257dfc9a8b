"""The same work here and in TRL's GRPOTrainer, one after the other, each in processes of its own."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from statistics import fmean, median

import psutil
from benchmarks._figures import meets, spread

from rl.buffers.factory import build_buffer
from rl.cli.settings.resolve import resolve_settings
from rl.core.concurrency import call_and_wait
from rl.core.records import Origin
from rl.model.devices import cpu_has_bfloat16
from rl.orchestrator.environments.task import load_task

CONFIGS = Path(__file__).parents[2] / "configs" / "reverse_text"
REVERSE_TEXT = ["--trainer", f"@{CONFIGS}/train.toml", "--orchestrator", f"@{CONFIGS}/orch.toml"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE = 3600
# A shared machine's speed drifts over minutes, which one pair of runs would report as a ratio.
ROUNDS = 3

IsDone = Callable[[list[dict]], bool]


@dataclass
class Measured:
    rows: list[dict] = field(default_factory=list)
    wall_seconds: float = 0.0
    """From the launch until the last of the rows was written."""
    peak_bytes: int = 0
    cpu_seconds: dict[int, float] = field(default_factory=dict)
    """What all processes had used, by the number of rows that there were."""

    def column(self, name: str) -> list[float]:
        return [row[name] for row in self.rows]

    def __str__(self) -> str:
        rewards = self.column("reward/mean")
        return (
            f"{len(self.rows)} steps in {self.wall_seconds:.1f} s from launch, "
            f"{spread(self.column('time/step'))} s a step, peak {self.peak_bytes / 1e9:.2f} GB, "
            f"{fmean(self.column('completion/mean_tokens')):.0f} new tokens a rollout, "
            f"reward {fmean(rewards[:3]):.2f} -> {fmean(rewards[-5:]):.2f}"
        )


@dataclass(frozen=True)
class TrlSettings:
    """Its weights are always float32."""

    bf16: bool
    rollouts_a_pass: int


def duel(
    args: Sequence[str], trl: TrlSettings, *, is_done: IsDone = lambda rows: False
) -> tuple[Measured, Measured]:
    """Ours, then TRL's."""
    ours = run_ours(args, is_done)
    print(f"       of a step, {_shares(ours)}", flush=True)
    return ours, run_trl(args, trl, is_done)


def run_ours(args: Sequence[str], is_done: IsDone) -> Measured:
    with tempfile.TemporaryDirectory() as scratch:
        ours = measure([sys.executable, "-m", "rl", *args, "--output-dir", scratch], Path(scratch), is_done)
    print(f"  rl : {ours}", flush=True)
    return ours


def run_trl(args: Sequence[str], trl: TrlSettings, is_done: IsDone) -> Measured:
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "work.json").write_text(json.dumps(_describe_work(args) | asdict(trl)))
        theirs = measure(
            [sys.executable, "-P", Path(__file__).with_name("_trl_run.py"), scratch], Path(scratch), is_done
        )
    print(f"  TRL: {theirs}, with {trl}", flush=True)
    return theirs


def fastest_trl(args: Sequence[str]) -> TrlSettings:
    """By its first step: the precision, and then the size of a pass."""

    @cache
    def seconds(trl: TrlSettings) -> float:
        return run_trl(args, trl, bool).rows[0]["time/step"]

    print("Finding TRL's fastest settings.", flush=True)
    # Without the instructions, bfloat16 products are at least three times slower.
    best = min((TrlSettings(bf16, 8) for bf16 in {cpu_has_bfloat16(), False}), key=seconds)
    best = min(best, replace(best, rollouts_a_pass=32), key=seconds)
    print(f"They are {best}.", flush=True)
    return best


def compare_steps(args: Sequence[str], *, target: float) -> bool:
    """Without the first step, in which both sides take their memory."""
    trl = fastest_trl(args)
    duels = [duel(args, trl) for _ in range(ROUNDS)]
    ours, theirs = (
        [median(run.column("time/step")[1:]) for run in side] for side in zip(*duels, strict=True)
    )
    print(f"Seconds a step: {spread(ours)} here, {spread(theirs)} in TRL.")
    ratios = [b / a for a, b in zip(ours, theirs, strict=True)]
    return meets("Speed of a step", ratios, at_least=target) & memory_meets_target(duels)


def memory_meets_target(duels: Sequence[tuple[Measured, Measured]]) -> bool:
    shares = [ours.peak_bytes / theirs.peak_bytes for ours, theirs in duels]
    return meets("Peak memory, as a share of TRL's", shares, at_most=0.7)


def measure(command: list, folder: Path, is_done: IsDone) -> Measured:
    """Memory is the resident size summed over all processes, so what they share counts once for each."""
    started, result = time.perf_counter(), Measured()
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
        try:
            while time.perf_counter() - started < PATIENCE:
                status = process.poll()
                with suppress(psutil.NoSuchProcess):
                    family = [process, *process.children(recursive=True)]
                    result.peak_bytes = max(result.peak_bytes, sum(each.memory_info().rss for each in family))
                if len(rows := _read_rows(folder / "metrics.jsonl")) > len(result.rows):
                    result.rows, result.wall_seconds = rows, time.perf_counter() - started
                    with suppress(psutil.NoSuchProcess):
                        result.cpu_seconds[len(rows)] = sum(sum(each.cpu_times()[:2]) for each in family)
                if status == 0 or is_done(rows):
                    return result
                if status is not None:
                    break
                time.sleep(0.2)
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()
            process.wait(30)
        log.seek(0)
        sys.exit(f"A run failed, or took over {PATIENCE} s:\n{log.read()}")


def _describe_work(args: Sequence[str]) -> dict:
    """Our settings, and the problems that our run will draw, in its order."""
    config = resolve_settings(list(args)).config
    settings = config.orchestrator
    with closing(load_task(settings.environment, holdout=None)) as task:
        buffer = build_buffer(settings.buffer, task.train, seed=config.seed, origin=Origin("", ""))
        problems = buffer.sample_problems(
            config.max_steps * settings.batch_size // settings.rollouts_per_example
        )
        rows = [
            {
                "prompt": call_and_wait(partial(task.environment(each).messages, each), 60),
                "answer": each.answer,
            }
            for each in problems
        ]
    return {
        "model": config.model.name,
        "seed": config.seed,
        "steps": config.max_steps,
        "lr": config.trainer.optim.lr,
        "batch_size": settings.batch_size,
        "group": settings.rollouts_per_example,
        "max_tokens": settings.sampling.max_tokens,
        "rows": rows,
    }


def _shares(ours: Measured) -> str:
    parts = {"sampling and hand-over": "time/sample", "gradient": "time/gradient", "update": "time/optimizer"}
    total = sum(ours.column("time/step")[1:])
    return ", ".join(f"{name} {sum(ours.column(key)[1:]) / total:.0%}" for name, key in parts.items())


def _read_rows(path: Path) -> list[dict]:
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in whole_lines]
