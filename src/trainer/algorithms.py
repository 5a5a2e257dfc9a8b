"""The one table of algorithms. Nothing else branches on an algorithm's name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from .config import AlgorithmName, PPOConfig, TrainerConfig


def loss_reads(config: TrainerConfig, column: str) -> bool:
    """Whether the user's own loss names a column. Only loading it tells."""
    if not config.user_code():
        return False
    from .objectives.loss_function import LossFunction

    return column in LossFunction(config.loss).columns


def _has_kl_or_reads_reference(config: TrainerConfig) -> bool:
    return bool(config.loss.kl_coef) or loss_reads(config, "reference_logprobs")


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    source: Literal["rollouts", "examples", "scored_examples", "pairs"]
    """What its batches are made of: the policy's own rollouts, or examples that already exist."""
    advantage: str | None = None
    """How a group's rewards become advantages, unless the user chooses. None if it has no use for them."""
    columns: tuple[str, ...] = ()
    """The per-token columns that its batches come with, from `batching.segments.COLUMNS`."""
    objective: str
    """Its loss, as a class in `objectives/`. By name, since reading a config must not load torch."""
    loss_defaults: Mapping[str, Any] = field(default_factory=dict)
    """Keys of `[trainer.loss]` that hold where `norm_type` is unset."""
    needs_reference: Callable[[TrainerConfig], bool] = _has_kl_or_reads_reference
    """Whether the starting model is kept."""
    table: str | None = None
    """The table under `[trainer]` that is its alone."""
    ignores: Mapping[str, str] = field(default_factory=dict)
    """Further keys that would have no effect, and why."""
    decodes_with_heads: bool = False
    teacher_coef: float | None = None
    """The weight of a teacher's term where `[teacher] coef` is unset. None if it can take no teacher."""
    needs_reward: bool = True
    """Otherwise a table of problems is not graded unless the user asks for that."""
    from_data: "Algorithm | None" = None
    """Takes its place in a run that has no reward, or has `[offline]` data."""

    def settled(self, config: TrainerConfig) -> TrainerConfig:
        """`config`, with this algorithm's defaults where it leaves a key unset."""
        loss, teacher = config.loss, config.teacher
        if loss.norm_type is None:
            loss = loss.model_copy(update=self.loss_defaults)
        if teacher and teacher.coef is None:
            teacher = teacher.model_copy(update={"coef": self.teacher_coef})
        return config.model_copy(update={"loss": loss, "teacher": teacher})

    def resumes_from(self, other: "Algorithm") -> bool:
        """Whether a checkpoint of `other` has the heads, stores and queue that this one needs."""
        return (self.source, self.objective) == (other.source, other.objective)


_LOSS_KEYS_OUTSIDE_PPO = ("type", "norm_type", "norm_length", "kl_coef", "clip_ratio")

_DPO = Algorithm(
    source="rollouts",
    advantage="pair",
    columns=("advantages", "draws"),
    objective="dpo:DPO",
    needs_reference=lambda config: True,
    needs_reward=False,
    table="dpo",
    ignores={
        "trainer.loss": "it has a loss of its own",
        "orchestrator.advantage_type": "it pairs the best rollout of a group with the worst",
        "orchestrator.mask_truncated_completions": "a pair needs both of its rollouts",
    },
)

ALGORITHMS: Mapping[AlgorithmName, Algorithm] = {
    "grpo": Algorithm(
        source="rollouts",
        advantage="grpo",
        columns=("sampler_logprobs", "advantages"),
        objective="policy_gradient:PolicyGradient",
        teacher_coef=0.0,
    ),
    "rloo": Algorithm(
        source="rollouts",
        advantage="rloo",
        columns=("sampler_logprobs", "advantages"),
        objective="policy_gradient:PolicyGradient",
        # A rollout is one action: its tokens are summed, and the mean is over rollouts.
        loss_defaults={"norm_type": "constant", "norm_length": 1},
        ignores={"orchestrator.advantage_type": "its baseline is the mean of the other rollouts"},
        teacher_coef=0.0,
    ),
    "ppo": Algorithm(
        source="rollouts",
        columns=("sampler_logprobs", "rewards"),
        objective="ppo:PPO",
        needs_reference=lambda config: bool((config.ppo or PPOConfig()).kl_coef),
        table="ppo",
        ignores={
            "orchestrator.advantage_type": "its baseline is the value head",
            **{
                f"trainer.loss.{name}": "its clip and its KL penalty are set in [trainer.ppo]"
                for name in _LOSS_KEYS_OUTSIDE_PPO
            },
        },
    ),
    "ilql": Algorithm(
        source="scored_examples",
        columns=("standardised_rewards",),
        objective="ilql:ILQL",
        table="ilql",
        ignores={"trainer.loss": "it has a loss of its own"},
        decodes_with_heads=True,
    ),
    "sft": Algorithm(
        source="examples", objective="sft:SFT", ignores={"trainer.loss": "it has a loss of its own"}
    ),
    "distill": Algorithm(
        source="rollouts",
        columns=("sampler_logprobs", "advantages"),
        objective="policy_gradient:PolicyGradient",
        teacher_coef=1.0,
        needs_reward=False,
        ignores=dict.fromkeys(
            ("orchestrator.advantage_type", "orchestrator.length_penalty"),
            "it trains on no reward. To add one, use --algorithm grpo with --trainer.teacher.coef",
        ),
    ),
    "dpo": replace(_DPO, from_data=replace(_DPO, source="pairs", advantage=None)),
}
