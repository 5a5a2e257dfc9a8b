"""Buffers at scale, and the sampling that `adaptive` saves. Each target is a ratio within this run."""

import gc
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset
from pydantic import TypeAdapter

from rl.buffers.base import Buffer
from rl.buffers.best import BestRollouts
from rl.buffers.config import BUILT_IN_BUFFERS, BufferConfig
from rl.buffers.factory import build_buffer
from rl.buffers.history import History
from rl.buffers.storage.reading import GUIDED_KEYS
from rl.buffers.storage.writing import ExportedRows, buffer_rows, number_column, write_folder
from rl.cli.audit.findings import Kind
from rl.cli.audit.run import audit
from rl.core.records import DrawPlan, Group, Origin, Problem, Rollout
from rl.core.stateful import Slot
from rl.data.problems import Catalog, ProblemSet

SMALL, LARGE = 100_000, 1_000_000
GROUPS, ROLLOUTS = 32, 8


def main() -> bool:
    """Print the figures, and say whether every target was met."""
    with tempfile.TemporaryDirectory() as scratch:
        met = scale(Path(scratch)) & chat_scale(Path(scratch))
    return adaptive() and met


def scale(folder: Path) -> bool:
    small, large = (make_problems(size, folder / f"problems-{size}") for size in (SMALL, LARGE))
    _, one_pass = timed(lambda: sum(1 for _ in large))
    print(f"{LARGE:,} problems with no id column, {large.data.nbytes / 1e6:.0f} MB")
    print(f"One plain pass over the rows takes {one_pass:.1f} s. In brackets: the fraction of that.")
    met = True
    cases = [(kind, kind, small, large, True) for kind in BUILT_IN_BUFFERS]
    for kind, keys in (("guided", GUIDED_KEYS), ("adaptive", ["spread"])):
        seen = [with_history(rows, folder / f"{kind}-{len(rows)}", keys) for rows in (small, large)]
        cases.append((f"{kind}, all tried", kind, *seen, False))
    for name, kind, few, many, from_scratch in cases:
        with tempfile.TemporaryDirectory(dir=folder) as checkpoint:
            met &= measure(name, kind, few, many, from_scratch, Path(checkpoint), one_pass)
    time_audit(folder / f"adaptive-{LARGE}", folder / f"problems-{SMALL}", seen[1], one_pass)
    return met


def time_audit(buffer: Path, test_set: Path, rows: Dataset, one_pass: float) -> None:
    """The test set overlaps in all of its problems, and every group agrees against its reference."""
    samples = buffer.with_name("samples.jsonl")
    with samples.open("w") as file:
        for number, problem_id in enumerate(rows[:SMALL]["problem_id"]):
            row = {
                "problem_id": problem_id,
                "completion": f"It is {number}.",
                "reward": 0,
                "scores": {"number": 0},
            }
            file.write((json.dumps(row) + "\n") * ROLLOUTS)
    options = {"solved_at": 1, "samples": samples, "held_out": str(test_set), "trust_code": False}
    found, took = timed(lambda: audit(str(buffer), list(Kind), **options))
    counts = ", ".join(f"{len(check.findings):,} {kind}" for kind, check in found.checks.items())
    print(f"  Audit with {SMALL * ROLLOUTS:,} rollouts: {took:.1f} s ({took / one_pass:.2f}); {counts}")


def chat_scale(folder: Path) -> bool:
    """Nested values from a JSONL file are held as JSON text, which has to be parsed for the ids."""
    small, large = (make_problems(size, folder / f"chats-{size}", chat=True) for size in (SMALL, LARGE))
    _, one_pass = timed(lambda: sum(1 for _ in large))
    print(f"The same with chat prompts in a JSON column. One plain pass takes {one_pass:.1f} s.")
    return measure("difficulty-pool", "difficulty-pool", small, large, True, folder / "checkpoint", one_pass)


def measure(
    name: str, kind: str, few: Dataset, many: Dataset, from_scratch: bool, checkpoint: Path, one_pass: float
) -> bool:
    before = arrow_memory()
    buffer, start = timed(lambda: start_buffer(kind, many, from_scratch))
    arrow = arrow_memory() - before
    small_step, large_step = step_times(start_buffer(kind, few, from_scratch), buffer)
    write, pause = timed(buffer.snapshot)
    _, save = timed(lambda: write(Slot(checkpoint, "buffer")))
    _, resume = timed(lambda: start_buffer(kind, many, from_scratch).load(checkpoint))
    times = {"start": start, "save": pause + save, "resume": resume}
    met = (
        max(times.values()) < one_pass / 4 and large_step < 1.5 * small_step and arrow < many.data.nbytes / 4
    )
    print(f"  {name}: {'met' if met else 'MISSED'}")
    print("    " + ", ".join(f"{what} {took:.2f} s ({took / one_pass:.2f})" for what, took in times.items()))
    print(
        f"    step {small_step * 1e3:.1f} ms at {SMALL:,} and {large_step * 1e3:.1f} ms at {LARGE:,}; "
        f"a save pauses {pause * 1e3:.0f} ms; Arrow holds {arrow / 1e6:.0f} MB in memory"
    )
    return met


