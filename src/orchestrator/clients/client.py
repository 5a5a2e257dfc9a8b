"""The run's servers as one: token ids in, token ids out, and new weights for all."""

import asyncio
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from ...core.concurrency import gather_or_cancel
from ...core.errors import RunError
from ...core.records import Completion
from .config import ClientConfig
from .connection import (
    NO_STOP,
    Aborted,
    Connection,
    Json,
    NoResponse,
    RequestFailed,
    RequestRejected,
    ServerUnreachable,
    Stop,
    allow_sockets,
    completion_request,
)
from .dialects import Weights
from .discovery import Address, describe_refusal, discover
from .rate_limits import RateLimited, RateLimitWaiter
from .replica import Replica, ServerUnusable, WrongWeights

logger = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.25
UNREPEATABLE = "the server's sampling is not repeatable"
_PROBE_SECONDS = 60.0
"""A server that cannot say what it holds in this time counts as away."""


@dataclass(frozen=True)
class ServerInfo:
    max_model_len: int | None
    inexact_reason: str | None
    """Why the same request may get other bits another time, if it may."""


class _Route:
    """Where the requests of one group go."""

    replica: Replica | None = None

    def move(self, to: Replica | None) -> None:
        if self.replica is not None:
            self.replica.groups -= 1
        if to is not None:
            to.groups += 1
        self.replica = to


_route: ContextVar[_Route | None] = ContextVar("route", default=None)


