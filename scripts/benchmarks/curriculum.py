"""The rollouts and the time that each buffer takes to the held-out reward that `simple` ends at."""

import json
import math
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

import numpy as np
from benchmarks._duel import MODEL, measure
from benchmarks._figures import meets, spread
from benchmarks._mixed_tasks import write_task

BATCH, GROUP, SEEDS, RUNS_AT_ONCE = 32, 8, (0, 1, 2), 2
STEPS = {"numbers": 40, "alike": 20, "words": 40}
"""Of `simple`. `guided` was tuned on `words` alone."""

THREE_SEEDS = {"adaptive": "adaptive", "guided": "guided"}
WITHOUT = {
    "choosing": "--no-buffer.choose",
    "stopping early": "--no-buffer.stop-early",
    "replay": "--no-buffer.replay",
    "help": "--buffer.max-help 0",
}


def alone(idea: str) -> str:
    return " ".join(["guided", *(flag for other, flag in WITHOUT.items() if other != idea)])


ONE_SEED = {
    "online-difficulty": "online-difficulty",
    "difficulty-pool": "difficulty-pool",
    "replay": "replay",
    **{f"guided, {idea} alone": alone(idea) for idea in ("choosing", "stopping early", "replay")},
    "guided, help alone, with solutions": f"{alone('help')} --buffer.solution-column worked",
}


@dataclass(frozen=True)
class Point:
    """An evaluation, and what the steps before it cost. Evaluating itself is not counted."""

    rollouts: int
    seconds: float
    reward: float


Curve = list[Point]


def main() -> bool:
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(RUNS_AT_ONCE) as pool:
        verdicts = [compare(task, Path(scratch), pool) for task in STEPS]
    return all(verdicts)


def compare(task: str, folder: Path, pool: ThreadPoolExecutor) -> bool:
    """A run ends at the target, or once it has sampled as much as `simple`. On `alike`, only then."""
    args, budget = task_args(*write_task(task, folder)), STEPS[task] * BATCH
    baseline = [pool.submit(train, args, "simple", seed, budget, lambda: math.inf) for seed in SEEDS]

    def target() -> float:
        is_known = all(each.done() for each in baseline)
        return fmean(each.result()[-1].reward for each in baseline) if is_known else math.inf

    enough = (lambda: math.inf) if task == "alike" else target
    runs = {"simple": baseline}
    for buffers, seeds in ((THREE_SEEDS, SEEDS), (ONE_SEED, SEEDS[:1])):
        for name, flags in buffers.items():
            if task != "alike" or name == "guided":
                runs[name] = [pool.submit(train, args, flags, seed, budget, enough) for seed in seeds]
    ends = [each.result()[-1] for each in baseline]
    print(
        f"{task}: simple ends at {target():.3f} ({', '.join(f'{end.reward:.3f}' for end in ends)}), "
        f"after {budget:,} rollouts and {median(end.seconds for end in ends):.0f} s."
    )
    curves = {}
    for name, futures in runs.items():
        curves[name] = [each.result() for each in futures]
        print(f"  {name}: " + "; ".join(describe(curve, target()) for curve in curves[name]), flush=True)
        for curve in curves[name]:
            print("      " + " ".join(f"{point.rollouts}:{point.reward:.2f}" for point in curve), flush=True)
    if task == "alike":
        # Both end near the top, where the first to pass a mark is a matter of chance.
        simple, guided = (
            [mean_reward(each, budget) for each in curves[name]] for name in ("simple", "guided")
        )
        print(f"The mean held-out reward of simple on the way: {spread(simple)}.")
        return meets("That of guided", guided, at_least=min(simple))
    shares = [rollouts_to(curve, target()) / budget for curve in curves["guided"]]
    return meets("The rollouts of guided, as a share", shares, at_most=0.5)


def task_args(data: Path, held_out: Path) -> list[str]:
    settings = {
        "model-name": MODEL,
        "data": data,
        "reward": "exact",
        "async-level": 0,
        "max-steps": 1000,
        "trainer.optim.lr": 1e-5,
        "trainer.threads": 1,
        "inference.threads": 1,
        "eval.interval": 4,
        "eval.rollouts-per-example": 2,
        "orchestrator.batch-size": BATCH,
        "orchestrator.rollouts-per-example": GROUP,
        "orchestrator.seq-len": 128,
        "orchestrator.sampling.max-tokens": 8,
        "orchestrator.sampling.stop": json.dumps(["\n"]),
        "orchestrator.environment.args.eval-dataset-name": held_out,
    }
    flags = [word for key, value in settings.items() for word in (f"--{key}", str(value))]
    return [*flags, "--orchestrator.environment.args.raw-prompt"]


def train(args: Sequence[str], buffer: str, seed: int, budget: int, enough: Callable[[], float]) -> Curve:
    def is_done(rows: list[dict]) -> bool:
        return any(point.rollouts >= budget or point.reward >= enough() for point in curve_of(rows))

    with tempfile.TemporaryDirectory() as folder:
        own = ["--buffer.type", *buffer.split(), "--seed", str(seed), "--output-dir", folder]
        return curve_of(measure([sys.executable, "-m", "rl", *args, *own], Path(folder), is_done).rows)


def curve_of(rows: list[dict]) -> Curve:
    """Every rollout that was sampled counts, trained or not."""
    curve, rollouts, seconds = [], 0, 0.0
    for row in rows:
        rollouts += round(GROUP * row.get("draws", 0) - row.get("rollouts/not_sampled", 0))
        seconds += row.get("time/step", 0)
        if "eval/reward/mean" in row:
            curve.append(Point(rollouts, seconds, row["eval/reward/mean"]))
    return curve


def mean_reward(curve: Curve, budget: int) -> float:
    rollouts, rewards = [point.rollouts for point in curve], [point.reward for point in curve]
    return float(np.interp(np.arange(budget + 1), rollouts, rewards).mean())


def first_at(curve: Curve, target: float) -> Point | None:
    return next((point for point in curve if point.reward >= target), None)


def rollouts_to(curve: Curve, target: float) -> float:
    point = first_at(curve, target)
    return point.rollouts if point else math.inf


def describe(curve: Curve, target: float) -> str:
    if point := first_at(curve, target):
        return f"{point.rollouts:,} rollouts in {point.seconds:.0f} s"
    return f"not reached, {curve[-1].reward:.2f} after {curve[-1].rollouts:,} in {curve[-1].seconds:.0f} s"
