"""The arguments of the `qa` environment: a table of problems, and how to grade an answer."""

from typing import Any

from pydantic import Field, field_validator

from orchestrator.rewards.config import FunctionReward, PlainReward, RewardConfig
from rlcore.config import Config


class QAArgs(Config):
    dataset_name: str = Field(
        min_length=1,
        description="A hub dataset, a dataset folder, or a Parquet, JSONL, JSON, CSV or TSV file.",
    )
    dataset_subset: str | None = Field(None, description="The subset of a hub dataset that has several.")
    dataset_split: str | None = Field(
        None, description="The split to train on: by default, train or the only one."
    )
    eval_dataset_name: str | None = Field(None, description="Another dataset or file to evaluate on.")
    eval_subset: str | None = Field(None, description="The subset to evaluate on.")
    eval_split: str | None = Field(None, description="The split to evaluate on.")
    system_prompt: str | None = Field(None, description="Put before each prompt that has no system message.")
    prompt_column: str | None = Field(None, description="By default: prompt, question, problem or messages.")
    answer_column: str | None = Field(None, description="By default: answer, ground_truth or solution.")
    task_column: str | None = Field(None, description="By default: task.")
    info_column: str | None = Field(None, description="By default: info.")
    reward: list[RewardConfig] = Field(
        default_factory=lambda: list[RewardConfig]([PlainReward()]),
        min_length=1,
        description="exact, number, math, similarity, regex:PATTERN, my_file.py:fn, a table, or a list.",
    )
    reward_timeout: float = Field(
        60.0, gt=0, description="Seconds after which one call of a grader is stopped."
    )
    reward_workers: int = Field(
        4, gt=0, description="The most calls of one plain grader at a time, each in a process."
    )

    @field_validator("reward", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return value if isinstance(value, list | tuple) else [value]

    def user_code(self) -> list[str]:
        """The plug-ins that grading would run."""
        return [reward.function for reward in self.reward if isinstance(reward, FunctionReward)]
