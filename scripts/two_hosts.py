#!/usr/bin/env python3
"""Trains across two network namespaces under torchrun, kills a rank, and compares the run with its twin.

Needs root and iproute2. The namespaces reach only each other, and are removed afterwards.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from bootstrap import enter_venv

enter_venv("dev")

import psutil  # noqa: E402

from tests.support.models import build_model  # noqa: E402
from tests.support.runs import assert_twins, callbacks, read_rows, wait_for, write_config  # noqa: E402

STEPS, KILL_AFTER, PATIENCE = 6, 3, 600
INTERFACE = "wire"


@dataclass(frozen=True)
class Host:
    number: int

    @property
    def namespace(self) -> str:
        return f"rl-{os.getpid()}-{self.number}"

    @property
    def address(self) -> str:
        return f"192.0.2.{self.number + 1}"  # A range that is reserved for examples.

    def processes(self) -> list[psutil.Process]:
        found = []
        for pid in ip("netns", "pids", self.namespace).split():
            with suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(int(pid)))
        return found


HOSTS = (Host(0), Host(1))


def ip(*args: str) -> str:
    return subprocess.run(["ip", *args], check=True, stdout=subprocess.PIPE, text=True, timeout=30).stdout


@contextmanager
def network() -> Iterator[None]:
    def remove(host: Host) -> None:
        for process in host.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        ip("netns", "delete", host.namespace)

    with ExitStack() as cleanup:
        for host in HOSTS:
            ip("netns", "add", host.namespace)
            cleanup.callback(remove, host)
        first, second = (("name", INTERFACE, "netns", host.namespace) for host in HOSTS)
        ip("link", "add", *first, "type", "veth", "peer", *second)
        for host in HOSTS:
            ip("-n", host.namespace, "address", "add", f"{host.address}/30", "dev", INTERFACE)
            for interface in ("lo", INTERFACE):
                ip("-n", host.namespace, "link", "set", interface, "up")
        yield


def start(args: list[str], folder: Path, port: int) -> list[subprocess.Popen[bytes]]:
    programs, agents = Path(sys.executable).parent, []
    for host in HOSTS:
        command = ["ip", "netns", "exec", host.namespace, str(programs / "torchrun")]
        command += ["--nnodes", "2", "--nproc-per-node", "1", "--max-restarts", "2"]
        command += ["--rdzv-backend", "c10d", "--rdzv-id", folder.name, "--local-addr", host.address]
        command += [
            "--rdzv-endpoint",
            f"{HOSTS[0].address}:{port}",
            "--rdzv-conf",
            f"is_host={host.number == 0}",
        ]
        command += ["--no-python", str(programs / "rl"), *args, "--output-dir", str(folder)]
        with folder.with_suffix(f".host{host.number}.log").open("w") as log:
            environment = {**os.environ, "GLOO_SOCKET_IFNAME": INTERFACE, "OMP_NUM_THREADS": "1"}
            agents.append(subprocess.Popen(command, stdout=log, stderr=log, env=environment))
    return agents


def finish(agents: list[subprocess.Popen[bytes]]) -> None:
    if any(statuses := [agent.wait(PATIENCE) for agent in agents]):
        sys.exit(f"torchrun exited with {statuses}.")
    wait_for(lambda: not any(host.processes() for host in HOSTS), 30)


def kill_a_rank(agents: list[subprocess.Popen[bytes]], folder: Path, victim: int) -> None:
    paused = folder / "paused"
    wait_for(lambda: paused.exists() or any(agent.poll() is not None for agent in agents), PATIENCE)
    wait_for((folder / f"checkpoints/step_{KILL_AFTER - 1}").exists, 30)
    workers = [worker for agent in agents for worker in psutil.Process(agent.pid).children()]
    ranks = {int(worker.environ()["RANK"]): worker for worker in workers}
    ranks.pop(victim).kill()
    killed = time.monotonic()
    paused.unlink()
    wait_for(lambda: not any(rank.is_running() for rank in ranks.values()), PATIENCE)
    print(
        f"Killed rank {victim} at step {KILL_AFTER}. The other ended {time.monotonic() - killed:.1f} s later."
    )
    # The restarted run pauses at the same step.
    wait_for(lambda: paused.exists() or any(agent.poll() is not None for agent in agents), PATIENCE)
    paused.unlink(missing_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--victim", type=int, choices=(0, 1), default=1, help="the rank to kill")
    victim = parser.parse_args().victim
    if os.geteuid() or shutil.which("ip") is None:
        sys.exit("Making network namespaces needs root, and iproute2's `ip`.")
    scratch = Path(tempfile.mkdtemp(prefix="rl-two-hosts-"))
    print(f"Working in {scratch}, which is kept if anything fails.", flush=True)
    config = write_config(scratch / "run.toml", build_model(scratch / "model"))
    args = [
        f"@{config}",
        "--max-steps",
        str(STEPS),
        "--trainer.loss.kl-coef",
        "0.1",
        "--trainer.device",
        "cpu",
    ]
    args += ["--ckpt.interval", str(KILL_AFTER - 1), "--ckpt.resume-step", "auto"]
    twin, killed = scratch / "twin", scratch / "killed"
    with network():
        finish(start([*args, *callbacks(("PauseAt", {}))], twin, 29400))
        agents = start([*args, *callbacks(("PauseAt", {"steps": [KILL_AFTER]}))], killed, 29401)
        kill_a_rank(agents, killed, victim)
        finish(agents)
    launches = [row["step"] for row in read_rows(killed / "history.jsonl")]
    if launches != [0, KILL_AFTER - 1]:
        sys.exit(f"Expected one restart, but the run was launched from steps {launches}.")
    assert_twins(killed, twin, STEPS)
    shutil.rmtree(scratch)
    print(
        f"torchrun restarted it from step {launches[1]}, and at step {STEPS} it equals its twin bit for bit."
    )


if __name__ == "__main__":
    main()
