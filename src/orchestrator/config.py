"""The `[orchestrator]` table: orch.toml."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from ..buffers.config import BufferConfig, CustomBufferConfig, SimpleConfig
from ..core.config import Config
from ..core.functions import built_in_or_own
from ..trainer.config import BUILT_IN_ADVANTAGES, AdvantageType
from .clients.config import ClientConfig
from .environments.config import EnvironmentConfig, QAConfig, ReverseTextConfig


class OfflineConfig(Config):
    data: str = Field(
        min_length=1,
        description="A run's folder, or a table with prompt, completion and reward, or of pairs.",
    )
    min_reward: float | None = Field(None, description="Leave out the samples whose reward is below this.")


class EvalConfig(Config):
    interval: int = Field(10, ge=1, description="Evaluate at step 0, every this many steps, and at the end.")
    holdout: float | None = Field(
        None, gt=0, lt=1, description="Hold out this fraction of the problems, chosen by their ids."
    )
    num_examples: int | None = Field(
        None, ge=1, description="Evaluate at most this many problems of each environment, always the same."
    )
    rollouts_per_example: int = Field(
        1, ge=1, description="Rollouts of each problem: the largest k of pass@k."
    )
    temperature: float = Field(1.0, ge=0, description="The sampling temperature in evaluation; 0 is greedy.")
    top_p: float = Field(
        1.0, gt=0, le=1, description="Evaluation samples from the likeliest tokens that add up to this."
    )
    max_tokens: int | None = Field(
        None, ge=1, description="The most new tokens in a turn of evaluation. As in training if unset."
    )
    pass_threshold: float = Field(1.0, description="A rollout passes if its reward is at least this.")


class SamplingConfig(Config):
    temperature: float = Field(1.0, gt=0, description="Logits are divided by this, in sampling and training.")
    max_tokens: int | None = Field(
        None, ge=1, description="The most new tokens in a turn. Unset allows what seq_len leaves."
    )
    top_p: float = Field(1.0, description="Only 1: a cut-off distribution is not the one that is trained.")
    stop: list[Annotated[str, Field(min_length=1)]] = Field(
        [], description="Strings that end a turn. They are trained, and left out of the completion."
    )

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_several(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("top_p")
    @classmethod
    def _refuse_cut_off(cls, top_p: float) -> float:
        if top_p != 1:
            raise ValueError(
                "it would bias the gradient, so only 1 is allowed; lower the temperature instead, "
                "or set eval.top_p for evaluation alone"
            )
        return top_p


class LengthPenaltyConfig(Config):
    limit: int | None = Field(
        None, ge=1, description="The sampled tokens at which the whole coef is lost; max_tokens if unset."
    )
    margin: int | None = Field(
        None,
        ge=1,
        description="The penalty begins this many tokens before the limit; a fifth of it if unset.",
    )
    coef: float = Field(1.0, gt=0, description="What a rollout of the limit's length loses of its reward.")

    def of(self, tokens: int, max_tokens: int | None) -> float:
        """What is added to the reward of a rollout with this many sampled tokens."""
        limit = self.limit or max_tokens or 0
        margin = self.margin or limit / 5
        return self.coef * min(limit - margin - tokens, 0) / margin


class EarlyStoppingConfig(Config):
    type: Literal["early-stopping"] = Field("early-stopping", description="Stop when a metric stalls.")
    metric: str = Field("eval/reward/mean", description="The key of metrics.jsonl to watch.")
    mode: Literal["max", "min"] = Field("max", description="Which way is better.")
    patience: int = Field(3, ge=1, description="Stop after this many values that are no better.")
    min_delta: float = Field(0.0, ge=0, description="A gain must be larger than this to count.")


class UserCallbackConfig(Config, extra="allow"):
    type: str = Field(description="my_file.py:MyCallback. The table's other keys go to its constructor.")


CallbackConfig = EarlyStoppingConfig | UserCallbackConfig


class OrchestratorConfig(Config):
    batch_size: int = Field(32, ge=1, description="Rollouts a step, or stored examples or pairs.")
    rollouts_per_example: int = Field(8, ge=1, description="Rollouts in a group: one draw of one problem.")
    micro_batch_size: int | None = Field(None, ge=1, description="The most rollouts in one training pass.")
    seq_len: int = Field(2048, ge=2, description="The most tokens in a rollout, its prompt included.")
    schedule: Literal["exact", "streaming"] = Field(
        "exact", description="exact resumes bit for bit; streaming never waits for a slow rollout."
    )
    advantage_type: AdvantageType | str | None = Field(
        None,
        description="How a group's rewards become advantages; your own is my_file.py:function. "
        "By the algorithm if unset.",
    )
    length_penalty: LengthPenaltyConfig | None = Field(
        None, description="Train on lower rewards for long rollouts. This, or any key of it, turns that on."
    )
    mask_truncated_completions: bool = Field(
        False, description="Do not train on completions that were cut off. They stay in the baseline."
    )
    max_failure_rate: float = Field(
        0.5, ge=0, le=1, description="Stop when more than this share of recent rollouts got no reward."
    )
    keep_scores: bool = Field(
        False, description="Keep the history of problems that were scored before the grader changed."
    )
    environment_timeout: float = Field(
        600.0, gt=0, description="Seconds that one call to the environment or its reward may take."
    )
    step_timeout: float = Field(21600.0, gt=0, description="Seconds that training on one batch may take.")
    environment: EnvironmentConfig | list[EnvironmentConfig] = Field(
        default_factory=ReverseTextConfig, description="The task, or a list of them."
    )
    sampling: SamplingConfig = Field(default_factory=SamplingConfig, description="How rollouts are sampled.")
    buffer: BufferConfig = Field(default_factory=SimpleConfig, description="Which problems are trained on.")
    offline: OfflineConfig | None = Field(None, description="The samples that sft, ilql or dpo learns from.")
    client: ClientConfig = Field(default_factory=ClientConfig, description="How the server is reached.")
    eval: EvalConfig | None = Field(None, description="Evaluation on held-out problems.")
    callbacks: list[CallbackConfig] = Field([], description="A list of callbacks, called in order.")

    @property
    def groups_per_batch(self) -> int:
        return self.batch_size // self.rollouts_per_example

    @property
    def environments(self) -> list[EnvironmentConfig]:
        return self.environment if isinstance(self.environment, list) else [self.environment]

    @property
    def has_reward(self) -> bool:
        return not any(isinstance(each, QAConfig) and not each.args.reward for each in self.environments)

    def without_default_reward(self) -> Self:
        """Where a table's reward is left unset, it has none."""

        def ungraded(each: EnvironmentConfig) -> EnvironmentConfig:
            if not isinstance(each, QAConfig) or "reward" in each.args.model_fields_set:
                return each
            return each.model_copy(update={"args": each.args.model_copy(update={"reward": []})})

        given = self.environment
        changed = list(map(ungraded, given)) if isinstance(given, list) else ungraded(given)
        return self.model_copy(update={"environment": changed})

    def user_code(self) -> list[str]:
        """The plug-ins that a run with this config would execute."""
        specs = [spec for environment in self.environments for spec in environment.user_code()]
        specs += [callback.type for callback in self.callbacks if isinstance(callback, UserCallbackConfig)]
        if self.advantage_type and self.advantage_type not in BUILT_IN_ADVANTAGES:
            specs.append(self.advantage_type)
        return [*specs, self.buffer.type] if isinstance(self.buffer, CustomBufferConfig) else specs

    @field_validator("advantage_type", mode="before")
    @classmethod
    def _names_a_function(cls, name: object) -> object:
        return built_in_or_own(name, BUILT_IN_ADVANTAGES)

    @model_validator(mode="after")
    def _penalty_has_room(self) -> Self:
        if (penalty := self.length_penalty) is None:
            return self
        if (limit := penalty.limit or self.sampling.max_tokens) is None:
            raise ValueError("length_penalty needs its limit, or sampling.max_tokens")
        if (penalty.margin or 0) > limit:
            raise ValueError(f"length_penalty.margin ({penalty.margin}) is over its limit ({limit})")
        if not penalty.of(self.seq_len, limit):
            raise ValueError(
                f"length_penalty begins beyond seq_len ({self.seq_len}), so it would never apply"
            )
        if self.advantage_type == "maxrl":
            raise ValueError("length_penalty can make a reward negative, which maxrl cannot take")
        return self

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if not self.environments:
            raise ValueError("environment is an empty list")
        for callback in self.callbacks:
            watches_eval = isinstance(callback, EarlyStoppingConfig) and callback.metric.startswith("eval/")
            if watches_eval and self.eval is None:
                raise ValueError("early-stopping watches an eval/ metric, but there is no [eval] table")
        return self
