"""The OpenAI endpoint that agents call. It listens on loopback, and gives each rollout a URL and a key."""

import asyncio
import contextvars
import secrets
import socket
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from ...core.concurrency import run_in_thread
from ...core.records import Usage
from ...protocol.errors import ApiError
from ...protocol.http import HttpServer, answer_errors_as_json, read_body
from ...protocol.replies import Delta, Head
from ...protocol.requests import ChatRequest
from ...protocol.responses import Exchange, ResponsesRequest
from ..clients.connection import allow_sockets
from .base import MODEL, Access

_BODY_BYTES = 32 << 20
_SOCKETS = 8192
_CLOSE_SECONDS = 5.0


@dataclass(frozen=True)
class Answer:
    head: Head
    choices: Sequence[Delta]
    usage: Usage


class Handler(Protocol):
    refusal: str | None
    """Why the latest call was refused, if that was for what it asked."""

    async def answer(self, request: ChatRequest, is_retry: bool) -> Answer:
        """Cancelled if the client goes away."""


@dataclass(frozen=True)
class _Rollout:
    key: str
    handler: Handler
    loop: asyncio.AbstractEventLoop
    context: contextvars.Context
    """It says which server the rollout's group goes to."""


class AgentEndpoint:
    """Starts with its first rollout, on a thread of its own."""

    def __init__(self) -> None:
        self._rollouts: dict[str, _Rollout] = {}
        self._running: tuple[HttpServer, Future[None], int] | None = None

    @contextmanager
    def open(self, handler: Handler) -> Iterator[Access]:
        """`handler` answers on the caller's loop, and in its context."""
        if self._running is None:
            self._running = self._start()
        name, key = secrets.token_hex(8), f"rl-{secrets.token_hex(16)}"
        self._rollouts[name] = _Rollout(key, handler, asyncio.get_running_loop(), contextvars.copy_context())
        try:
            yield Access(f"http://127.0.0.1:{self._running[2]}/{name}/v1", key)
        finally:
            del self._rollouts[name]

    def close(self) -> None:
        if self._running is not None:
            (server, serving, _), self._running = self._running, None
            server.should_exit = True
            with suppress(TimeoutError):
                serving.result(_CLOSE_SECONDS)

    def _start(self) -> tuple[HttpServer, Future[None], int]:
        app = Starlette()
        app.add_route("/{name}/v1/models", self._models, methods=["GET"])
        app.add_route("/{name}/v1/chat/completions", partial(self._call, ChatRequest), methods=["POST"])
        app.add_route("/{name}/v1/responses", partial(self._call, ResponsesRequest), methods=["POST"])
        answer_errors_as_json(app)
        allow_sockets(_SOCKETS)
        # It listens from here on, so a call that comes before the thread has started simply waits.
        sock = socket.create_server(("127.0.0.1", 0), backlog=2048)
        server, port = HttpServer(app, handle_signals=False), sock.getsockname()[1]

        def serve() -> None:
            with sock:
                server.serve_on(sock)

        return server, run_in_thread(serve), port

    async def _models(self, request: Request) -> Response:
        self._rollout_of(request)
        card = {"id": MODEL, "object": "model", "created": 0, "owned_by": "rl"}
        return JSONResponse({"object": "list", "data": [card]})

    async def _call(self, kind: type[ChatRequest | ResponsesRequest], request: Request) -> Response:
        rollout = self._rollout_of(request)
        try:
            exchange = Exchange.parse(kind, await read_body(request, _BODY_BYTES))
        except ApiError as error:
            rollout.handler.refusal = str(error)
            raise
        assert isinstance(exchange.request, ChatRequest)
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
        work = rollout.handler.answer(exchange.request, is_retry)
        answering = asyncio.wrap_future(
            rollout.context.copy().run(asyncio.run_coroutine_threadsafe, work, rollout.loop)
        )
        leaving = asyncio.ensure_future(request.receive())
        either: list[asyncio.Future[Any]] = [answering, leaving]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        leaving.cancel()
        if answering.cancel() or answering.cancelled():
            raise _ended()
        answer = answering.result()
        writer = exchange.writer(answer.head)
        if not exchange.request.stream:
            return Response(writer.whole(answer.choices, answer.usage), media_type="application/json")
        events = "".join(map(writer.events, answer.choices)) + writer.end(answer.usage)
        return Response(events, media_type="text/event-stream")

    def _rollout_of(self, request: Request) -> _Rollout:
        rollout = self._rollouts.get(request.path_params["name"])
        offered = request.headers.get("authorization", "").encode("latin-1")
        if rollout is None:
            raise _ended()
        if not secrets.compare_digest(offered, f"Bearer {rollout.key}".encode()):
            raise ApiError(401, "This is not the key that came with this URL.", code="invalid_api_key")
        return rollout


def _ended() -> ApiError:
    message = (
        "This URL's rollout has ended. Each rollout has its own, so a client cannot be kept for the next."
    )
    return ApiError(401, message, code="invalid_api_key")
