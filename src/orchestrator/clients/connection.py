"""HTTP to one server: the request for a turn, a single try at a time, and what its failure means."""

import asyncio
import ipaddress
import math
import resource
import ssl
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol
from urllib.parse import urlsplit

import openai

from ...core.errors import RunError
from ...core.records import Completion
from .rate_limits import RateLimited

Json = dict[str, Any]

_LANE_WIDTH = 16
"""An HTTP client visits all its connections at every request, so many small clients beat one large one."""


class ServerUnreachable(Exception):
    """The server cannot be reached, or says that it is down."""


class NoResponse(Exception):
    """The server took the request, and did not finish it."""


class RequestRejected(Exception):
    def __init__(self, status: int, route: str, detail: str) -> None:
        super().__init__(f"{route} answered HTTP {status}" + (f" ({detail})" if detail else ""))
        self.status = status

    @classmethod
    def of(cls, error: openai.APIStatusError) -> "RequestRejected":
        # OpenAI's nested errors arrive unwrapped, SGLang's are flat, and FastAPI's have a `detail`.
        body = error.body if isinstance(error.body, dict) else {}
        detail = body.get("message") or body.get("detail") or error.body or ""
        # Some servers quote the key that they refuse.
        shown = "" if error.status_code in (401, 403) else " ".join(str(detail).split())[:300]
        # OpenAI also answers 429 to an account that has no credit, which no wait cures.
        if error.status_code != 429 or "insufficient_quota" in (error.code, error.type):
            return cls(error.status_code, error.request.url.path, shown)
        limited = _TooManyRequests(error.status_code, error.request.url.path, shown)
        with suppress(ValueError):
            limited.retry_after = float(error.response.headers.get("retry-after", ""))
        return limited

    @property
    def is_about_the_key(self) -> bool:
        return self.status in (401, 403)

    @property
    def is_about_the_route(self) -> bool:
        return self.status in (404, 405)

    @property
    def may_pass(self) -> bool:
        return self.status >= 500 or self.status in (408, 429)


class _TooManyRequests(RequestRejected, RateLimited):
    pass


def open_client(
    base_url: str, key: str | None, *, max_retries: int, timeout: float | None
) -> openai.AsyncOpenAI:
    """Every async client that rl opens comes from here."""
    return openai.AsyncOpenAI(
        base_url=base_url,
        api_key=key or "none",  # Left unset, the client would send OPENAI_API_KEY to any address.
        max_retries=max_retries,
        timeout=timeout,
        http_client=openai.DefaultAsyncHttpxClient(
            # A proxy from the environment cannot reach this machine's loopback.
            trust_env=not _is_loopback(base_url),
            verify=base_url.startswith("https:") or _spare_tls_context(),
            event_hooks={"response": [_leave_rate_limits_to_us]},
        ),
    )


def open_plain_client(base_url: str, key: str) -> openai.OpenAI:
    """For an address on this machine. It neither retries nor gives up."""
    http = openai.DefaultHttpxClient(trust_env=False, verify=_spare_tls_context())
    return openai.OpenAI(base_url=base_url, api_key=key, max_retries=0, timeout=None, http_client=http)


async def _leave_rate_limits_to_us(response: Any) -> None:
    """The client would wait inside the request's deadline, and then give up."""
    if response.status_code == 429:
        response.headers["x-should-retry"] = "false"


