"""The keys of train.toml."""

from typing import Annotated, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from rlcore.config import Config


class _Optimizer(Config):
    lr: float = Field(1e-6, ge=0, description="The peak learning rate.")
    weight_decay: float = Field(0.0, ge=0, description="Weight decay, on every parameter.")
    max_norm: float = Field(1.0, ge=0, description="Scale the gradient down to this norm; 0 never does.")


class AdamWConfig(_Optimizer):
    type: Literal["adamw"] = Field("adamw", description="The optimizer.")
    betas1: float = Field(0.9, ge=0, lt=1, description="The decay of the gradient's running mean.")
    betas2: float = Field(0.999, ge=0, lt=1, description="The decay of the squared gradient's running mean.")


class SGDConfig(_Optimizer):
    type: Literal["sgd"] = Field("sgd", description="The optimizer.")
    momentum: float = Field(0.9, ge=0, lt=1, description="The momentum; 0 keeps no optimizer state.")
    nesterov: bool = Field(True, description="Use Nesterov's form of the momentum.")


class _Scheduler(Config):
    warmup_steps: int = Field(0, ge=0, description="Steps over which the learning rate rises to its peak.")


class ConstantSchedulerConfig(_Scheduler):
    type: Literal["constant"] = Field("constant", description="The learning rate's curve.")


class _DecayingScheduler(_Scheduler):
    decay_steps: int | None = Field(
        None, ge=1, description="The run's last steps, over which the rate falls; all after warm-up if unset."
    )
    min_lr: float = Field(0.0, ge=0, description="The learning rate that the decay ends at.")


class LinearSchedulerConfig(_DecayingScheduler):
    type: Literal["linear"] = Field("linear", description="The learning rate's curve.")


class CosineSchedulerConfig(_DecayingScheduler):
    type: Literal["cosine"] = Field("cosine", description="The learning rate's curve.")


class _Loss(Config):
    norm_type: Literal["token", "sequence", "constant"] = Field(
        "token", description="Divide by the step's tokens, by each rollout's own, or by norm_length."
    )
    norm_length: int | None = Field(None, ge=1, description="The length that norm_type constant divides by.")
    kl_coef: float = Field(0.0, ge=0, description="The weight of the KL penalty to the starting model.")
    entropy_coef: float = Field(0.0, ge=0, description="The weight of the entropy bonus.")

    @model_validator(mode="after")
    def _length_goes_with_constant(self) -> Self:
        if self.norm_type == "constant" and self.norm_length is None:
            raise ValueError("norm_type constant needs norm_length, usually the sampling's max_tokens")
        if self.norm_type != "constant" and self.norm_length is not None:
            raise ValueError("norm_length only applies when norm_type is constant")
        return self


class RatioLossConfig(_Loss):
    """The policy gradient under a truncated importance weight (CISPO)."""

    type: Literal["ratio"] = Field("ratio", description="The policy loss.")
    clip_ratio: float = Field(4.0, ge=1, description="The cap on a token's importance weight.")


class _ClippedLoss(_Loss):
    epsilon_low: float = Field(0.2, ge=0, le=1, description="How far below 1 the ratio is clipped.")
    epsilon_high: float = Field(0.2, ge=0, description="How far above 1 the ratio is clipped.")


class ClipLossConfig(_ClippedLoss):
    """PPO's clipped objective, token by token."""

    type: Literal["clip"] = Field("clip", description="The policy loss.")


class GSPOLossConfig(_ClippedLoss):
    """The clipped objective on one ratio for the whole rollout."""

    type: Literal["gspo"] = Field("gspo", description="The policy loss.")


OptimizerConfig = Annotated[AdamWConfig | SGDConfig, Field(discriminator="type")]
SchedulerConfig = Annotated[
    ConstantSchedulerConfig | LinearSchedulerConfig | CosineSchedulerConfig, Field(discriminator="type")
]
LossConfig = Annotated[RatioLossConfig | ClipLossConfig | GSPOLossConfig, Field(discriminator="type")]


class TrainerConfig(Config):
    device: str = Field(
        "auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="Where to train: auto, cpu, cuda or cuda:N."
    )
    threads: int | None = Field(None, ge=1, description="CPU threads for training; by the cores if unset.")
    workers: int = Field(1, description="Training processes. Only 1 is supported.")
    micro_batch_tokens: int = Field(
        2048, ge=1, description="The most tokens in one pass; a longer rollout gets a pass of its own."
    )
    max_seq_len: int | None = Field(None, ge=1, description="A training window's length. Not supported yet.")
    burn_in_len: int = Field(0, description="A window's tokens that carry no loss. Not supported yet.")
    optim: OptimizerConfig = Field(default_factory=AdamWConfig, description="The optimizer.")
    scheduler: SchedulerConfig = Field(
        default_factory=ConstantSchedulerConfig, description="The learning rate's curve."
    )
    loss: LossConfig = Field(default_factory=RatioLossConfig, description="The policy loss.")

    @field_validator("optim", "scheduler", "loss", mode="before")
    @classmethod
    def _default_type(cls, table: object, info: ValidationInfo) -> object:
        if not isinstance(table, dict):
            return table
        default = cls.model_fields[str(info.field_name)].get_default(call_default_factory=True)
        return {"type": default.type, **table}

    @field_validator("workers")
    @classmethod
    def _one_worker(cls, workers: int) -> int:
        if workers != 1:
            raise ValueError("this release trains in one process, so it must be 1")
        return workers

    @field_validator("max_seq_len", "burn_in_len")
    @classmethod
    def _no_windows(cls, length: int | None) -> int | None:
        if length:
            raise ValueError("this release trains whole rollouts, not windows; bound them with seq_len")
        return length

    @model_validator(mode="after")
    def _decay_falls(self) -> Self:
        if self.scheduler.type != "constant" and self.scheduler.min_lr > self.optim.lr:
            raise ValueError(
                f"scheduler.min_lr ({self.scheduler.min_lr}) is above the peak, optim.lr ({self.optim.lr})"
            )
        return self
