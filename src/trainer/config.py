"""The keys of train.toml."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Discriminator, Field, Tag, ValidationInfo, field_validator, model_validator

from ..core.config import Config, checked_base_url
from ..core.errors import UserError
from ..core.functions import built_in_or_own
from ..model.adapter_config import LoraConfig

AlgorithmName = Literal["grpo", "rloo", "ppo", "ilql", "sft", "distill", "dpo"]

AdvantageType = Literal["grpo", "drgrpo", "drgrpo-negclipped", "rloo", "opo", "maxrl"]
BUILT_IN_ADVANTAGES: tuple[str, ...] = get_args(AdvantageType)

BUILT_IN_LOSSES = ("ratio", "clip", "gspo", "dppo", "sapo")


class _OptimizerKeys(Config):
    lr: float = Field(1e-6, ge=0, description="The peak learning rate.")
    weight_decay: float = Field(0.0, ge=0, description="Weight decay, on every parameter.")
    max_norm: float = Field(1.0, ge=0, description="Scale the gradient down to this norm; 0 never does.")


class AdamWConfig(_OptimizerKeys):
    type: Literal["adamw"] = Field("adamw", description="The optimizer.")
    betas1: float = Field(0.9, ge=0, lt=1, description="The decay of the gradient's running mean.")
    betas2: float = Field(0.999, ge=0, lt=1, description="The decay of the squared gradient's running mean.")
    eps: float = Field(1e-8, gt=0, description="Added to the root of that mean, by which a step is divided.")


class SGDConfig(_OptimizerKeys):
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
    norm_type: Literal["token", "sequence", "constant"] | None = Field(
        None, description="Divide by the step's tokens, each rollout's own, or norm_length. By the algorithm."
    )
    norm_length: int | None = Field(None, ge=1, description="The length that norm_type constant divides by.")
    kl_coef: float = Field(0.0, ge=0, description="The weight of the KL penalty to the starting model.")
    entropy_coef: float = Field(0.0, ge=0, description="The weight of the entropy bonus.")

    @property
    def options(self) -> Mapping[str, Any]:
        """The keywords that its function gets beside the columns."""
        return {name: value for name, value in self if name not in ("type", *_Loss.model_fields)}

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


class DPPOLossConfig(_Loss):
    """The policy gradient without the tokens whose probability has already moved far enough."""

    type: Literal["dppo"] = Field("dppo", description="The policy loss.")
    delta_low: float = Field(0.2, ge=0, le=1, description="How far a token's probability may fall.")
    delta_high: float = Field(0.2, ge=0, le=1, description="How far a token's probability may rise.")
    mismatch_coef: float = Field(
        0.001, ge=0, description="The weight of the squared log-ratio to the sampler."
    )


class SAPOLossConfig(_Loss):
    """A smooth gate on the ratio, in the place of a clip."""

    type: Literal["sapo"] = Field("sapo", description="The policy loss.")
    tau_positive: float = Field(1.0, gt=0, description="The gate's steepness under a positive advantage.")
    tau_negative: float = Field(1.05, gt=0, description="The gate's steepness under any other advantage.")


class OwnLossConfig(_Loss):
    type: str = Field(description="Your own is my_file.py:function.")
    args: dict[str, Any] = Field(default_factory=dict, description="Further keywords for the function.")
    tokenwise: bool = Field(
        False, description="A token's loss depends on no other token, so a call may hold part of a rollout."
    )

    @property
    def options(self) -> Mapping[str, Any]:
        return self.args

    @field_validator("type", mode="before")
    @classmethod
    def _names_a_function(cls, name: object) -> object:
        return built_in_or_own(name, BUILT_IN_LOSSES)


def _loss_kind(table: Any) -> str:
    name = table.get("type") if isinstance(table, Mapping) else getattr(table, "type", None)
    return name if name in BUILT_IN_LOSSES else "own"


class PPOConfig(Config):
    epochs: int = Field(4, ge=1, description="How often a step goes through its rollouts.")
    minibatches: int = Field(1, ge=1, description="Updates in each epoch.")
    gamma: float = Field(1.0, ge=0, le=1, description="The discount from one action token to the next.")
    lam: float = Field(0.95, ge=0, le=1, description="GAE's lambda: 1 trusts rewards, 0 the value head.")
    epsilon: float = Field(0.2, gt=0, le=1, description="How far from 1 the policy's ratio is clipped.")
    value_clip: float = Field(0.2, gt=0, description="How far from its old value a value is clipped.")
    value_coef: float = Field(1.0, ge=0, description="The weight of the value loss.")
    kl_coef: float = Field(0.001, ge=0, description="The weight of the KL that is taken off the reward.")
    kl_target: float | None = Field(None, gt=0, description="Adapt that weight toward this KL a rollout.")
    kl_horizon: int = Field(10000, ge=1, description="The rollouts over which the weight moves by a fifth.")

    @model_validator(mode="after")
    def _adaptation_takes_effect(self) -> Self:
        if self.kl_target is not None and not self.kl_coef:
            raise ValueError("kl_target scales kl_coef, which therefore cannot be 0")
        if self.kl_target is None and self.kl_horizon != type(self).model_fields["kl_horizon"].default:
            raise ValueError("kl_horizon only applies with a kl_target")
        return self


class ILQLConfig(Config):
    tau: float = Field(0.7, gt=0, lt=1, description="The expectile of Q that V learns; 0.5 is the mean.")
    gamma: float = Field(0.99, ge=0, le=1, description="The discount from one action token to the next.")
    cql_coef: float = Field(0.1, ge=0, description="The weight that keeps Q low for tokens not in the data.")
    lm_coef: float = Field(1.0, ge=0, description="The weight of the language model's cross-entropy.")
    target_rate: float = Field(0.001, gt=0, le=1, description="How far the target Q heads move each time.")
    target_interval: int = Field(5, ge=1, description="Move the target Q heads every this many steps.")
    beta: float = Field(1.0, ge=0, description="How strongly Q - V steers decoding. Saved with the heads.")
    top_k: int = Field(20, ge=1, description="Decode among this many best tokens. Saved with the heads.")


class DPOConfig(Config):
    beta: float = Field(0.1, gt=0, description="How strongly the policy is tied to the starting model.")


class TeacherConfig(Config):
    name: str | None = Field(
        None,
        min_length=1,
        description="A Hugging Face model name or a model folder; or its name at base_url.",
    )
    revision: str | None = Field(None, description="The branch, tag or commit of a teacher on the hub.")
    base_url: str | None = Field(
        None, description="A vLLM server or `rl serve` that holds the teacher. Unset, the trainer loads it."
    )
    api_key_var: str | None = Field(
        None, pattern=r"^[A-Z_][A-Z0-9_]*$", description="The environment variable that holds its key."
    )
    coef: float | None = Field(
        None, ge=0, description="The weight of log(teacher / policy) in a token's advantage; 1 under distill."
    )

    @field_validator("base_url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        return None if url is None else checked_base_url(url.strip())

    @model_validator(mode="after")
    def _is_in_one_place(self) -> Self:
        if self.name is None and self.base_url is None:
            raise ValueError("give the teacher's name, or the base_url of its server")
        if self.revision and self.base_url:
            raise ValueError("revision is for a teacher that the trainer loads, not for one at base_url")
        if self.api_key_var and not self.base_url:
            raise ValueError("api_key_var only applies with a base_url")
        return self


OptimizerConfig = Annotated[AdamWConfig | SGDConfig, Field(discriminator="type")]
SchedulerConfig = Annotated[
    ConstantSchedulerConfig | LinearSchedulerConfig | CosineSchedulerConfig, Field(discriminator="type")
]
LossConfig = Annotated[
    Annotated[RatioLossConfig, Tag("ratio")]
    | Annotated[ClipLossConfig, Tag("clip")]
    | Annotated[GSPOLossConfig, Tag("gspo")]
    | Annotated[DPPOLossConfig, Tag("dppo")]
    | Annotated[SAPOLossConfig, Tag("sapo")]
    | Annotated[OwnLossConfig, Tag("own")],
    Discriminator(_loss_kind),
]


class TrainerConfig(Config):
    device: str = Field(
        "auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$", description="Where to train: auto, cpu, cuda or cuda:N."
    )
    threads: int | None = Field(None, ge=1, description="CPU threads for each worker; by the cores if unset.")
    workers: int = Field(1, ge=1, description="Processes that share the model and each batch, one a GPU.")
    dtype: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="What the layers compute in; auto is bfloat16 where the hardware is fast at it."
    )
    deterministic: bool = Field(
        True, description="Add up gradients in a fixed order, as an exact resume needs. Slower on a GPU."
    )
    activation_checkpointing: bool | None = Field(
        None,
        description="Compute each layer again in the backward pass, for far less memory. Chosen if unset.",
    )
    micro_batch_tokens: int | None = Field(
        None, ge=1, description="The most tokens in a pass; a longer rollout gets its own. Chosen if unset."
    )
    max_seq_len: int | None = Field(
        None, ge=2, description="Train a longer rollout in windows of this many tokens, burn-in included."
    )
    burn_in_len: int = Field(0, ge=0, description="A window's first tokens, which only rebuild its context.")
    optim: OptimizerConfig = Field(default_factory=AdamWConfig, description="The optimizer.")
    scheduler: SchedulerConfig = Field(
        default_factory=ConstantSchedulerConfig, description="The learning rate's curve."
    )
    loss: LossConfig = Field(default_factory=RatioLossConfig, description="The policy loss.")
    lora: LoraConfig | None = Field(None, description="Train a LoRA adapter. Any key of it turns it on.")
    ppo: PPOConfig | None = Field(None, description="For --algorithm ppo.")
    ilql: ILQLConfig | None = Field(None, description="For --algorithm ilql.")
    dpo: DPOConfig | None = Field(None, description="For --algorithm dpo.")
    teacher: TeacherConfig | None = Field(None, description="A model that scores the policy's tokens.")

    @property
    def pass_tokens(self) -> int:
        """A trainer that no launch has chosen for has a default."""
        return self.micro_batch_tokens or 2048

    @property
    def local_teacher(self) -> TeacherConfig | None:
        return None if self.teacher is None or self.teacher.base_url else self.teacher

    def user_code(self) -> list[str]:
        """The plug-ins that every rank would execute."""
        return [self.loss.type] if isinstance(self.loss, OwnLossConfig) else []

    @field_validator("optim", "scheduler", "loss", mode="before")
    @classmethod
    def _default_type(cls, table: object, info: ValidationInfo) -> object:
        if not isinstance(table, dict):
            return table
        default = cls.model_fields[str(info.field_name)].get_default(call_default_factory=True)
        return {"type": default.type, **table}

    @model_validator(mode="after")
    def _windows_have_room(self) -> Self:
        if self.max_seq_len is None and self.burn_in_len:
            raise ValueError("burn_in_len only applies to windows, so it needs max_seq_len")
        if self.max_seq_len is not None and self.max_seq_len <= self.burn_in_len:
            raise ValueError(
                f"max_seq_len ({self.max_seq_len}) includes burn_in_len ({self.burn_in_len}), "
                "so it must be larger"
            )
        return self

    @model_validator(mode="after")
    def _decay_falls(self) -> Self:
        if self.scheduler.type != "constant" and self.scheduler.min_lr > self.optim.lr:
            raise ValueError(
                f"scheduler.min_lr ({self.scheduler.min_lr}) is above the peak, optim.lr ({self.optim.lr})"
            )
        return self


def check_schedule(scheduler: SchedulerConfig, max_steps: int | None) -> None:
    """Refuse a decay that has no end to aim at."""
    if scheduler.type != "constant" and scheduler.decay_steps is None and max_steps is None:
        raise UserError(f"A {scheduler.type} scheduler needs --max-steps or --trainer.scheduler.decay-steps.")


def learning_rate(config: TrainerConfig, step: int, max_steps: int | None) -> float:
    """The rate of `step`, counted from 1. No step of a run is wasted on a rate of zero.

    Warm-up reaches the peak on its last step. The decay leaves the peak after its first step, and
    reaches `min_lr` just after its last.
    """
    scheduler, peak = config.scheduler, config.optim.lr
    if step <= scheduler.warmup_steps:
        return peak * step / scheduler.warmup_steps
    if scheduler.type == "constant":
        return peak
    decay_steps = scheduler.decay_steps or max((max_steps or 0) - scheduler.warmup_steps, 1)
    first_decay_step = max(scheduler.warmup_steps, (max_steps or 0) - decay_steps) + 1
    progress = min(max((step - first_decay_step) / decay_steps, 0.0), 1.0)
    share = 1 - progress if scheduler.type == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return scheduler.min_lr + (peak - scheduler.min_lr) * share
