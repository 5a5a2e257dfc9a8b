"""One server, kept at the run's weights.

A single task asks the server what it holds and sends it updates, so the two never overlap, and one
question answers every request that waits for it.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from ...core.errors import RunError
from ...core.records import Completion
from .config import ClientConfig
from .connection import Connection, Json, NoResponse, RequestRejected, ServerUnreachable, read_completion
from .dialects import Dialect, Weights, dialect_for
from .discovery import Address, ModelCard, describe_refusal

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 10.0
_FAREWELL_SECONDS = 30.0


class ServerUnusable(Exception):
    """The server must not sample, and waiting will not change that."""


class WrongWeights(Exception):
    """The server did not hold the weights that the request was for."""


@dataclass(frozen=True)
class _FailedUpdate:
    """While the server's labels are these, it is the process that failed, in a state that nobody knows."""

    before: frozenset[str]
    label: str
    message: str


class Replica:
    def __init__(
        self,
        address: Address,
        connection: Connection,
        card: ModelCard,
        config: ClientConfig,
        on_change: Callable[[], None],
    ) -> None:
        self.address, self.card = address, card
        self.trouble: ServerUnreachable | ServerUnusable | None = None
        self.groups = 0
        """How many groups are being sampled here."""
        self._connection, self._config, self._on_change = connection, config, on_change
        self._dialect: Dialect | None = None
        self._wanted: Weights | None = None
        self._held: Weights | None = None
        self._loading: Weights | None = None
        self._kept: list[Weights] = []
        self._failed: _FailedUpdate | None = None
        self._losses = 0
        self._users: Counter[Weights | None] = Counter()
        self._deadlines: set[asyncio.Timeout] = set()
        self._asking: list[asyncio.Future[ServerUnreachable | ServerUnusable | None]] = []
        self._on_offer = asyncio.Event()
        self._wake = asyncio.Event()
        self._settled = asyncio.Event()
        self._settled.set()
        self._keeper = asyncio.create_task(self._keep())

    def offer(self, weights: Weights) -> None:
        """From now on, no request is sent until the server holds these weights, or later ones."""
        self._dialect = self._dialect or dialect_for(self.card.kind, weights, self._connection)
        self._wanted = weights
        self._on_offer.set()
        self._wake.set()

    def withdraw(self) -> None:
        self._on_offer.clear()

    def weights_in_use(self) -> list[Weights]:
        """Those whose folders the server may still read."""
        offered = self._wanted if self._on_offer.is_set() else None
        return [weights for weights in (offered, self._loading, *self._kept) if weights]

    async def confirm(self) -> None:
        """Ask the server anew, and bring it up to date. Raises `ServerUnreachable` or `ServerUnusable`."""
        self._asking.append(answer := asyncio.get_running_loop().create_future())
        self._wake.set()
        if trouble := await answer:
            raise type(trouble)(*trouble.args)

    async def complete(self, request: Json) -> Completion:
        """One try."""
        dialect = self._dialect
        unpinned = dialect is not None and not dialect.pins
        if unpinned or self._held != self._wanted:
            await self.confirm()
        weights, losses = self._held, self._losses
        if dialect and not weights:
            raise WrongWeights
        naming = dialect.naming(weights) if dialect and weights else {}
        try:
            answer = await self._post({"model": self.card.model, **request, **naming}, weights)
        except (ServerUnreachable, NoResponse, RequestRejected) as error:
            await self.confirm()
            if dialect and isinstance(error, RequestRejected) and dialect.means_other_weights(error):
                raise WrongWeights from None
            raise
        if unpinned:
            # A restart may leave no other sign, and the server would answer with its starting weights.
            await self.confirm()
            if self._losses != losses:
                raise WrongWeights
        return read_completion(answer)

    async def sleep(self) -> None:
        """For a server of the run's own, which is idle. The next weights wake it."""
        assert self._dialect is not None
        try:
            with suppress(ServerUnreachable):  # It has died, and so holds no memory.
                await self._dialect.sleep()
        except (NoResponse, RequestRejected) as error:
            url = self.address.base_url
            raise RunError(f"The server at {url} did not make room for the trainer: {error}.") from None

    async def close(self) -> None:
        """Leave the server neither paused in mid-update, nor with adapters whose folders will be gone."""
        self._wanted = self._held
        with suppress(TimeoutError):
            await asyncio.wait_for(self._settled.wait(), _FAREWELL_SECONDS)
        self._keeper.cancel()
        await asyncio.wait([self._keeper])
        if self.trouble is None:
            with suppress(TimeoutError, ServerUnreachable):
                await asyncio.wait_for(self._unload(self._kept), _FAREWELL_SECONDS)

    async def _post(self, body: Json, weights: Weights | None) -> Json:
        self._users[weights] += 1
        try:
            async with asyncio.timeout(None) as deadline:
                self._deadlines.add(deadline)
                return await self._connection.sample(body)
        except TimeoutError:
            raise ServerUnreachable("it stopped answering") from None
        finally:
            self._deadlines.discard(deadline)
            self._users[weights] -= 1
            if not self._users[weights]:
                del self._users[weights]

    async def _keep(self) -> None:
        pause = HEARTBEAT_SECONDS
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._wake.wait()
            if self._wake.is_set() or self._deadlines or self.trouble:
                self._wake.clear()
                asking, self._asking = self._asking, []
                was_well = self.trouble is None
                self._note(await self._examine())
                for answer in asking:
                    if not answer.done():
                        answer.set_result(self.trouble)
                backoff = 0.1 if was_well else min(2 * pause, HEARTBEAT_SECONDS)
                pause = backoff if self.trouble else HEARTBEAT_SECONDS

    async def _examine(self) -> ServerUnreachable | ServerUnusable | None:
        try:
            await self._bring_up_to_date()
        except ServerUnreachable as away:
            notice = self.address.death_notice()
            return ServerUnusable(notice) if notice else away
        except ServerUnusable as unfit:
            return unfit
        except RequestRejected as refusal:
            advice = self._dialect.advice if self._dialect and refusal.is_about_the_route else ""
            return ServerUnusable(f"{describe_refusal(self.address, self._config, refusal)} {advice}".strip())
        except (LookupError, TypeError, AttributeError) as error:
            return ServerUnusable(
                f"The server at {self.address.base_url} answers in an unknown shape: {error!r}."
            )
        return None

    def _note(self, trouble: ServerUnreachable | ServerUnusable | None) -> None:
        before, self.trouble = self.trouble, trouble
        if trouble is not None:
            # Their work moves now, and not after the time that a slow answer is allowed.
            for deadline in self._deadlines:
                if not deadline.expired():
                    deadline.reschedule(0)
        if type(trouble) is not type(before):
            self._on_change()

    async def _bring_up_to_date(self) -> None:
        if self._dialect is None:
            await self._connection.get("/health")
            return
        labels = await self._dialect.labels()
        if (failed := self._failed) and (labels == failed.before or failed.label in labels):
            raise ServerUnusable(failed.message)
        if self._held and self._held.label not in labels:
            url = self.address.base_url
            logger.warning("The server at %s holds other weights. Sending this run's again.", url)
            self._held = None
            self._losses += 1
        self._failed = None
        self._kept = [weights for weights in self._kept if weights.label in labels]
        while self._wanted != self._held and not self._on_offer.is_set():
            await self._on_offer.wait()
        if (wanted := self._wanted) and wanted != self._held:
            if wanted.label not in labels:
                await self._load(self._dialect, wanted, labels)
            self._held = wanted
            self._kept += [wanted] if self._dialect.keeps_old else []
        await self._unload([old for old in self._kept if old != self._held and old not in self._users])

    async def _load(self, dialect: Dialect, weights: Weights, before: frozenset[str]) -> None:
        self._loading = weights
        self._settled.clear()
        try:
            await dialect.load(weights)
        except (ServerUnreachable, NoResponse, RequestRejected) as error:
            # An update that is whole or absent needs no more than a look at the labels, once it is back.
            message = self._explain(dialect, weights, error)
            if not (dialect.pins and isinstance(error, ServerUnreachable)):
                self._failed = _FailedUpdate(before, weights.label, message)
            raise (error if isinstance(error, ServerUnreachable) else ServerUnusable(message)) from None
        finally:
            self._loading = None
            self._settled.set()

    def _explain(self, dialect: Dialect, weights: Weights, error: Exception) -> str:
        if isinstance(error, RequestRejected) and error.is_about_the_key:
            return describe_refusal(self.address, self._config, error)
        opening = f"The server at {self.address.base_url} did not take the weights: {error}."
        if dialect.is_asleep:
            return f"{opening} If its GPU had no room to wake it in, lower --inference.cache-gb."
        if isinstance(error, RequestRejected) and error.is_about_the_route and not dialect.keeps_old:
            return f"{opening} {dialect.advice}"
        state = "" if dialect.pins else "It is left paused, so that it samples nothing from broken weights."
        after = dialect.advice if dialect.keeps_old else state
        return (
            f"{opening} It must run the same model, and be able to read {weights.path}, "
            f"so put --output-dir on a disk that it shares. {after}"
        ).strip()

    async def _unload(self, unused: list[Weights]) -> None:
        for weights in list(unused):
            assert self._dialect is not None
            with suppress(RequestRejected, NoResponse):
                await self._dialect.unload(weights)
            self._kept.remove(weights)
