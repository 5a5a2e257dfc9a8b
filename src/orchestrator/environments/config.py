"""The `[environment]` table: which task to train on."""

import codecs
import json
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import entry_points
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, field_validator, model_validator

from ...core.config import Config
from ...core.plugins import plugin_file
from ...data.prompt_template import template_fields
from ..rewards.config import CodeReward, FunctionReward, PlainReward, RewardConfig

BUILT_IN_ENVIRONMENTS = ("reverse-text", "qa", "agent", "verifiers")

_ID = f"The task: {', '.join(BUILT_IN_ENVIRONMENTS)}, or your own as ./my_env.py, a module or an entry point."
_ARGS = "The environment's own arguments."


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
    prompt_column: str | None = Field(
        None, description="By default: prompt, question, problem, messages or conversations."
    )
    prompt_template: str | None = Field(
        None,
        description="Builds the prompt from columns, each named as {column}. A list becomes lettered lines.",
    )
    raw_prompt: bool = Field(False, description="Send each prompt as written, without the chat template.")
    answer_column: str | None = Field(None, description="By default: answer, ground_truth or solution.")
    answer_index_base: int | None = Field(
        None, ge=0, le=1, description="Answers are positions in the template's list, and this one means A."
    )
    task_column: str | None = Field(None, description="By default: task.")
    info_column: str | None = Field(None, description="By default: info.")
    encoding: str | None = Field(
        None, description="The encoding of text files, such as cp1250. Else detected."
    )
    delimiter: str | None = Field(None, description="The character between CSV cells, or tab. Else detected.")
    reward: list[RewardConfig] = Field(
        default_factory=lambda: list[RewardConfig]([PlainReward()]),
        description="exact, number, math, similarity, code, regex:PATTERN, my_file.py:fn, a table or a list.",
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

    @field_validator("prompt_template")
    @classmethod
    def _plain_fields(cls, value: str | None) -> str | None:
        if value is not None:
            template_fields(value)
        return value

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str | None) -> str | None:
        if value is None:
            return None
        with suppress(LookupError, ValueError):
            # Python also calls some codecs text encodings that no file is saved in.
            if "a".encode(value) and not re.search("idna|punycode|escape", codecs.lookup(value).name):
                return value
        raise ValueError(f"{value!r} is not an encoding. Some are utf-8, cp1252, cp1251, gbk and shift_jis")

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, value: str | None) -> str | None:
        if value in ("tab", "\\t"):
            return "\t"
        if value is not None and (len(value) != 1 or value in '"\r\n'):
            raise ValueError("it must be tab, or one character other than a quote or a line break")
        return value

    @model_validator(mode="after")
    def _no_idle_key(self) -> Self:
        if self.prompt_template and self.prompt_column:
            raise ValueError("prompt_template takes the place of prompt_column. Give only one of them")
        if self.raw_prompt and self.system_prompt:
            raise ValueError("raw_prompt adds nothing to a prompt, so system_prompt would have no effect")
        if self.answer_index_base is not None and not self.prompt_template:
            raise ValueError("answer_index_base needs a prompt_template that names the list of choices")
        if any(isinstance(each, CodeReward) and each.timeout >= self.reward_timeout for each in self.reward):
            raise ValueError(
                f"the code reward's timeout must be below reward_timeout ({self.reward_timeout:g}), "
                "or an endless program would fail its rollout instead of scoring 0"
            )
        return self

    def user_code(self) -> list[str]:
        """The plug-ins that grading would run."""
        return [reward.function for reward in self.reward if isinstance(reward, FunctionReward)]


class AgentArgs(QAArgs):
    agent: str | None = Field(None, min_length=1, description="The agent as a function: my_agent.py:run.")
    command: list[str] | None = Field(
        None, min_length=1, description="The agent as a command. Text is split into words, and no shell runs."
    )
    max_calls: int = Field(32, ge=1, description="The most calls of the model in one rollout.")
    max_sampled_tokens: int | None = Field(
        None, ge=1, description="The most tokens that all of a rollout's calls may sample together."
    )
    max_concurrent: int | None = Field(
        None, ge=1, description="The most agents at a time. By default 16 commands, or a function for each."
    )
    error_reward: float | None = Field(
        None, description="The reward of an agent that raises after calling the model. Unset, it gets none."
    )

    @field_validator("command", mode="before")
    @classmethod
    def _words(cls, value: Any) -> Any:
        return shlex.split(value) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_agent(self) -> Self:
        if (self.agent is None) == (self.command is None):
            raise ValueError("give either agent, a function such as my_agent.py:run, or command")
        if self.raw_prompt:
            raise ValueError("an agent writes its own messages, so raw_prompt would have no effect")
        return self

    def user_code(self) -> list[str]:
        return [*filter(None, [self.agent]), *super().user_code()]


