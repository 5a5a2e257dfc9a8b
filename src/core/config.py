"""The base of every config table, and the one table that all packages read."""

from collections.abc import Sequence

from pydantic import BaseModel, ConfigDict, Field, JsonValue


class Config(BaseModel):
    """A table of settings. Each field's description is its line in `rl --help`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class ModelConfig(Config):
    name: str = Field(min_length=1, description="A Hugging Face model name, or a model folder.")
    revision: str | None = Field(None, description="The branch, tag or commit of a model on the hub.")
    chat_template_kwargs: dict[str, JsonValue] = Field(
        {}, description="Keywords for the model's chat template, such as { enable_thinking = false }."
    )


def flag_name(key: Sequence[str]) -> str:
    return "--model-name" if tuple(key) == ("model", "name") else "--" + ".".join(key).replace("_", "-")
