"""The HTTP routes, and running them on a socket."""

import asyncio
import contextlib
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from pydantic import Field
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from ..model.chat.format import ChatFormat
from ..model.files.source import ModelSource
from ..model.tokenizer import load_tokenizer
from ..protocol.errors import ApiError
from ..protocol.http import HttpServer, answer_errors_as_json, read_body
from ..protocol.requests import Body, ChatRequest, CompletionRequest, Json, SamplingRequest
from ..protocol.responses import Exchange, ResponsesRequest
from ..protocol.turns import format_for
from .config import InferenceConfig
from .engine.engine import Engine
from .engine.generation import OutputChunk, SequenceRequest
from .engine.scheduler import Job
from .limits import SEQUENCES_PER_CLIENT, Limits, Quota
from .orders import orders_for
from .replies import Reply, TurnParser

T = TypeVar("T")

# Larger requests and replies are worked on in a thread, so that the event loop keeps answering.
_INLINE_BYTES = 1 << 14
_INLINE_TOKENS = 1 << 10


def create_app(
    source: ModelSource, config: InferenceConfig, *, token: str | None, template_kwargs: Json | None = None
) -> Starlette:
    """Load the model, and return the app that serves it. Weight updates must present `token`."""
    # Before the model, so that a wrong keyword shows at once.
    chat = load_tokenizer(source.path, template_kwargs=template_kwargs).chat if template_kwargs else None
    engine = Engine(source.path, config)

    @contextlib.asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        try:
            yield
        finally:
            engine.close()
            routes.close()

    app = Starlette(lifespan=lifespan)
    app.state.engine = engine
    routes = _Routes(engine, chat or engine.tokenizer.chat, source.name, token)
    app.add_route("/health", routes.health, methods=["GET"])
    app.add_route("/v1/models", routes.models, methods=["GET"])
    app.add_route("/v1/completions", routes.completions, methods=["POST"])
    app.add_route("/v1/chat/completions", routes.chat, methods=["POST"])
    app.add_route("/v1/responses", routes.responses, methods=["POST"])
    app.add_route("/update_weights", routes.update_weights, methods=["POST"])
    app.add_route("/sleep", routes.sleep, methods=["POST"])
    answer_errors_as_json(app)
    return app


def serve(app: ASGIApp, sock: socket.socket, *, handle_signals: bool) -> None:
    """Serve on a bound socket until a signal arrives or, without `handle_signals`, the process ends."""
    HttpServer(app, handle_signals=handle_signals).serve_on(sock)


class WeightUpdate(Body):
    path: str = Field(min_length=1)
    version: str = Field(min_length=1)


