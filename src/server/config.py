"""The settings of the server that a run starts."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ..core.config import Config

CHOSEN_KEYS = ("dtype", "cache_gb")
"""What a run chooses for its embedded server, where the user has set nothing."""
DEFAULT_CACHE_GB = 2.0
"""Where no launch chooses. The saved configs of release bd49dfd spell it out, whatever their server."""


class InferenceConfig(Config):
    device: str = Field(
        "auto", pattern=r"^(auto|cpu|cuda(:[0-9]+)?)$", description="auto, cpu, cuda or cuda:N."
    )
    dtype: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="What the layers compute in; auto is bfloat16 where the hardware is fast at it."
    )
    threads: int | None = Field(None, ge=1, description="CPU threads for sampling. Chosen if unset.")
    max_model_len: int | None = Field(
        None, ge=2, description="The most tokens in a prompt and its completion. The model's limit if unset."
    )
    max_sequences: int = Field(128, ge=1, description="The most sequences sampled at once; the rest wait.")
    ilql_beta: float | None = Field(
        None, ge=0, description="How strongly a model's ILQL heads steer it. As it was saved if unset."
    )
    cache_gb: float | None = Field(
        None,
        gt=0,
        description="The most GiB for cached keys, values and states. If unset, a run chooses, or else 2.",
    )

    @property
    def cache_limit_gb(self) -> float:
        return self.cache_gb or DEFAULT_CACHE_GB


class EngineConfig(InferenceConfig):
    """`[inference]` in a run, which may start vLLM in place of the embedded server."""

    engine: Literal["embedded", "vllm"] = Field("embedded", description="The server that the run starts.")
    gpus: list[Annotated[int, Field(ge=0)]] = Field(
        [], description="The GPUs for vLLM, such as [1, 2], among the visible ones. The trainer's if unset."
    )
    tensor_parallel: int = Field(1, ge=1, description="How many of gpus make one vLLM server.")

    @property
    def is_untouched(self) -> bool:
        return self in (EngineConfig(), EngineConfig(cache_gb=DEFAULT_CACHE_GB))

    @model_validator(mode="after")
    def _check_engine(self) -> Self:
        if self.engine == "vllm" and self.ilql_beta is not None:
            raise ValueError("vLLM cannot steer by ILQL heads, so it takes no ilql_beta")
        if self.engine == "embedded" or self.device == "cpu":
            if self.gpus or self.tensor_parallel > 1:
                raise ValueError('gpus and tensor_parallel are for engine = "vllm" on GPUs')
            return self
        if self.device not in ("auto", "cuda"):
            raise ValueError("vLLM's GPUs are named in gpus, and not in device: gpus = [1]")
        if len(set(self.gpus)) < len(self.gpus) or len(self.gpus) % self.tensor_parallel:
            raise ValueError("gpus must be distinct, and their number a multiple of tensor_parallel")
        if self.threads:
            raise ValueError("vLLM on GPUs takes no threads")
        return self
