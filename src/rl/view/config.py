"""The `[log]` table."""

from typing import Literal

from pydantic import Field, field_validator

from rlcore.config import Config


class WandbConfig(Config):
    project: str = Field("rl", min_length=1, description="The project that the run appears in.")
    entity: str | None = Field(None, description="The team or user. By default, that of the login.")
    name: str | None = Field(None, description="The run's name. By default, that of its folder.")
    offline: bool = Field(False, description="Only write to logs/wandb, for a later `wandb sync`.")


class LogConfig(Config):
    level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="How much the terminal shows. logs/rl.log always gets everything."
    )
    tensorboard: bool = Field(False, description="Write the metrics to logs/tensorboard.")
    wandb: WandbConfig | None = Field(
        None, description="Send the metrics to Weights & Biases. This, or any key of it, turns that on."
    )

    @field_validator("level", mode="before")
    @classmethod
    def _any_case(cls, level: object) -> object:
        return level.lower() if isinstance(level, str) else level