class _Routes:
    def __init__(self, engine: Engine, chat: ChatFormat, name: str, token: str | None) -> None:
        self._engine, self._chat, self._name, self._token = engine, chat, name, token
        self._created = int(time.time())
        self._limits = Limits(engine.model.max_model_len)
        self._bytes = Quota(self._limits.bytes_per_client, "bytes")
        self._sequences = Quota(SEQUENCES_PER_CLIENT, "sequences")
        # Few, since each may hold a large body several times over.
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="request")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def health(self, _: Request) -> Response:
        engine = self._engine
        if engine.failure is not None:
            return JSONResponse(engine.failure.body(), 503)
        state = {"weight_version": engine.weight_version, "deterministic": engine.model.deterministic}
        dtype = str(engine.model.dtype).removeprefix("torch.")
        is_batched = engine.model.unbatched_reason is None
        return JSONResponse({"status": "ok", **state, "dtype": dtype, "batched": is_batched})

    async def models(self, _: Request) -> Response:
        card = {"id": self._name, "object": "model", "created": self._created, "owned_by": "rl"}
        card |= {"max_model_len": self._engine.model.max_model_len, "tool_format": self._chat.tool_format}
        return JSONResponse({"object": "list", "data": [card]})

    async def completions(self, request: Request) -> Response:
        return await self._complete(request, CompletionRequest)

    async def chat(self, request: Request) -> Response:
        return await self._complete(request, ChatRequest)

    async def responses(self, request: Request) -> Response:
        return await self._complete(request, ResponsesRequest)

    async def update_weights(self, request: Request) -> Response:
        self._authorize(request)
        with contextlib.ExitStack() as held:
            update = WeightUpdate.parse(await self._read(request, held))
        # In the query, which a server that knows only how to wait ignores.
        if (mode := request.query_params.get("mode", "wait")) not in ("wait", "keep"):
            raise ApiError(400, "mode must be wait or keep.", param="mode")
        done = self._engine.update_weights(Path(update.path), update.version, in_flight=mode == "keep")
        await asyncio.wrap_future(done)
        return JSONResponse({"status": "ok", "weight_version": update.version})

    async def sleep(self, request: Request) -> Response:
        self._authorize(request)
        await asyncio.wrap_future(self._engine.sleep())
        return JSONResponse({"status": "ok"})

    def _authorize(self, request: Request) -> None:
        if not self._token:
            raise ApiError(
                401, "This server takes no weight updates: it was started without RL_SERVER_TOKEN."
            )
        if not self._has_token(request):
            raise ApiError(401, "This route needs the server's token.", code="invalid_api_key")

    def _has_token(self, request: Request) -> bool:
        offered = request.headers.get("authorization", "").encode("latin-1")
        return bool(self._token) and secrets.compare_digest(offered, f"Bearer {self._token}".encode())

    def _hold(self, quota: Quota, request: Request, amount: int) -> contextlib.AbstractContextManager[None]:
        """The token's holder is the run, which bounds its own requests and must not be crowded out."""
        return contextlib.nullcontext() if self._has_token(request) else quota.hold(_sender(request), amount)

    async def _complete(self, request: Request, kind: type[SamplingRequest | ResponsesRequest]) -> Response:
        with contextlib.ExitStack() as held:
            raw = await self._read(request, held)
            reply = await self._call(
                lambda: self._prepare(Exchange.parse(kind, raw)), len(raw) > _INLINE_BYTES
            )
            body, orders = reply.request, reply.orders
            held.enter_context(self._hold(self._sequences, request, len(orders)))
            chunks = self._sample(request, body, orders)
            if body.stream:
                first = await anext(chunks)  # Until now, a refusal can still have its own status.
                return _EventStream(reply.events(first, chunks), held.pop_all())
            whole = [chunk async for chunk in chunks]
            tokens = sum(len(chunk.tokens) + len(orders[chunk.index].prompt) for chunk in whole)
            text = await self._call(lambda: reply.whole(whole), tokens > _INLINE_TOKENS)
            return Response(text, media_type="application/json")

    async def _read(self, request: Request, held: contextlib.ExitStack) -> bytes:
        return await read_body(
            request,
            self._limits.body_bytes,
            lambda size: held.enter_context(self._hold(self._bytes, request, size)),
        )

    def _prepare(self, exchange: Exchange) -> Reply:
        body, tokenizer = exchange.request, self._engine.tokenizer
        if body.model not in (None, self._name):
            message = f"This server holds {self._name}, not {body.model}."
            raise ApiError(404, message, param="model", code="model_not_found")
        if isinstance(body, ChatRequest):
            chat = format_for(body, self._chat)
            prompt = chat.render(body.conversation(), body.tools)
            parser: TurnParser | None = TurnParser(body, chat, prompt)
            orders = orders_for(body, [prompt], tokenizer, self._engine.model)
        else:
            assert isinstance(body, CompletionRequest)
            parser, orders = None, orders_for(body, body.prompts(), tokenizer, self._engine.model)
        return Reply(exchange, orders, self._name, tokenizer, parser)

    async def _call(self, work: Callable[[], T], is_large: bool) -> T:
        return await asyncio.wrap_future(self._threads.submit(work)) if is_large else work()

    async def _sample(
        self, request: Request, body: SamplingRequest, orders: Sequence[SequenceRequest]
    ) -> AsyncIterator[OutputChunk]:
        loop = asyncio.get_running_loop()
        inbox: asyncio.Queue[OutputChunk | ApiError] = asyncio.Queue()

        def deliver(item: OutputChunk | ApiError) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                loop.call_soon_threadsafe(inbox.put_nowait, item)

        async def cancel_on_disconnect() -> None:
            if (await request.receive())["type"] == "http.disconnect":
                job.fail(ApiError(499, "The client went away."))

        job = Job(orders, deliver, body.stream, body.weight_version, (_sender(request), body.user))
        watcher = asyncio.create_task(cancel_on_disconnect())
        self._engine.submit(job)
        try:
            unfinished = len(orders)
            while unfinished:
                item = await inbox.get()
                if isinstance(item, ApiError):
                    raise item
                unfinished -= item.finish_reason is not None
                yield item
        finally:
            job.cancelled.set()
            watcher.cancel()


class _EventStream(StreamingResponse):
    """Keeps what its request holds until it has ended, however it ends."""

    def __init__(self, events: AsyncIterator[str], held: contextlib.ExitStack) -> None:
        super().__init__(events, media_type="text/event-stream")
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._held:
            await super().__call__(scope, receive, send)


def _sender(request: Request) -> Hashable:
    """Not the connection, of which one client opens hundreds."""
    return request.client and request.client.host, request.headers.get("authorization")
