"""The orchestrator's side of the server's API: token ids in, token ids out, and new weights."""

import asyncio
import ipaddress
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import openai

from orchestrator.client_config import ClientConfig
from orchestrator.completer import RequestFailed
from rlcore.errors import RunError
from rlcore.records import Completion

logger = logging.getLogger(__name__)

# Servers fill omitted fields from the model's generation config, which would change the distribution.
NEUTRAL_SAMPLING = {
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}


@dataclass(frozen=True)
class Weights:
    """A published folder of weights, and the label under which the server holds it."""

    folder: Path
    label: str


@dataclass(frozen=True)
class ServerInfo:
    max_model_len: int | None
    is_deterministic: bool
    """Whether a request's answer is the same bits whatever else the server is doing."""


class _WrongWeights(Exception):
    pass


class InferenceClient:
    def __init__(
        self,
        config: ClientConfig,
        *,
        base_url: str,
        token: str | None,
        model: str,
        death_notice: Callable[[], str | None] = lambda: None,
    ) -> None:
        """`death_notice` tells why the server will never answer again, or None while it still may."""
        self._config = config
        self._base_url = base_url
        self._root = base_url.removesuffix("/v1")
        self._model = model
        self._death_notice = death_notice
        self._openai = openai.AsyncOpenAI(
            base_url=base_url,
            api_key=token or "none",
            max_retries=0,
            timeout=config.timeout,
            # A proxy from the environment cannot reach this machine's loopback.
            http_client=openai.DefaultAsyncHttpxClient(trust_env=not _is_loopback(base_url)),
        )
        self._slots = asyncio.Semaphore(config.max_concurrent)
        self._weights: Weights | None = None
        self._reloading = asyncio.Lock()
        self._reloads = 0

    async def close(self) -> None:
        await self._openai.close()

    async def connect(self) -> ServerInfo:
        """Wait for the server to come up, and address whichever model it serves from now on."""
        card = ((await self._get("/models")).get("data") or [{}])[0]
        self._model = card.get("id", self._model)
        health = await self._get(f"{self._root}/health")
        return ServerInfo(card.get("max_model_len"), bool(health.get("deterministic")))

    async def load_weights(self, weights: Weights) -> None:
        """Have the server take these weights. From now on, no other weights may answer a request."""
        self._weights = weights
        body = {"path": str(weights.folder.resolve()), "version": weights.label}
        try:
            await self._request(f"{self._root}/update_weights", body)
        except RequestFailed as error:
            raise RunError(f"The server at {self._base_url} did not take the new weights: {error}") from None

    async def complete(
        self, prompt_ids: Sequence[int], *, seed: int, temperature: float, max_tokens: int
    ) -> Completion:
        body = {
            "model": self._model,
            "prompt": list(prompt_ids),
            "seed": seed,
            "temperature": temperature,
            "max_tokens": max_tokens,
            "logprobs": 0,
            "return_token_ids": True,
            **NEUTRAL_SAMPLING,
        }
        if self._weights is not None:
            body["weight_version"] = self._weights.label
        async with self._slots:
            # One more round than there can be restarts, each of which loses the weights once.
            for _ in range(self._config.max_restarts + 2):
                reloads = self._reloads
                try:
                    return _read_completion(await self._request("/completions", body))
                except _WrongWeights:
                    await self._reload_weights(seen=reloads)
        raise RunError(
            f"The server at {self._base_url} keeps losing this run's weights. Is another run using it?"
        )

    async def _reload_weights(self, seen: int) -> None:
        async with self._reloading:
            # Every request in flight finds out at once; one reload serves them all.
            if self._reloads == seen and self._weights is not None:
                logger.warning("The server holds other weights. Sending this run's again.")
                await self.load_weights(self._weights)
                self._reloads += 1

    async def _get(self, path: str) -> dict[str, Any]:
        try:
            return await self._request(path, None, timeout=self._config.connect_timeout)
        except RequestFailed as error:
            raise RunError(f"The server at {self._base_url} is not usable: {error}") from None

    async def _request(
        self, path: str, body: dict[str, Any] | None, *, timeout: float | None = None
    ) -> dict[str, Any]:
        """Retry a failed request a set number of times, and an absent server for a set time."""
        timeout = timeout or self._config.timeout
        failures = 0
        away_until = math.inf
        while True:
            try:
                return await self._send(path, body, timeout)
            except (TimeoutError, openai.APITimeoutError):
                cause, away = f"no answer within {timeout:g} s", False
            except openai.APIConnectionError as error:
                cause, away = f"no connection ({error.__cause__ or error})", True
            except openai.APIStatusError as error:
                cause, away = self._retryable_cause(error), error.status_code == 503
            if notice := self._death_notice():
                raise RunError(notice)
            if away:
                away_until = min(away_until, time.monotonic() + self._config.connect_timeout)
                if time.monotonic() >= away_until:
                    raise RunError(
                        f"The server at {self._base_url} has been away for "
                        f"{self._config.connect_timeout:g} s (--orchestrator.client.connect-timeout): "
                        f"{cause}."
                    )
            elif (failures := failures + 1) > self._config.max_retries:
                raise RequestFailed(f"{cause}, in {failures} tries")
            logger.debug("Retrying %s: %s.", path, cause)
            await asyncio.sleep(min(0.25 * 2**failures, 10.0))

    async def _send(self, path: str, body: dict[str, Any] | None, timeout: float) -> dict[str, Any]:
        options: openai.RequestOptions = {"timeout": timeout}
        # The client's own timeout is per read, so it alone would let a trickling answer last for ever.
        async with asyncio.timeout(timeout):
            if body is None:
                answer = await self._openai.get(path, cast_to=object, options=options)
            else:
                answer = await self._openai.post(path, cast_to=object, body=body, options=options)
        return answer if isinstance(answer, dict) else {}

    def _retryable_cause(self, error: openai.APIStatusError) -> str:
        """Describe a status that another try may cure. Raise for any other."""
        detail = error.body.get("message") if isinstance(error.body, dict) else None
        cause = f"HTTP {error.status_code} ({str(detail or error.message)[:300]})"
        if error.status_code == 409:
            raise _WrongWeights from None
        if error.status_code in (401, 403):
            raise RunError(
                f"The server at {self._base_url} refused this run's token (HTTP {error.status_code}). "
                f"Set {self._config.api_key_var} to the same value for the server and the run."
            ) from None
        if error.status_code in (404, 405):
            raise RunError(f"{error.request.url} answered {cause}.") from None
        if error.status_code < 500 and error.status_code not in (408, 429):
            raise RequestFailed(cause) from None
        return cause


def _read_completion(answer: dict[str, Any]) -> Completion:
    choice = (answer.get("choices") or [{}])[0]
    finish_reason = choice.get("finish_reason")
    if finish_reason not in ("stop", "length"):
        raise RequestFailed(f"the server ended the completion with {finish_reason!r}")
    token_ids = choice.get("token_ids")
    logprobs = (choice.get("logprobs") or {}).get("token_logprobs")
    if not token_ids:
        raise RunError("The server returned no token ids. Training needs the ids that it sampled, not text.")
    if logprobs is None or len(logprobs) != len(token_ids):
        raise RunError("The server did not return one logprob for each sampled token.")
    if not all(isinstance(logprob, int | float) and math.isfinite(logprob) for logprob in logprobs):
        raise RequestFailed("the server returned a logprob that is not finite")
    return Completion(tuple(token_ids), tuple(map(float, logprobs)), choice.get("text") or "", finish_reason)


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
