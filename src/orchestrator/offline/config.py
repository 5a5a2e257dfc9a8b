"""The `[offline]` table: what SFT and ILQL learn from."""

from pydantic import Field

from rlcore.config import Config


class OfflineConfig(Config):
    data: str = Field(
        min_length=1, description="A run's folder, or a table with prompt, completion and reward columns."
    )
    min_reward: float | None = Field(None, description="Leave out the samples whose reward is below this.")