class _Common(Config):
    name: str | None = Field(
        None,
        pattern=r"^[\w.-]+$",
        description="Its name in metrics and rows, in a run with several environments; by default from id.",
    )
    weight: float = Field(
        1.0, gt=0, description="Its share of the draws, in a run with several environments."
    )

    def user_code(self) -> list[str]:
        """The plug-ins that loading this environment would run."""
        return []


class ReverseTextArgs(Config):
    unit: Literal["words", "characters"] = Field("words", description="What is put in reverse order.")
    dataset_name: str | None = Field(
        None,
        min_length=1,
        description="A file, folder or hub dataset with the text in `prompt`; else generated.",
    )
    dataset_split: str | None = Field(None, description="The split of that dataset to train on.")
    eval_dataset_name: str | None = Field(None, min_length=1, description="Another dataset to evaluate on.")


class ReverseTextConfig(_Common):
    id: Literal["reverse-text"] = Field("reverse-text", description=_ID)
    args: ReverseTextArgs = Field(default_factory=ReverseTextArgs, description=_ARGS)


class QAConfig(_Common):
    id: Literal["qa"] = Field("qa", description=_ID)
    args: QAArgs = Field(description=_ARGS)

    def user_code(self) -> list[str]:
        return self.args.user_code()


class AgentConfig(QAConfig):
    id: Literal["agent"] = Field("agent", description=_ID)  # type: ignore[assignment]
    args: AgentArgs = Field(description=_ARGS)

    @staticmethod
    def is_shadowed() -> bool:
        """Whether the user has an environment of their own by this name, which wins. None of it is run."""
        file = plugin_file("agent")
        is_a_module = file is not None and b"load_environment" in file.read_bytes()
        return is_a_module or bool(entry_points(group="rl.environments", name="agent"))


class VerifiersArgs(Config):
    env_id: str = Field(min_length=1, description="An installed verifiers environment, or its .py file.")
    env_args: dict[str, Any] = Field(
        default_factory=dict,
        description="Keywords for its load_environment. With venv, verifiers' [env] table.",
    )
    dataset_name: str | None = Field(
        None, min_length=1, description="A buffer of an earlier stage, to train on instead of its own rows."
    )
    venv: str | None = Field(
        None, min_length=1, description="A virtual environment with verifiers 0.4. env_id is then a task set."
    )
    select: dict[str, Any] = Field(default_factory=dict, description="With venv, verifiers' [select] table.")
    max_concurrent: int | None = Field(
        None, ge=1, description="With venv, the most episodes at a time. By default 16."
    )

    @model_validator(mode="after")
    def _no_idle_key(self) -> Self:
        if self.venv is None and (self.select or self.max_concurrent):
            raise ValueError("select and max_concurrent are for verifiers 0.4, which needs venv")
        if self.venv and '"headers": {' in json.dumps(self.env_args, default=str):
            raise ValueError("headers would be saved with the run, secrets included. Use headers_from_env")
        return self


class VerifiersConfig(_Common):
    id: Literal["verifiers"] = Field("verifiers", description=_ID)
    args: VerifiersArgs = Field(description=_ARGS)

    def user_code(self) -> list[str]:
        return [self.args.env_id]


class CustomEnvironmentConfig(_Common):
    id: str = Field(min_length=1, description=_ID)
    args: dict[str, Any] = Field(default_factory=dict, description="Keywords for its load_environment.")

    def user_code(self) -> list[str]:
        return [self.id]


def _kind(value: Any) -> str:
    if not isinstance(value, Mapping):
        return "custom" if isinstance(value, CustomEnvironmentConfig) else getattr(value, "id", "custom")
    name = value.get("id", "reverse-text")
    is_built_in = name in BUILT_IN_ENVIRONMENTS and not (name == "agent" and AgentConfig.is_shadowed())
    return name if is_built_in else "custom"


EnvironmentConfig = Annotated[
    Annotated[ReverseTextConfig, Tag("reverse-text")]
    | Annotated[QAConfig, Tag("qa")]
    | Annotated[AgentConfig, Tag("agent")]
    | Annotated[VerifiersConfig, Tag("verifiers")]
    | Annotated[CustomEnvironmentConfig, Tag("custom")],
    Discriminator(_kind),
]
