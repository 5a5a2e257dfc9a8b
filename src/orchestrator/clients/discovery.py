"""Waiting for a server to come up, and learning what it is."""

import asyncio
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from ...core.errors import RunError, UserError
from .config import ClientConfig
from .connection import Connection, RequestRejected, ServerUnreachable
from .dialects import KINDS


@dataclass(frozen=True)
class Address:
    base_url: str
    key: str | None = field(default=None, repr=False)
    death_notice: Callable[[], str | None] = lambda: None
    """Tells why the server will never answer again, or None while it still may."""


@dataclass(frozen=True)
class ModelCard:
    kind: str
    model: str
    """The name by which requests address it."""
    max_model_len: int | None
    is_deterministic: bool
    """Whether a request's answer is the same bits whatever else the server is doing."""
    dtype: str | None = None
    """The precision of its matrices, if it tells."""
    vllm_release: tuple[int, int] | None = None
    is_batched: bool = True


async def discover(address: Address, connection: Connection, config: ClientConfig, model: str) -> ModelCard:
    """Raises `ServerUnreachable` if the server is not up within `connect_timeout`."""
    deadline = time.monotonic() + config.connect_timeout
    while True:
        try:
            return await _read_card(address, connection, config, model)
        except RequestRejected as refusal:
            raise UserError(describe_refusal(address, config, refusal)) from None
        except ServerUnreachable:
            if notice := address.death_notice():
                raise RunError(notice) from None
            if time.monotonic() >= deadline:
                raise
        await asyncio.sleep(0.25)


def describe_refusal(address: Address, config: ClientConfig, refusal: RequestRejected) -> str:
    if refusal.is_about_the_key:
        return (
            f"The server at {address.base_url} refused this run's key: {refusal}. "
            f"Set {config.api_key_var} to the key that the server was started with."
        )
    return f"The server at {address.base_url} is not usable: {refusal}."


async def _read_card(address: Address, connection: Connection, config: ClientConfig, model: str) -> ModelCard:
    listing = (await connection.get("/v1/models")).get("data") or ()
    # A card with a parent is a LoRA adapter.
    cards = [card for card in listing if isinstance(card, dict) and card.get("id") and not card.get("parent")]
    if not cards:
        raise UserError(f"The server at {address.base_url} lists no model. Start it with {model}.")
    card = next((card for card in cards if card["id"] == model), cards[0])
    kind = card.get("owned_by") if config.server_type == "auto" else config.server_type
    if kind not in KINDS:
        raise UserError(
            f"The server at {address.base_url} is not `rl serve`, vLLM or SGLang, so it cannot take weights. "
            "If it is one of them behind a proxy, say which with --orchestrator.client.server-type."
        )
    health = await connection.get("/health")
    limit = card.get("max_model_len")
    if limit and kind == "sglang":
        limit -= 1  # It refuses a request that could fill the context to the last token.
    dtype, release = health.get("dtype"), None
    if kind == "vllm":
        if found := await _look_up(connection, "/server_info", "vllm_config", r"\bdtype=torch\.(\w+)"):
            dtype = found[1]
        # A build from a clone without tags calls itself 0.1.dev.
        if found := await _look_up(connection, "/version", "version", r"^(?!0\.1\.dev)(\d+)\.(\d+)"):
            release = int(found[1]), int(found[2])
    is_deterministic, is_batched = bool(health.get("deterministic")), bool(health.get("batched", True))
    return ModelCard(str(kind), card["id"], limit, is_deterministic, dtype, release, is_batched)


async def _look_up(connection: Connection, route: str, key: str, pattern: str) -> re.Match[str] | None:
    """A fact that the run can do without, from a route that a server or its proxy may lack."""
    with suppress(RequestRejected, ServerUnreachable):
        return re.search(pattern, str((await connection.get(route)).get(key)))
    return None
