"""A process's place among the ranks."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class RankInfo:
    rank: int
    world_size: int
    local_rank: int
    store_file: Path | None = None
    """Where our own children find each other, so that no port is opened. None under torchrun."""
