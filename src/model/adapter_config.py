"""The keys of `[trainer.lora]`."""

from pydantic import Field

from ..core.config import Config


class LoraConfig(Config):
    rank: int = Field(16, ge=1, description="The rank of each layer's adapter.")
    alpha: float = Field(32.0, gt=0, description="An adapter's output is scaled by alpha / rank.")
    target_modules: list[str] | None = Field(
        None,
        min_length=1,
        description="The linear layers to adapt, such as q_proj; all but the last if unset.",
    )
