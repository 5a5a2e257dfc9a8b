"""The `[buffer]` table: which curriculum a run uses, and its options."""

import importlib.metadata
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Discriminator, Field, Tag, model_validator

from ..core.config import Config
from ..core.errors import UserError

BUILT_IN_BUFFERS = ("simple", "online-difficulty", "difficulty-pool", "adaptive", "guided", "replay")

DIFFICULTIES = ("easy", "normal", "hard")

RECENT_GROUPS = 8
"""How many group means `reward_recent` keeps for each problem."""


class BaseBufferConfig(Config):
    type: str
    from_scratch: bool = Field(
        True, description="Start a new buffer with no history, not from the dataset's metadata and rollouts."
    )
    max_age: int | None = Field(
        None, ge=0, description="Versions for which a surplus group is kept: async_level + 1, or 8 in replay."
    )
    max_draws_factor: float = Field(
        16.0, ge=1, description="The most draws spent on one batch, as a multiple of the groups in it."
    )


class SimpleConfig(BaseBufferConfig):
    type: Literal["simple"] = Field("simple", description="Draw in shuffled epochs and train on every group.")


class OnlineDifficultyConfig(BaseBufferConfig):
    type: Literal["online-difficulty"] = Field(
        "online-difficulty", description="Train only on groups whose mean reward is in a range."
    )
    min_reward: float = Field(0.01, description="Groups with a lower mean reward are dropped as too hard.")
    max_reward: float = Field(0.99, description="Groups with a higher mean reward are dropped as too easy.")
    oversampling_factor: float = Field(1.0, ge=1, description="Draws made for each group that a batch lacks.")

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        if self.min_reward > self.max_reward:
            raise ValueError(f"min_reward ({self.min_reward}) is above max_reward ({self.max_reward})")
        if self.oversampling_factor > self.max_draws_factor:
            raise ValueError(
                f"oversampling_factor ({self.oversampling_factor}) is above "
                f"max_draws_factor ({self.max_draws_factor})"
            )
        return self


class DifficultyPoolConfig(BaseBufferConfig):
    type: Literal["difficulty-pool"] = Field(
        "difficulty-pool", description="Draw set fractions from easy, normal and hard pools."
    )
    easy_border: float = Field(0.8, description="A problem whose latest mean reward is above this is easy.")
    hard_border: float = Field(0.2, description="A problem whose latest mean reward is below this is hard.")
    easy_fraction: float = Field(0.1, ge=0, le=1, description="The fraction of draws from the easy pool.")
    hard_fraction: float = Field(0.1, ge=0, le=1, description="The fraction of draws from the hard pool.")

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        if self.hard_border > self.easy_border:
            raise ValueError(f"hard_border ({self.hard_border}) is above easy_border ({self.easy_border})")
        if self.easy_fraction + self.hard_fraction > 1:
            raise ValueError("easy_fraction and hard_fraction add up to more than 1")
        return self


class AdaptiveConfig(BaseBufferConfig):
    type: Literal["adaptive"] = Field("adaptive", description="Prefer problems whose rewards still differ.")
    decay: float = Field(
        0.5, ge=0, lt=1, description="The weight that a problem's spread estimate keeps at each new group."
    )
    exploration: float = Field(
        0.05, ge=0.001, le=1, description="How often a problem with no spread is drawn, relative to the best."
    )


class GuidedConfig(BaseBufferConfig):
    type: Literal["guided"] = Field("guided", description="Spend rollouts where a group is likely to differ.")
    choose: bool = Field(True, description="Pass over the problems whose rewards are unlikely to differ.")
    exploration: float = Field(
        0.05, ge=0.001, le=1, description="How often a problem with no spread is drawn, relative to the best."
    )
    stop_early: bool | None = Field(
        None,
        description="Stop a group that is unlikely to differ if its first half does not. "
        "If unset, it is on where equal rewards teach nothing.",
    )
    replay: bool | None = Field(
        None,
        description="Train a recent group again for each whose rewards are equal. "
        "If unset, it is on where those teach nothing.",
    )
    capacity: int = Field(64, ge=1, description="The most groups kept for replay. The oldest go first.")
    max_help: float = Field(
        0.75, ge=0, le=0.9, description="The largest share of a success that a hard problem starts from."
    )
    solution_column: str | None = Field(
        None, min_length=1, description="Worked solutions, to help where the model has no success of its own."
    )
    solved_at: float | None = Field(
        None, description="The reward of a success. If unset, 95% of the highest so far, and at least 0.95."
    )

    def settled(self, learns_from_ties: bool) -> Self:
        unset = (key for key in ("stop_early", "replay") if getattr(self, key) is None)
        return self.model_copy(update=dict.fromkeys(unset, not learns_from_ties))

    @model_validator(mode="after")
    def _check_effects(self) -> Self:
        if self.solution_column and not self.max_help:
            raise ValueError("solution_column is read only for help, which max_help 0 turns off")
        for key, switch in (("exploration", "choose"), ("capacity", "replay")):
            if getattr(self, switch) is False and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} has no effect without {switch}")
        return self


class ReplayConfig(BaseBufferConfig):
    type: Literal["replay"] = Field("replay", description="Mix groups that were trained before into batches.")
    share: float = Field(0.25, gt=0, lt=1, description="The share of each batch's groups that is replayed.")
    capacity: int = Field(256, ge=1, description="The most groups kept for replay. The oldest go first.")
    max_age: int = Field(8, ge=1, description="Policy versions for which a group may be replayed.")


class CustomBufferConfig(BaseBufferConfig):
    """The user's own buffer. Its other keys are checked against the class's `Options` when it is loaded."""

    model_config = ConfigDict(extra="allow")

    type: str = Field(min_length=1, description="Your own buffer: my_file.py:MyBuffer, or an entry point.")


def _buffer_kind(value: Any) -> str:
    name = value.get("type", "simple") if isinstance(value, Mapping) else getattr(value, "type", "simple")
    return name if name in BUILT_IN_BUFFERS and not is_shadowed(name) else "custom"


def is_shadowed(name: str) -> bool:
    """A package may have offered a buffer of this name before one was built in."""
    return name == "guided" and bool(importlib.metadata.entry_points(group="rl.buffers", name=name))


BufferConfig = Annotated[
    Annotated[SimpleConfig, Tag("simple")]
    | Annotated[OnlineDifficultyConfig, Tag("online-difficulty")]
    | Annotated[DifficultyPoolConfig, Tag("difficulty-pool")]
    | Annotated[AdaptiveConfig, Tag("adaptive")]
    | Annotated[GuidedConfig, Tag("guided")]
    | Annotated[ReplayConfig, Tag("replay")]
    | Annotated[CustomBufferConfig, Tag("custom")],
    Discriminator(_buffer_kind),
]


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
