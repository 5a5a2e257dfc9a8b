"""Serving an app on a socket, reading a body, and answering with an error."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Iterator

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp

from ..core.errors import UserError
from .errors import ApiError

BODY_SECONDS = 60.0


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, *, handle_signals: bool) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                log_config=None,
                log_level="warning",
                access_log=False,
                ws="none",
                # Longer than clients keep a connection, so none is closed just as it is reused.
                timeout_keep_alive=3600,
                timeout_graceful_shutdown=2,
            )
        )
        self._handle_signals = handle_signals

    def serve_on(self, sock: socket.socket) -> None:
        # Connections inherit this. Without it, a reply's body waits 40 ms behind its headers.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.run([sock])

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        with super().capture_signals() if self._handle_signals else contextlib.nullcontext():
            yield


async def read_body(request: Request, limit: int, on_part: Callable[[int], object] = int) -> bytes:
    """`on_part` hears the size of each part as it arrives, and may raise to refuse it."""
    raw = bytearray()
    too_large = f"The body is over this server's limit of {limit:,} bytes."
    if int(request.headers.get("content-length", 0)) > limit:
        raise ApiError(413, too_large, code="request_too_large")
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                if len(raw) + len(part) > limit:
                    raise ApiError(413, too_large, code="request_too_large")
                on_part(len(part))
                raw += part
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {BODY_SECONDS:g} s.") from None
    return bytes(raw)


def answer_errors_as_json(app: Starlette) -> None:
    for kind in (ApiError, UserError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    elif isinstance(error, UserError | ClientDisconnect):
        error = ApiError(400, str(error))
    elif not isinstance(error, ApiError):
        error = ApiError(500, f"The server failed with {type(error).__name__}. Its log has the details.")
    return JSONResponse(error.body(), error.status)
