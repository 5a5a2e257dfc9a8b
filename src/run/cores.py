"""How the CPU's cores are shared between the trainer and the embedded server."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .config import RunConfig
from .ranks import count_workers


@dataclass(frozen=True)
class Threads:
    trainer: int
    """For each worker."""
    server: int | None


def share_cores(config: RunConfig) -> Threads:
    """Never more threads at work than cores: torch's busy-wait, and slow each other down up to tenfold."""
    cores, workers = usable_cores(), count_workers(config)[1]
    trainer, server = config.trainer.threads, config.inference.threads
    if config.orchestrator.client.base_url or config.inference.gpus or not config.needs_server:
        return Threads(trainer or max(1, cores // workers), None)
    if config.batches_ahead == 0:
        return Threads(trainer or max(1, cores // workers), server or cores)
    server = server or max(1, cores - trainer * workers if trainer else cores // 2)
    return Threads(trainer or max(1, (cores - server) // workers), server)


def usable_cores() -> int:
    with suppress(KeyError, ValueError):
        return max(1, int(os.environ["OMP_NUM_THREADS"]))
    cores = _physical_cores()
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def _physical_cores() -> int:
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    allowed = os.sched_getaffinity(0)
    with suppress(OSError):
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        return len({Path(topology.format(cpu)).read_text() for cpu in allowed})
    return len(allowed)