def allow_sockets(count: int) -> None:
    """Raise the limit on open files, which is often 1,024, as far as the system lets us."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count + 1024 if hard == resource.RLIM_INFINITY else min(count + 1024, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@dataclass
class _Lane:
    client: openai.AsyncOpenAI
    requests: int = 0


class Connection:
    """Routes are given from the server's root, so `/v1/models` and `/health` alike."""

    def __init__(self, base_url: str, key: str | None, *, timeout: float, patience: float) -> None:
        """A POST may take `timeout` seconds. A GET only asks for a fact, and may take `patience`."""
        self._base_url, self._key = base_url, key
        self._timeout, self._patience = timeout, patience
        self._control = self._open_lane()
        self._lanes: list[_Lane] = []

    async def get(self, route: str) -> Json:
        """Changes nothing, so whatever may pass counts as `ServerUnreachable`."""
        try:
            # Servers close idle connections, which says nothing about their health.
            with suppress(ServerUnreachable):
                return await self._send(self._control, route, None, self._patience)
            return await self._send(self._control, route, None, self._patience)
        except NoResponse as error:
            raise ServerUnreachable(str(error)) from None
        except RequestRejected as error:
            raise (ServerUnreachable(str(error)) if error.may_pass else error) from None

    async def post(self, route: str, body: Json | None = None) -> Json:
        """Over the connection that the last `get` proved, since an update must not meet a closed one."""
        return await self._send(self._control, route, body or {}, self._timeout)

    async def sample(self, body: Json) -> Json:
        lane = next((lane for lane in self._lanes if lane.requests < _LANE_WIDTH), None)
        if lane is None:
            self._lanes.append(lane := self._open_lane())
        return await self._send(lane, "/v1/completions", body, self._timeout)

    async def close(self) -> None:
        for lane in (self._control, *self._lanes):
            await lane.client.close()

    async def _send(self, lane: _Lane, route: str, body: Json | None, timeout: float) -> Json:
        is_api = route.startswith("/v1/")
        url = self._base_url + route[3:] if is_api else self._base_url.removesuffix("/v1") + route
        options: openai.RequestOptions = {"timeout": timeout}
        lane.requests += 1
        try:
            # The client's own timeout is per read, so it alone would let a trickling answer last for ever.
            async with asyncio.timeout(timeout):
                if body is None:
                    answer = await lane.client.get(url, cast_to=object, options=options)
                else:
                    answer = await lane.client.post(url, cast_to=object, body=body, options=options)
        except (TimeoutError, openai.APITimeoutError):
            raise NoResponse(f"no answer within {timeout:g} s") from None
        except openai.APIConnectionError as error:
            raise ServerUnreachable(f"no connection ({error.__cause__ or error})") from None
        except openai.APIStatusError as error:
            refusal = RequestRejected.of(error)
            raise (ServerUnreachable(str(refusal)) if refusal.status == 503 else refusal) from None
        except (openai.APIError, ValueError) as error:
            raise NoResponse(f"an answer that cannot be read ({error})") from None
        finally:
            lane.requests -= 1
        return answer if isinstance(answer, dict) else {}

    def _open_lane(self) -> _Lane:
        return _Lane(open_client(self._base_url, self._key, max_retries=0, timeout=self._timeout))


@cache
def _spare_tls_context() -> ssl.SSLContext:
    """For plain HTTP, where each client would otherwise read all certificates for itself, and use none."""
    return ssl.create_default_context()


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.removesuffix(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified  # Servers print their address as 0.0.0.0.


# Servers fill omitted fields from the model's generation config, which would change the distribution.
_NEUTRAL_SAMPLING = {
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}


class NoRoom(Exception):
    """The conversation leaves no room for another token."""


class RequestFailed(Exception):
    """One request got no usable answer, retries included. Its rollout fails; the run goes on."""


@dataclass(frozen=True, slots=True)
class Stop:
    """What ends a turn, besides the end tokens that the server knows."""

    strings: tuple[str, ...] = ()
    token_ids: tuple[int, ...] = ()


NO_STOP = Stop()


class Completer(Protocol):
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
        """Sample one turn. Raises `RequestFailed`, or `RunError` when no request could succeed."""


class Aborted(RequestFailed):
    """The server dropped the request halfway, and says so under HTTP 200."""


def completion_request(
    prompt_ids: Sequence[int],
    *,
    seed: int,
    temperature: float,
    max_tokens: int,
    top_p: float = 1.0,
    stop: Stop = NO_STOP,
) -> Json:
    return {
        "prompt": list(prompt_ids),
        "seed": seed,
        "temperature": temperature,
        "top_p": top_p,
        "max_tokens": max_tokens,
        "logprobs": 0,
        "return_token_ids": True,
        **_NEUTRAL_SAMPLING,
        # A stop string may be a special token, which a server would otherwise not see in its text.
        **({"stop": list(stop.strings), "skip_special_tokens": False} if stop.strings else {}),
        **({"stop_token_ids": list(stop.token_ids)} if stop.token_ids else {}),
    }


def read_completion(answer: Json) -> Completion:
    choice = (answer.get("choices") or [{}])[0]
    finish_reason = choice.get("finish_reason")
    if finish_reason not in ("stop", "length"):
        kind = Aborted if finish_reason == "abort" else RequestFailed
        raise kind(f"the server ended the completion with {finish_reason!r}")
    token_ids = choice.get("token_ids")
    logprobs = (choice.get("logprobs") or {}).get("token_logprobs")
    if not token_ids:
        raise RunError(
            "The server returned no token ids. Training needs the ids that it sampled, not text: "
            "use a release that knows return_token_ids."
        )
    if logprobs is None or len(logprobs) != len(token_ids):
        raise RunError("The server did not return one logprob for each sampled token.")
    if not all(isinstance(logprob, int | float) and math.isfinite(logprob) for logprob in logprobs):
        raise RequestFailed("the server returned a logprob that is not finite")
    return Completion(tuple(token_ids), tuple(map(float, logprobs)), choice.get("text") or "", finish_reason)
