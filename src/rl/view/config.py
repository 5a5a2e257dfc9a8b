"""The `[log]` table."""

from typing import Literal

from pydantic import Field, field_validator

from rlcore.config import Config


class LogConfig(Config):
    level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="How much the terminal shows. logs/rl.log always gets everything."
    )

    @field_validator("level", mode="before")
    @classmethod
    def _any_case(cls, level: object) -> object:
        return level.lower() if isinstance(level, str) else level
