"""The embedded server's settings."""

from pydantic import Field

from rlcore.config import Config


class InferenceConfig(Config):
    device: str = Field(
        "auto", pattern=r"^(auto|cpu|cuda(:[0-9]+)?)$", description="auto, cpu, cuda or cuda:N."
    )
    threads: int | None = Field(None, ge=1, description="CPU threads for sampling. Chosen if unset.")
    max_model_len: int | None = Field(
        None, ge=2, description="The most tokens in a prompt and its completion. The model's limit if unset."
    )
    max_sequences: int = Field(128, ge=1, description="The most sequences sampled at once; the rest wait.")
    cache_gb: float = Field(2.0, gt=0, description="The most memory for cached keys and values, in GiB.")