def adaptive() -> bool:
    rng = random.Random(0)
    rates = [rng.choice([0.0, 1.0]) if rng.random() < 0.8 else rng.uniform(0.1, 0.9) for _ in range(1000)]
    dataset = Dataset.from_dict({"prompt": [f"q{n}" for n in range(len(rates))], "rate": rates})
    costs = {}
    for kind in ("online-difficulty", "adaptive"):
        buffer, drawn = start_buffer(kind, dataset), 0
        while drawn < len(dataset):
            drawn += len(step(buffer, rng))
        groups = [group for _ in range(50) for group in step(buffer, rng)]
        costs[kind] = len(groups) * ROLLOUTS / sum(len(set(group.rewards)) > 1 for group in groups)
    ratio = costs["adaptive"] / costs["online-difficulty"]
    print("Rollouts per useful group after one pass, where 80% of problems are always or never solved:")
    figures = ", ".join(f"{kind} {cost:.1f}" for kind, cost in costs.items())
    print(f"  {figures}; ratio {ratio:.2f}: {'met' if ratio <= 0.5 else 'MISSED'}")
    return ratio <= 0.5


def make_problems(size: int, folder: Path, chat: bool = False) -> Dataset:
    numbers = pa.array(np.arange(size)).cast(pa.string())
    prompts = pc.binary_join_element_wise("A train leaves the station at noon. " * 5, numbers, "")
    if chat:
        opening = '[{"role":"system","content":"Be brief."},{"role":"user","content":"'
        prompts = pc.binary_join_element_wise(opening, prompts, '"}]', "").cast(pa.json_())
    rates = np.random.default_rng(0).choice([0.0, 0.3, 0.5, 0.7, 1.0], size)
    table = pa.table({"prompt": prompts, "answer": numbers, "rate": rates})
    return on_disk(ExportedRows.whole(Dataset(table, fingerprint="benchmark")), folder)


def with_history(dataset: Dataset, folder: Path, keys: Sequence[str]) -> Dataset:
    """The hardest case: every problem has a full history, a best rollout, and metadata of its own."""
    history = History.blank(len(dataset))
    history.recent[:] = np.random.default_rng(0).random(history.recent.shape)
    history.attempts[:] = history.kept[:] = history.recent.shape[1]
    history.mean[:] = history.recent.mean(axis=1)
    numbers = {key: history.recent[:, at].round(3 if len(keys) > 1 else 15) for at, key in enumerate(keys)}
    catalog, metadata = Catalog(ProblemSet(dataset, Problem)), number_column(**numbers)
    best = BestRollouts.blank(len(dataset))
    best.rewards[:] = 0.5
    cell = json.dumps(
        {"reward": 0.5, "finish_reason": "stop", "policy_version": 0, "completion": "So it is 4. " * 8}
    )
    best.newer.update(dict.fromkeys(range(len(dataset)), cell))
    return on_disk(buffer_rows(catalog, history, metadata, [], best=best)[0], folder)


def on_disk(rows: ExportedRows, folder: Path) -> Dataset:
    write_folder(rows, folder)
    return Dataset.load_from_disk(str(folder))


def start_buffer(kind: str, dataset: Dataset, from_scratch: bool = True) -> Buffer:
    config = TypeAdapter(BufferConfig).validate_python({"type": kind, "from_scratch": from_scratch})
    problems = ProblemSet(dataset, lambda problem_id, row: Problem(problem_id, row["prompt"], info=row))
    return build_buffer(config, problems, seed=0, origin=Origin())


def step(buffer: Buffer, rng: random.Random) -> list[Group]:
    """Fill and release one batch, and return every group that was sampled for it."""
    sampled = []
    buffer.expire(0)
    while count := buffer.draws_needed(GROUPS):
        problems = buffer.sample_problems(count)
        groups = [attempt(problem, buffer._plan_draw(problem), rng) for problem in problems]
        buffer.update(groups)
        sampled += groups
    buffer.release(GROUPS)
    buffer.take_metrics()
    return sampled


def attempt(problem: Problem, plan: DrawPlan, rng: random.Random) -> Group:
    rewards = [float(rng.random() < problem.info["rate"]) for _ in range(ROLLOUTS)]
    rollout = Rollout(
        problem.id, "", "So it is 4.", (), 1.0, "stop", Origin(), help_tokens=int(bool(plan.help))
    )
    return Group(0, problem.id, tuple(replace(rollout, reward=reward) for reward in rewards))


def step_times(*buffers: Buffer) -> list[float]:
    """Median seconds a step. The buffers take turns, so that the machine's noise hits them alike."""
    rng = random.Random(0)
    rounds = [[timed(lambda each=each: step(each, rng))[1] for each in buffers] for _ in range(30)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def arrow_memory() -> int:
    """What Arrow has allocated, which leaves out memory-mapped rows."""
    gc.collect()
    return pa.total_allocated_bytes()


def timed(work: Callable):
    started = time.perf_counter()
    return work(), time.perf_counter() - started


if __name__ == "__main__":
    raise SystemExit(not main())
