"""The ways to grade an answer. A reward is written as a table, or as a string that is short for one."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from ...core.config import Config
from ..sandbox.config import Limits

PLAIN_REWARDS = ("exact", "number", "math", "similarity")


class BaseReward(Config):
    name: str | None = Field(None, min_length=1, description="The name under which its score is logged.")
    weight: float = Field(1.0, description="Its factor in the sum of rewards. With 0 it is only logged.")


class PlainReward(BaseReward):
    type: Literal["exact", "number", "math", "similarity"] = Field(
        "exact", description="How the completion is compared with the reference answer."
    )


class RegexReward(BaseReward):
    type: Literal["regex"] = Field("regex", description="Search the completion for a pattern.")
    pattern: str = Field(
        min_length=1, description="It must occur. If it has a group, the group must equal the answer."
    )

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except (re.error, OverflowError) as error:
            raise ValueError(f"this is not a regular expression: {error}") from error
        return pattern


class JudgeReward(BaseReward):
    type: Literal["judge"] = Field("judge", description="Ask a language model for a score.")
    base_url: str = Field(pattern="^https?://", description="The judge's OpenAI-compatible endpoint.")
    model: str = Field(min_length=1, description="The judge's model name at that endpoint.")
    api_key_var: str | None = Field(
        None, pattern=r"^[A-Za-z_]\w*$", description="The environment variable that holds its API key."
    )
    criteria: str = Field(
        "The response is correct. If there is a reference answer, its final answer agrees with that.",
        description="What a response must do to get full marks.",
    )
    max_tokens: int = Field(1024, gt=0, description="The most tokens in the judge's reply.")

    @field_validator("base_url")
    @classmethod
    def _holds_no_password(cls, url: str) -> str:
        if re.match("https?://[^/]*@", url):
            raise ValueError("a config is saved with the run, so give credentials through api_key_var")
        return url


class CodeReward(Limits, BaseReward):
    type: Literal["code"] = Field("code", description="Run the reply's program against the row's tests.")


class FunctionReward(BaseReward):
    type: Literal["function"] = Field("function", description="Call a Python function of your own.")
    function: str = Field(min_length=1, description="my_file.py:fn, package.module:fn, or an entry point.")


def _as_table(value: Any) -> Any:
    if isinstance(value, dict) and "type" not in value:
        return {"type": "exact", **value}
    if not isinstance(value, str):
        return value
    if value in PLAIN_REWARDS:
        return {"type": value}
    if value == "code" and not _is_entry_point(value):
        return {"type": "code"}
    if value.startswith("regex:"):
        return {"type": "regex", "pattern": value.removeprefix("regex:")}
    if value == "regex":
        raise ValueError("regex needs its pattern: write regex:PATTERN")
    if value == "judge":
        raise ValueError('judge needs an endpoint: write {"type": "judge", "base_url": URL, "model": NAME}')
    if value.lstrip().startswith("{"):
        try:
            return _as_table(json.loads(value))
        except json.JSONDecodeError as error:
            raise ValueError(f"this starts like a JSON table, but is not one: {error}") from error
    return {"type": "function", "function": value}


def _is_entry_point(name: str) -> bool:
    """A package's reward keeps its name when a later release builds one in."""
    from importlib.metadata import entry_points

    return bool(entry_points(group="rl.rewards", name=name))


RewardConfig = Annotated[
    PlainReward | RegexReward | JudgeReward | CodeReward | FunctionReward,
    Field(discriminator="type"),
    BeforeValidator(_as_table),
]
