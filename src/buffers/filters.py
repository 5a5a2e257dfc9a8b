"""Which problems go on to the next stage."""

import math
from dataclasses import dataclass

from buffers.config import DIFFICULTIES, RECENT_GROUPS
from rlcore.errors import UserError


@dataclass(frozen=True)
class Filter:
    """A problem is kept if it passes every condition that is set. Each field is a flag."""

    drop_solved: bool = False
    solved_at: float | None = None
    last: int | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    min_attempts: int | None = None
    max_attempts: int | None = None
    difficulty: list[str] | None = None
    task: list[str] | None = None

    def __post_init__(self) -> None:
        for name in ("solved_at", "last", "min_reward", "max_reward", "min_attempts", "max_attempts"):
            value, flag = getattr(self, name), f"--{name.replace('_', '-')}"
            if value is not None and not math.isfinite(value):
                raise UserError(f"{flag} must be a finite number.")
            if value is not None and name in ("solved_at", "last") and not self.drop_solved:
                raise UserError(f"{flag} says what counts as solved, so it needs --drop-solved.")
        if self.last is not None and not 1 <= self.last <= RECENT_GROUPS:
            raise UserError(f"--last must be from 1 to {RECENT_GROUPS}, the group means that a buffer keeps.")
        for name in ("reward", "attempts"):
            low, high = getattr(self, f"min_{name}"), getattr(self, f"max_{name}")
            if low is not None and high is not None and low > high:
                raise UserError(f"--min-{name} {low} is above --max-{name} {high}.")
        for name in self.difficulty or ():
            if name not in DIFFICULTIES:
                raise UserError(f"--difficulty {name} is none of {', '.join(DIFFICULTIES)}.")
