"""The schedules against one another, and the orchestrator under load. Whole runs of `rl`, in which a
stand-in server and a sleeping trainer take the place of the GPUs."""

import http.client
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from unittest import mock

import psutil
from benchmarks._slow_server import latency

from rl.core.seeds import derive_seed
from rl.orchestrator.clients.connection import allow_sockets
from rl.trainer.trainer import Trainer
from tests.support.models import build_model
from tests.support.runs import Runner, write_config

GROUPS, ROLLOUTS, STEPS, MEDIAN_SECONDS = 4, 8, 20, 0.12
IN_FLIGHT, LOAD_STEPS, LOAD_TOKENS = 2000, 6, 64
WARM_UP = 2
STREAMING = ("--orchestrator.schedule", "streaming")


@dataclass(frozen=True)
class Step:
    """How things stood as its training began."""

    seconds: float
    cpu_seconds: float
    memory: int


@dataclass(frozen=True)
class Bench:
    runner: Runner
    port: int

    def set_server(self, median: float, tokens: int, crowd: int = 0) -> int:
        """Returns the most requests that the server has had at once since the last call."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)) as connection:
            connection.request(
                "POST", "/setup", json.dumps({"median": median, "tokens": tokens, "crowd": crowd})
            )
            return json.load(connection.getresponse())["most_in_flight"]

    def run(self, name: str, training_seconds: float, *flags: object) -> tuple[list[Step], float]:
        """The steps, and the share of their rollouts that were dropped as stale."""
        steps = []

        def sleep(*_: object) -> dict[str, float]:
            steps.append(Step(time.perf_counter(), time.process_time(), psutil.Process().memory_info().rss))
            time.sleep(training_seconds)
            return {"loss": 0.0, "lr": 0.0, "grad_norm": 0.0}

        # The stand-in's logprobs are made up.
        common = [
            "--orchestrator.client.max-logprob-gap",
            100,
            "--orchestrator.rollouts-per-example",
            ROLLOUTS,
        ]
        with mock.patch.object(Trainer, "step", sleep):
            metrics = self.runner(name, *common, "--trainer.threads", 1, *flags).succeeded().metrics
        stale, trained = (
            sum(row.get(f"rollouts/{kind}", 0) for row in metrics) for kind in ("stale", "trained")
        )
        return steps, stale / (stale + trained)


def main() -> bool:
    """Print the figures, and say whether every target was met."""
    with tempfile.TemporaryDirectory() as scratch, slow_server() as port:
        root = Path(scratch)
        config = write_config(root / "run.toml", build_model(root / "model"), f"http://127.0.0.1:{port}/v1")
        bench = Bench(Runner(config, root), port)
        return compare_schedules(bench) & hold_load(bench)


def compare_schedules(bench: Bench) -> bool:
    bench.set_server(MEDIAN_SECONDS, tokens=4)
    training = fmean(slowest_of_batch(batch) for batch in range(STEPS))
    print(f"Batches of {GROUPS * ROLLOUTS}, with a log-normal latency whose median is {MEDIAN_SECONDS} s.")
    print(f"Training takes {training:.2f} s, as does a batch's slowest rollout on average.")
    schedules = {"synchronous": ("--async-level", 0), "async_level 1": (), "streaming": STREAMING}
    seconds = {}
    for name, flags in schedules.items():
        size = ("--max-steps", STEPS, "--orchestrator.batch-size", GROUPS * ROLLOUTS)
        steps, stale = bench.run(name, training, *size, *flags)
        seconds[name] = (steps[-1].seconds - steps[WARM_UP].seconds) / (STEPS - 1 - WARM_UP)
        speed = seconds["synchronous"] / seconds[name]
        print(f"  {name}: {seconds[name]:.3f} s a step, {speed:.2f}x; {stale:.1%} dropped as stale")
    met = seconds["streaming"] < seconds["async_level 1"] <= seconds["synchronous"] / 1.6
    print(f"  async_level 1 at 1.6x or more, and streaming ahead of it: {'met' if met else 'MISSED'}")
    return met


def hold_load(bench: Bench) -> bool:
    batch = IN_FLIGHT // 2
    bench.set_server(median=2.0, tokens=LOAD_TOKENS, crowd=IN_FLIGHT)
    flags = ["--max-steps", LOAD_STEPS, "--orchestrator.batch-size", batch, "--async-level", 2]
    flags += ["--buffer.max-age", 100, "--orchestrator.client.max-concurrent", IN_FLIGHT]
    steps, _ = bench.run("load", 0.0, *STREAMING, *flags, "--orchestrator.sampling.max-tokens", LOAD_TOKENS)
    most = bench.set_server(0.0, 1)
    first, last = steps[LOAD_STEPS // 3], steps[-1]
    rollouts = batch * (LOAD_STEPS - 1 - LOAD_STEPS // 3)
    # A rollout that stayed in memory would take over 4 kB.
    met = most >= IN_FLIGHT and last.memory - first.memory < 2000 * rollouts
    print(f"With {IN_FLIGHT:,} rollouts of {LOAD_TOKENS} tokens in flight: {'met' if met else 'MISSED'}")
    print(f"  the server had up to {most:,} requests at once")
    print(f"  memory: {first.memory / 1e6:.0f} MB, and {last.memory / 1e6:.0f} MB after {rollouts:,} more")
    speed, cpu_speed = (
        rollouts / (last.seconds - first.seconds),
        rollouts / (last.cpu_seconds - first.cpu_seconds),
    )
    print(f"  {speed:.0f} rollouts a second, and {cpu_speed:.0f} for each second of the orchestrator's CPU")
    return met


def slowest_of_batch(batch: int) -> float:
    draws = range(batch * GROUPS, (batch + 1) * GROUPS)
    seeds = (derive_seed(0, draw, index) for draw in draws for index in range(ROLLOUTS))
    return max(latency(seed, MEDIAN_SECONDS) for seed in seeds)


@contextmanager
def slow_server() -> Iterator[int]:
    """In a process of its own, so that its work is not counted as the orchestrator's."""
    allow_sockets(2 * IN_FLIGHT)
    command = [sys.executable, "-P", str(Path(__file__).with_name("_slow_server.py"))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield int(process.stdout.readline())
        finally:
            process.kill()
