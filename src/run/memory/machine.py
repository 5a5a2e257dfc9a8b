"""How much memory this host's devices have in all. What is free at the moment would differ at each launch."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

GIB = 1 << 30
HOST = "cpu"


@dataclass(frozen=True)
class Machine:
    host: int
    gpus: tuple[int, ...] = ()

    @classmethod
    def here(cls) -> Self:
        gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
        return cls(_host_memory(), tuple(torch.cuda.get_device_properties(at).total_memory for at in gpus))

    def device(self, name: str, offset: int = 0) -> str:
        """The device that a setting names, or the GPU that comes `offset` after it."""
        if name == HOST or (name == "auto" and not self.gpus):
            return HOST
        return f"cuda:{int(name.partition(':')[2] or 0) + offset}"

    def memory(self, device: str) -> int | None:
        """None for a GPU that is not there."""
        return self.host if device == HOST else dict(enumerate(self.gpus)).get(int(device.partition(":")[2]))


def _host_memory(groups: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> int:
    """A container or a job may be held to less than the host has, at any level of its control group."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for level in (Path(group), *Path(group).parents):
            with suppress(OSError, ValueError):
                limits.append(int((root / controllers / level.relative_to("/") / name).read_text()))
    return min(limits)
