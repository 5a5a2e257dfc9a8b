#!/usr/bin/env python3
"""Kills a run's processes or fills its disk at seeded random moments, and compares the run with its twin.

A limit on the size of the launcher's files stands for the full disk: the kernel then cuts a write short and
fails the next, whichever library makes it, and that needs no privilege.
"""

import argparse
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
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
    ["guided", "--buffer.solved-at", "0.5"],
    ["guided", "--buffer.solution-column", "answer"],
    ["replay"],
)
KINDS = {
    "GRPO": ["--trainer.loss.kl-coef", "0.1"],
    "LoRA": ["--trainer.loss.kl-coef", "0.1", "--trainer.lora.rank", "2"],
    "PPO": ["--algorithm", "ppo", "--trainer.ppo.kl-target", "0.01"],
    "evaluation at every step": ["--eval.interval", "1", "--ckpt.keep-best", "1"],
    "two workers": ["--trainer.workers", "2"],
}
FULL_DISK = "full disk"
BLOWS = {"SIGKILL to the launcher": 4, "SIGKILL to the server": 2, "SIGTERM to the launcher": 1, FULL_DISK: 4}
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
                if blow == FULL_DISK:
                    if not self.fill_disk(process):
                        continue
                    self.tally[blow] += 1
                    self.expect(process, 1, 2)
                    wait_for(lambda children=children: all(map(is_gone, children)), 60)
                    return False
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

    def fill_disk(self, process) -> bool:
        """Whether a write failed and ended the run. Half of the time, room comes back as the run stops."""
        limit, comes_back = int(2 ** self.rng.uniform(0, 20)), self.rng.random() < 0.5
        with suppress(psutil.NoSuchProcess, subprocess.TimeoutExpired):
            launcher = psutil.Process(process.pid)
            launcher.rlimit(psutil.RLIMIT_FSIZE, (limit, psutil.RLIM_INFINITY))
            with suppress(subprocess.TimeoutExpired):
                process.wait(self.step_seconds * (2 * self.rng.random() if comes_back else 4))
            launcher.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY, psutil.RLIM_INFINITY))
        # A run that goes on writes rows again.
        rows = lines(self.run / "metrics.jsonl") + 3
        wait_for(lambda: process.poll() is not None or lines(self.run / "metrics.jsonl") >= rows, PATIENCE)
        if process.poll() in (None, 0):
            return False
        wait_for(lambda: self.output.poll() is not None, 60)
        if "Traceback" in (told := self.log.read_text()) or str(self.run) not in told.split("\nError: ")[-1]:
            sys.exit(f"A full disk must end in one message that names the path:\n{told}")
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

    @contextmanager
    def launch(self, output: Path):
        # Through a pipe, which no limit on files applies to.
        with self.log.open("w") as file:
            self.output = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file)
        with self.output.stdin as pipe:
            args, log = [*self.args, "--output-dir", str(output)], Path(f"/dev/fd/{pipe.fileno()}")
            with launched(args, log) as process:
                pipe.close()
                yield process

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
    stateful = ["--trainer.scheduler.type", "cosine", "--eval.interval", "4"]
    return [f"@{config}", *small, *stateful]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", "--kills", dest="kills", type=int, default=300)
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
        kind = list(KINDS)[number % len(KINDS)]
        flags = [
            *args,
            *KINDS[kind],
            *variant,
            "--seed",
            str(number),
            "--ckpt.interval",
            str(rng.randint(1, 2)),
        ]
        tally = Round(flags, 3 * kills + 2, folder, rng).play(kills)
        print(
            f"Equal to its twin: {kind}, {' '.join(variant[:4])}, {sum(tally[b] for b in BLOWS)} faults",
            flush=True,
        )
        shutil.rmtree(folder)
        total += tally
        number += 1
    shutil.rmtree(scratch)
    print(
        f"{options.kills} faults, no difference: "
        + ", ".join(f"{n} {what}" for what, n in sorted(total.items(), reverse=True))
    )


if __name__ == "__main__":
    main()
