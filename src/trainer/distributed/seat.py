"""A process's place among the ranks."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Seat:
    rank: int
    size: int
    local_rank: int
    file: Path | None = None
    """Where ranks that `rl` started meet, so that no port is opened for it. None under torchrun."""
