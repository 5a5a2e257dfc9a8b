"""A whole run's config: the shared settings, and each package's table."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from ..buffers.config import BufferConfig, GuidedConfig
from ..core.config import Config, ModelConfig
from ..orchestrator.checkpoint.config import CheckpointConfig
from ..orchestrator.config import OrchestratorConfig
from ..server.config import EngineConfig
from ..trainer.algorithms import ALGORITHMS, Algorithm
from ..trainer.config import AlgorithmName, TrainerConfig

TABLES = ("trainer", "orchestrator", "inference")
"""Each can have a file of its own. Every other top-level key is shared, and may stand in any of them."""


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

    @property
    def trackers(self) -> list[str]:
        return [name for name in ("tensorboard", "wandb") if getattr(self, name)]

    @field_validator("level", mode="before")
    @classmethod
    def _any_case(cls, level: object) -> object:
        return level.lower() if isinstance(level, str) else level


class RunConfig(Config):
    model: ModelConfig = Field(description="The model to start from.")
    max_steps: int = Field(100, ge=1, description="Train until this step.")
    async_level: int = Field(1, ge=0, description="How many batches sampling runs ahead of training.")
    output_dir: Path = Field(Path("outputs"), description="The run's folder.")
    seed: int = Field(0, ge=0, description="Every random choice of the run follows from this.")
    algorithm: AlgorithmName = Field("grpo", description="How the model learns.")
    check_memory: bool = Field(True, description="Refuse a new run whose estimated peak memory does not fit.")
    log: LogConfig = Field(default_factory=LogConfig, description="Logging.")
    ckpt: CheckpointConfig | None = Field(
        None, description="Checkpoints. This, or any key of it, turns them on."
    )
    stages: list[dict[str, Any]] | None = Field(
        None, description="A plan of runs. Each has the keys that differ from these settings, and a filter's."
    )
    trainer: TrainerConfig = Field(default_factory=TrainerConfig, description="train.toml")
    orchestrator: OrchestratorConfig = Field(default_factory=OrchestratorConfig, description="orch.toml")
    inference: EngineConfig = Field(
        default_factory=EngineConfig, description="The server that the run starts."
    )

    @property
    def method(self) -> Algorithm:
        """The algorithm's entry in the table."""
        entry, settings = ALGORITHMS[self.algorithm], self.orchestrator
        return entry.from_data if entry.from_data and (settings.offline or not settings.has_reward) else entry

    @property
    def advantage(self) -> str | None:
        return self.method.advantage and (self.orchestrator.advantage_type or self.method.advantage)

    @property
    def learns_from_ties(self) -> bool:
        """Whether a group whose rewards are all equal may still teach."""
        return not self.method.advantage or bool(self.trainer.teacher or self.orchestrator.length_penalty)

    @property
    def settled_buffer(self) -> BufferConfig:
        """With what is left open settled. The user's own advantage may make anything of equal rewards."""
        buffer, is_own = self.orchestrator.buffer, self.advantage in self.user_code()
        return buffer.settled(self.learns_from_ties or is_own) if isinstance(buffer, GuidedConfig) else buffer

    @property
    def is_offline(self) -> bool:
        """Whether the batches are examples that already exist."""
        return self.method.source != "rollouts"

    @property
    def needs_server(self) -> bool:
        return not self.is_offline or self.orchestrator.eval is not None

    @property
    def has_embedded_server(self) -> bool:
        is_own = self.needs_server and not self.orchestrator.client.base_url
        return is_own and self.inference.engine == "embedded"

    @property
    def is_streaming(self) -> bool:
        return self.orchestrator.schedule == "streaming"

    @property
    def batches_ahead(self) -> int:
        return 0 if self.is_offline else self.async_level

    def user_code(self) -> list[str]:
        """The plug-ins that a run with this config would execute."""
        return [*self.orchestrator.user_code(), *self.trainer.user_code()]

    @field_validator("orchestrator")
    @classmethod
    def _grades_only_if_asked(cls, settings: OrchestratorConfig, info: ValidationInfo) -> OrchestratorConfig:
        entry = ALGORITHMS[info.data.get("algorithm", "grpo")]
        # An evaluation asks for a reward too, unless that would turn a file of pairs into problems.
        is_asked = settings.eval and (settings.offline or not entry.from_data)
        return settings if entry.needs_reward or is_asked else settings.without_default_reward()

    @field_validator("output_dir")
    @classmethod
    def _expand_home(cls, folder: Path) -> Path:
        return folder.expanduser()

    @model_validator(mode="after")
    def _check_across_tables(self) -> Self:
        orchestrator = self.orchestrator
        if not self.is_offline and orchestrator.batch_size % orchestrator.rollouts_per_example:
            raise ValueError(
                f"orchestrator: batch_size ({orchestrator.batch_size}) must be a multiple of "
                f"rollouts_per_example ({orchestrator.rollouts_per_example})"
            )
        if self.is_streaming and 0 in (self.async_level, orchestrator.buffer.max_age):
            raise ValueError("streaming samples while it trains, so async_level and max_age cannot be 0")
        buffer = orchestrator.buffer
        if buffer.type == "replay" and (buffer.max_age or 0) <= self.async_level:
            raise ValueError(
                "replay needs a max_age above async_level, the age of a group when first trained"
            )
        if self.ckpt and self.ckpt.keep_best and orchestrator.eval is None:
            raise ValueError("ckpt.keep_best ranks by held-out reward, so it needs an [eval] table")
        if orchestrator.client.base_url and not self.inference.is_untouched:
            raise ValueError("[inference] sets up a server of the run's own, which client.base_url replaces")
        if (limit := self.inference.max_model_len) and limit < orchestrator.seq_len:
            raise ValueError(f"seq_len ({orchestrator.seq_len}) is over inference.max_model_len ({limit})")
        return self


SHARED_KEYS = tuple(name for name in RunConfig.model_fields if name not in TABLES)
