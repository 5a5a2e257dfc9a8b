"""The `[eval]` table: measuring the model on problems that it never trains on."""

from pydantic import Field

from rlcore.config import Config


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
    max_tokens: int | None = Field(
        None, ge=1, description="The most new tokens in a turn of evaluation. As in training if unset."
    )
    pass_threshold: float = Field(1.0, description="A rollout passes if its reward is at least this.")
