"""The base of every config table, and the one table that all packages read."""

from collections.abc import Sequence
from urllib.parse import urlsplit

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


def checked_base_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.username or parts.password or parts.query:
        raise ValueError("it would put a secret in the saved config; give the key through api_key_var")
    # Reading the port raises ValueError for one that is no port.
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or " " in url:
        raise ValueError("it must look like http://127.0.0.1:8000/v1")
    return url.rstrip("/") if parts.path.strip("/") else f"{url.rstrip('/')}/v1"
