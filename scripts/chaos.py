#!/usr/bin/env python3
"""Kills the launcher or the server at seeded random moments, and compares each run with its twin."""

import argparse
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from bootstrap import ROOT, enter_venv

enter_venv("dev")

import psutil  # noqa: E402

from tests.support.runs import assert_twins, is_gone, launched, server_of, wait_for, write_config  # noqa: E402

BUFFERS = (
    ["simple"],
    ["online-difficulty", "--buffer.min-reward", "0.15", "--buffer.oversampling-factor", "1.5"],
    ["difficulty-pool", "--buffer.easy-border", "0.25", "--buffer.hard-border", "0.15"],
    ["adaptive"],
)
BLOWS = {"SIGKILL to the launcher": 5, "SIGKILL to the server": 4, "SIGTERM to the launcher": 1}
PATIENCE = 1800


class Round:
    """One configuration: its twin, and the run that is killed again and again."""

    def __init__(self, args: list[str], steps: int, folder: Path, rng: random.Random) -> None:
        self.args = [*args, "--max-steps", str(steps), "--ckpt.resume-step", "auto", "--ckpt.keep", "2"]
        # A grace that runs out is allowed to be inexact, and a slow machine must not cause that.
        self.args += ["--orchestrator.client.max-restarts", "100", "--ckpt.grace", str(PATIENCE)]
        self.steps, self.folder, self.rng = steps, folder, rng
        self.run, self.log = folder / "killed", folder / "log"
        self.tally: Counter[str] = Counter()

    def play(self, kills: int) -> Counter[str]:
        started = time.monotonic()
        with self.launch(self.folder / "twin") as twin:
            wait_for(lambda: lines(self.folder / "twin/history.jsonl") or twin.poll() is not None, PATIENCE)
            self.start_seconds = time.monotonic() - started
            self.expect(twin, 0)
        self.step_seconds = (time.monotonic() - started - self.start_seconds) / self.steps
        while not self.attack(kills):
            pass
        assert_twins(self.run, self.folder / "twin", self.steps)
        return self.tally

    def attack(self, kills: int) -> bool:
        """One launch. Whether it reached the end."""
        launches = content(self.run / "history.jsonl")
        with self.launch(self.run) as process:
            while sum(self.tally[blow] for blow in BLOWS) < kills:
                in_start_up = self.wait_for_a_moment(process, launches)
                blow = self.rng.choices(list(BLOWS), list(BLOWS.values()))[0]
                if process.poll() is not None:
                    break
                server = server_of(process)
                if blow == "SIGKILL to the server" and server is None:
                    continue
                children = psutil.Process(process.pid).children(recursive=True)
                victim = server if blow == "SIGKILL to the server" else process
                victim.send_signal(signal.SIGTERM if blow.startswith("SIGTERM") else signal.SIGKILL)
                self.tally.update({blow: 1, "(during start-up)": in_start_up})
                if victim is process:
                    self.expect(process, 0, -signal.SIGKILL, -signal.SIGTERM, 128 + signal.SIGTERM)
                    self.tally["(in mid-save)"] += any(self.run.glob("checkpoints/.staging-*"))
                    wait_for(lambda children=children: all(map(is_gone, children)), 60)
                    return False
            self.expect(process, 0)
            return True

    def wait_for_a_moment(self, process, launches: bytes) -> bool:
        def is_training() -> bool:
            # Not by its length: a fresh start begins the file anew.
            return content(self.run / "history.jsonl") not in (b"", launches) or process.poll() is not None

        if self.rng.random() < 0.15 and not is_training():
            time.sleep(self.rng.uniform(0, self.start_seconds))
            return not is_training()
        wait_for(is_training, PATIENCE)
        target = lines(self.run / "metrics.jsonl") + self.rng.randint(1, 3)
        wait_for(lambda: lines(self.run / "metrics.jsonl") >= target or process.poll() is not None, PATIENCE)
        # Squared, because a save begins right after a step's row is written.
        time.sleep(self.step_seconds * self.rng.random() ** 2)
        return False

    def launch(self, output: Path):
        return launched([*self.args, "--output-dir", str(output)], self.log)

    def expect(self, process, *statuses: int) -> None:
        if process.wait(PATIENCE) not in statuses:
            sys.exit(f"rl exited with {process.returncode}:\n{self.log.read_text()}")


def content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


def lines(path: Path) -> int:
    return content(path).count(b"\n")


def base_args(model_name: str | None, scratch: Path) -> list[str]:
    if model_name:
        files = ROOT / "configs" / "reverse_text"
        return [
            "--trainer",
            f"@{files}/train.toml",
            "--orchestrator",
            f"@{files}/orch.toml",
            "--model-name",
            model_name,
        ]

    from tests.support.models import build_model

    config = write_config(scratch / "run.toml", build_model(scratch / "model"))
    small = ["--trainer.threads", "1", "--inference.threads", "1", "--trainer.optim.lr", "0.001"]
    stateful = ["--trainer.loss.kl-coef", "0.1", "--trainer.scheduler.type", "cosine", "--eval.interval", "4"]
    return [f"@{config}", *small, *stateful]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model-name", help="train this on reverse-text, instead of a tiny model")
    options = parser.parse_args()
    rng, total = random.Random(options.seed), Counter()
    scratch = Path(tempfile.mkdtemp(prefix="rl-chaos-"))
    print(f"Working in {scratch}, which is kept if a run differs.", flush=True)
    args = base_args(options.model_name, scratch)
    number = options.seed
    while left := options.kills - sum(total[blow] for blow in BLOWS):
        kills = min(left, 10)
        variant = ["--async-level", str((number + 1) % 3), "--buffer.type", *BUFFERS[number % len(BUFFERS)]]
        folder = scratch / f"round{number}"
        folder.mkdir()
        flags = [*args, *variant, "--seed", str(number), "--ckpt.interval", str(rng.randint(1, 2))]
        tally = Round(flags, 3 * kills + 2, folder, rng).play(kills)
        print(
            f"Equal to its twin: {' '.join(variant[:4])}, after {sum(tally[b] for b in BLOWS)} kills",
            flush=True,
        )
        shutil.rmtree(folder)
        total += tally
        number += 1
    shutil.rmtree(scratch)
    print(
        f"{options.kills} kills, no difference: "
        + ", ".join(f"{n} {what}" for what, n in sorted(total.items(), reverse=True))
    )


if __name__ == "__main__":
    main()
