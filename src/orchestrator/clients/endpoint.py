"""Sampling through a stock `openai` client, from a server that need not be ours."""

import asyncio
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import openai

from ...core.errors import RunError
from ...core.records import Completion, FinishReason, Message, Usage
from ...model.chat.calls import TEXT
from ...model.chat.history import reasoning_of
from .connection import (
    NO_STOP,
    NoRoom,
    RequestFailed,
    RequestRejected,
    Stop,
    completion_request,
    read_completion,
)
from .rate_limits import RateLimited, RateLimitWaiter

logger = logging.getLogger(__name__)

_TOO_LONG = re.compile(r"context.(length|size|window)|max_model_len|too long|maximum.* length", re.IGNORECASE)


class Endpoint:
    """One model at one address. Retries are the client's own; `timeout` bounds a request with all of them."""

    def __init__(
        self,
        client: openai.AsyncOpenAI,
        model: str,
        *,
        max_concurrent: int,
        timeout: float,
        limit_field: str = "max_tokens",
        waits: bool = True,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """Unless it `waits`, a rate limit raises `RateLimited`, for the caller to wait out."""
        self._client = client
        self._model = model
        self._slots = asyncio.Semaphore(max_concurrent)
        self._timeout = timeout
        self._limit_field = limit_field
        self._template_kwargs = template_kwargs
        self._refused: set[str] = set()
        self._rate_limit = RateLimitWaiter(str(client.base_url)) if waits else None
        self._asking = asyncio.Lock()
        self._reads_calls: bool | None = None

    async def reads_calls(self) -> bool:
        """Whether it is a server of ours that knows the model's own tool format. Others may ignore tools."""
        async with self._asking:
            if self._reads_calls is None:
                try:
                    cards = await asyncio.wait_for(_cards(self._client), self._timeout)
                except (openai.APIStatusError, ValueError):
                    cards = []
                except (TimeoutError, openai.APIError) as error:
                    raise RequestFailed(f"The server did not list its models: {error!r}") from None
                self._reads_calls = any(card.get("tool_format", TEXT.name) != TEXT.name for card in cards)
            return self._reads_calls

    async def complete(
        self,
        prompt_ids: Sequence[int],
        *,
        seed: int,
        temperature: float,
        max_tokens: int,
        top_p: float = 1.0,
        stop: Stop = NO_STOP,
    ) -> Completion:
        body = completion_request(
            prompt_ids, seed=seed, temperature=temperature, max_tokens=max_tokens, top_p=top_p, stop=stop
        )
        return read_completion(await self._post("/completions", body))

    async def chat(
        self,
        messages: Sequence[Message],
        *,
        seed: int | None,
        temperature: float,
        max_tokens: int | None,
        top_p: float = 1.0,
        stop: Sequence[str] = (),
        fields: Mapping[str, Any] | None = None,
    ) -> Completion:
        """A turn as text alone. Only standard fields are sent unasked, since hosted APIs refuse any other."""
        body: dict[str, Any] = {"messages": list(messages), **(fields or {})}
        optional = {"temperature": temperature, "seed": None if seed is None else seed % 2**31}
        body |= {
            name: value for name, value in optional.items() if value is not None and name not in self._refused
        }
        if top_p != 1:
            body["top_p"] = top_p
        if stop:
            body["stop"] = list(stop)
        if self._template_kwargs:
            body["chat_template_kwargs"] = {**self._template_kwargs, **body.get("chat_template_kwargs", {})}
        if max_tokens is not None:
            body[self._limit_field] = max_tokens
        try:
            return _read_chat(await self._post("/chat/completions", body))
        except _BadRequest as error:
            if _TOO_LONG.search(str(error)):
                raise NoRoom(str(error)) from None
            if "max_tokens" in body and "max_completion_tokens" in str(error):
                self._limit_field = "max_completion_tokens"
            elif refused := next(
                (name for name in optional if name in body and name in str(error).lower()), None
            ):
                if refused == "temperature" and refused not in self._refused:
                    logger.warning(
                        "%s refuses temperature %g, so it samples at its own.", self._model, temperature
                    )
                self._refused.add(refused)
            else:
                raise
        return await self.chat(
            messages,
            seed=seed,
            temperature=temperature,
            max_tokens=max_tokens,
            top_p=top_p,
            stop=stop,
            fields=fields,
        )

    async def _post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        async with self._slots:
            if self._rate_limit is None:
                return await self._post_once(path, body)
            try:
                return await self._rate_limit.call(lambda: self._post_once(path, body))
            except RateLimited as error:
                raise RequestFailed(f"{error}, for too long to wait.") from None

    async def _post_once(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        try:
            async with asyncio.timeout(self._timeout):
                answer = await self._client.post(path, cast_to=object, body={"model": self._model, **body})
        except (TimeoutError, openai.APITimeoutError):
            raise RequestFailed("The server did not answer in time.") from None
        except openai.APIStatusError as error:
            raise _status_error(error) from None
        except (openai.APIError, ValueError) as error:
            raise RequestFailed(f"No usable answer: {error.__cause__ or error}") from None
        if not isinstance(answer, dict):
            raise RequestFailed("The server's answer is not a JSON object.")
        return answer


async def _cards(client: openai.AsyncOpenAI) -> list[dict[str, Any]]:
    listing = await client.get("/models", cast_to=object)
    entries = listing.get("data") if isinstance(listing, dict) else None
    return [entry for entry in entries or () if isinstance(entry, dict)]


async def served_model(client: openai.AsyncOpenAI, how_to_name: str) -> str:
    """The one model that the server lists."""
    try:
        names = [str(card.get("id")) for card in await _cards(client)]
    except openai.APIStatusError as error:
        raise RunError(f"{_status_error(error)} Name the model with {how_to_name}.") from None
    except openai.APIError as error:
        raise RunError(f"Cannot reach {client.base_url}: {error.__cause__ or error}") from None
    if len(names) != 1:
        shown = ", ".join(names[:8]) or "no model"
        raise RunError(f"{client.base_url} lists {shown}. Choose one with {how_to_name}.")
    return names[0]


class _BadRequest(RequestFailed):
    """The server finds fault with the request itself."""


def _status_error(error: openai.APIStatusError) -> Exception:
    refusal = RequestRejected.of(error)
    if isinstance(refusal, RateLimited):
        return refusal
    if refusal.is_about_the_key:
        return RunError(f"{error.request.url} refused the API key (HTTP {refusal.status}).")
    if refusal.is_about_the_route:
        return RunError(f"At {error.request.url.netloc.decode()}, {refusal}.")
    return _BadRequest(f"{refusal}.") if refusal.status in (400, 413, 422) else RequestFailed(f"{refusal}.")


def _read_chat(answer: dict[str, Any]) -> Completion:
    try:
        choice = answer["choices"][0]
        text, reason = choice["message"].get("content") or "", choice.get("finish_reason")
        calls = tuple(choice["message"].get("tool_calls") or ())
    except (LookupError, TypeError, AttributeError):
        raise RequestFailed("The server's answer holds no message.") from None
    if reason in ("abort", "error", "content_filter") or not isinstance(text, str):
        raise RequestFailed(f"The server gave no usable text (finish_reason {reason!r}).")
    turn = choice.get("turn")
    is_ours = isinstance(turn, dict) and turn.keys() >= {"text", "reasoning", "content"}
    finish: FinishReason = "length" if reason == "length" else "stop"
    reasoning = reasoning_of(choice["message"])
    return Completion((), (), text, finish, reasoning, calls, turn if is_ours else None, _usage(answer))


def _usage(answer: dict[str, Any]) -> Usage | None:
    try:
        return Usage(int(answer["usage"]["prompt_tokens"]), int(answer["usage"]["completion_tokens"]))
    except (LookupError, TypeError, ValueError):
        return None