class InferenceClient:
    def __init__(self, config: ClientConfig, addresses: Sequence[Address], *, model: str) -> None:
        self._config, self._model = config, model
        patience = min(_PROBE_SECONDS, config.connect_timeout)
        self._connections = {
            address: Connection(address.base_url, address.key, timeout=config.timeout, patience=patience)
            for address in addresses
        }
        self.replicas: list[Replica] = []
        self._slots = asyncio.Semaphore(config.max_concurrent)
        self._rate_limit = RateLimitWaiter("The server")
        self._changed = asyncio.Event()
        self._weights: Weights | None = None
        allow_sockets(config.max_concurrent * len(addresses))

    async def connect(self) -> ServerInfo:
        """Wait for the servers to come up. Those that do not are left out, if any other does."""
        absences = await gather_or_cancel(self._join(address) for address in self._connections)
        if not self.replicas:
            raise RunError(" ".join(filter(None, absences)))
        for absence in filter(None, absences):
            logger.warning("%s This launch goes on without it.", absence)
        order = list(self._connections)
        self.replicas.sort(key=lambda replica: order.index(replica.address))
        cards = [replica.card for replica in self.replicas]
        limit = min((card.max_model_len for card in cards if card.max_model_len), default=None)
        if len(self._connections) > 1:
            return ServerInfo(limit, "timing decides which server gets a group")
        return ServerInfo(limit, None if cards[0].is_deterministic else UNREPEATABLE)

    async def close(self) -> None:
        await asyncio.gather(*(replica.close() for replica in self.replicas))
        for connection in self._connections.values():
            await connection.close()

    def offer_weights(self, weights: Weights) -> None:
        """Start sending these weights to every server. No later request is answered by earlier ones."""
        self._weights = weights
        for replica in self.replicas:
            replica.offer(weights)

    def withdraw_weights(self) -> None:
        """No server starts to read the offered weights any more. One that needs them waits for the next."""
        for replica in self.replicas:
            replica.withdraw()

    async def confirm_weights(self) -> None:
        """Wait until every server holds the weights that were offered last."""
        await gather_or_cancel(self._wait_until_current(replica) for replica in self.replicas)

    async def sleep(self) -> None:
        """Have the servers give up their memory, until the next weights are offered."""
        await self.confirm_weights()
        await gather_or_cancel(replica.sleep() for replica in self.replicas)

    def folders_in_use(self) -> set[Path]:
        """The published folders that a server is reading, or may yet need."""
        return {weights.folder for replica in self.replicas for weights in replica.weights_in_use()}

    @contextmanager
    def one_server(self) -> Iterator[None]:
        """Requests made in here, by child tasks too, share a server and so its cached prefixes."""
        token = _route.set(route := _Route())
        try:
            yield
        finally:
            route.move(None)
            _route.reset(token)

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
        async with self._slots:
            request = completion_request(
                prompt_ids, seed=seed, temperature=temperature, max_tokens=max_tokens, top_p=top_p, stop=stop
            )
            with nullcontext() if _route.get() else self.one_server():
                route = _route.get() or _Route()
                try:
                    return await self._rate_limit.call(lambda: self._complete(request, route))
                except RateLimited as error:
                    raise RequestFailed(f"{error}, for too long to wait") from None

    async def _complete(self, request: Json, route: _Route) -> Completion:
        """Retry a failed request a set number of times, and absent servers for a set time."""
        failures = losses = 0
        patience = self._config.connect_timeout
        failed: Replica | None = None
        while True:
            deadline = time.monotonic() + patience
            replica, offered = await self._choose(route, failed, deadline), self._weights
            patience, started = deadline - time.monotonic(), time.monotonic()
            try:
                return await replica.complete(request)
            except WrongWeights:
                # An update that overtakes the request is no loss.
                losses += offered == self._weights
                if losses > self._config.max_restarts + 2:
                    raise RunError(
                        f"The server at {replica.address.base_url} keeps losing this run's weights. "
                        "Is another run using it?"
                    ) from None
                continue
            except (ServerUnreachable, ServerUnusable) as error:
                # A long answer that was cut off is not held against the next server.
                patience -= (
                    min(time.monotonic() - started, self._config.connect_timeout / 10) + _PAUSE_SECONDS
                )
                if patience <= 0:
                    raise RunError(self._absence(replica.address, error)) from None
            except (NoResponse, Aborted, RequestRejected) as error:
                self._raise_if_final(replica, error)
                if (failures := failures + 1) > self._config.max_retries:
                    if isinstance(error, RateLimited):
                        raise
                    raise RequestFailed(f"{error}, in {failures} tries") from None
            failed = replica
            if replica.trouble is None:
                await asyncio.sleep(min(_PAUSE_SECONDS * 2**failures, 10.0))

    async def _choose(self, route: _Route, failed: Replica | None, deadline: float) -> Replica:
        """The group's server. If it has none, or that one has failed, the least busy of the others."""
        while not (well := self._well()):
            await self._wait_for_change(self.replicas, deadline)
        if route.replica is None or route.replica not in well or route.replica is failed:
            route.move(min(well, key=lambda replica: (replica is failed, replica.groups)))
        assert route.replica is not None
        return route.replica

    def _well(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.trouble is None]

    def _raise_if_final(self, replica: Replica, error: Exception) -> None:
        if isinstance(error, RequestRejected) and (error.is_about_the_key or error.is_about_the_route):
            raise RunError(describe_refusal(replica.address, self._config, error)) from None
        if isinstance(error, RequestRejected) and not error.may_pass:
            raise RequestFailed(str(error)) from None

    async def _join(self, address: Address) -> str | None:
        connection = self._connections[address]
        try:
            card = await discover(address, connection, self._config, self._model)
        except ServerUnreachable as away:
            return self._absence(address, away)
        replica: Replica = Replica(address, connection, card, self._config, lambda: self._announce(replica))
        self.replicas.append(replica)
        return None

    async def _wait_until_current(self, replica: Replica) -> None:
        deadline = time.monotonic() + self._config.connect_timeout
        with suppress(ServerUnreachable, ServerUnusable):
            await replica.confirm()
        while replica.trouble is not None:
            await self._wait_for_change([replica], deadline)

    async def _wait_for_change(self, troubled: Sequence[Replica], deadline: float) -> None:
        if time.monotonic() >= deadline or all(isinstance(each.trouble, ServerUnusable) for each in troubled):
            raise RunError("\n".join(self._absence(each.address, each.trouble) for each in troubled))
        with suppress(TimeoutError):
            async with asyncio.timeout(deadline - time.monotonic()):
                await self._changed.wait()

    def _announce(self, replica: Replica) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
        url, trouble = replica.address.base_url, replica.trouble
        if trouble is None:
            logger.info("The server at %s is back, with the current weights.", url)
        elif isinstance(trouble, ServerUnreachable):
            fate = "moves to the others" if self._well() else "waits"
            logger.warning("The server at %s is away: %s. Its work %s.", url, trouble, fate)
        elif not all(isinstance(each.trouble, ServerUnusable) for each in self.replicas):
            logger.warning("%s It gets no more work until it is restarted.", trouble)

    def _absence(self, address: Address, trouble: Exception | None) -> str:
        if isinstance(trouble, ServerUnusable):
            return str(trouble)
        return (
            f"The server at {address.base_url} has been away for {self._config.connect_timeout:g} s "
            f"(--orchestrator.client.connect-timeout): {trouble}."
        )
