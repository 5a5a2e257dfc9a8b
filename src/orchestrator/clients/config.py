"""The `[client]` table."""

import os
from typing import Literal

from pydantic import Field, field_validator

from ...core.config import Config, checked_base_url
from ...core.errors import UserError

_USUAL_KEY_VAR = "RL_SERVER_TOKEN"


class ClientConfig(Config):
    base_url: str | list[str] | None = Field(
        None, description="A running server, as http://HOST:PORT/v1, or several. Unset starts one."
    )
    server_type: Literal["auto", "rl", "vllm", "sglang"] = Field(
        "auto", description="What runs at base_url. auto asks each server."
    )
    api_key_var: str = Field(
        _USUAL_KEY_VAR,
        pattern=r"^[A-Z_][A-Z0-9_]*$",
        description="The environment variable that holds the key for base_url, if it needs one.",
    )
    max_concurrent: int = Field(256, ge=1, description="The most requests in flight, over all servers.")
    timeout: float = Field(1200.0, gt=0, description="Seconds to wait for one answer.")
    max_retries: int = Field(3, ge=0, description="Further tries for a request that failed or timed out.")
    connect_timeout: float = Field(600.0, gt=0, description="Seconds to wait for a server to come up.")
    max_restarts: int = Field(3, ge=0, description="How often a server that the run started is restarted.")
    max_logprob_gap: float = Field(
        0.1, gt=0, description="Refuse a server whose logprobs at the start are this far off, on average."
    )

    @property
    def base_urls(self) -> list[str]:
        return [self.base_url] if isinstance(self.base_url, str) else list(self.base_url or ())

    def read_key(self) -> str | None:
        """Only a variable that the user has named must be set: many servers need no key."""
        return read_key(self.api_key_var, is_needed=self.api_key_var != _USUAL_KEY_VAR)

    @field_validator("base_url")
    @classmethod
    def _check_urls(cls, given: str | list[str] | None) -> str | list[str] | None:
        if given is None:
            return None
        urls = [
            checked_base_url(url.strip()) for url in (given.split(",") if isinstance(given, str) else given)
        ]
        if not urls:
            raise ValueError("it is an empty list")
        if len(set(urls)) < len(urls):
            raise ValueError("it names a server twice")
        return urls[0] if len(urls) == 1 else urls


def read_key(variable: str, *, is_needed: bool = True) -> str | None:
    key = os.environ.get(variable, "").strip()
    if not key and is_needed:
        raise UserError(f"The environment variable {variable}, for the server's key, is not set.")
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"The key in {variable} has characters that no HTTP header can carry.")
    return key or None
