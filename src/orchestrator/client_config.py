"""The `[client]` table."""

from urllib.parse import urlsplit

from pydantic import Field, field_validator

from rlcore.config import Config


class ClientConfig(Config):
    base_url: str | None = Field(
        None, description="A running `rl serve`, as http://HOST:PORT/v1. Unset starts the embedded server."
    )
    api_key_var: str = Field(
        "RL_SERVER_TOKEN",
        pattern=r"^[A-Z_][A-Z0-9_]*$",
        description="The environment variable that holds the token for base_url.",
    )
    max_concurrent: int = Field(256, ge=1, description="The most requests in flight.")
    timeout: float = Field(1200.0, gt=0, description="Seconds to wait for one answer.")
    max_retries: int = Field(3, ge=0, description="Further tries for a request that failed or timed out.")
    connect_timeout: float = Field(600.0, gt=0, description="Seconds to wait for a server to come up.")
    max_restarts: int = Field(3, ge=0, description="How often a dead embedded server is started again.")

    @field_validator("base_url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url)
        if parts.username or parts.password or parts.query:
            raise ValueError("it would put a secret in the saved config; give the key through api_key_var")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("it must look like http://127.0.0.1:8000/v1")
        return url.rstrip("/") if parts.path.strip("/") else f"{url.rstrip('/')}/v1"
