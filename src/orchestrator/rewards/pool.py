"""The worker processes of one grader, and the deadline on each call."""

import asyncio
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.rewards.functions import GraderError, Signature
from orchestrator.rewards.process import Worker, WorkerLost, encode
from rlcore.errors import UserError
from rlcore.text import printable

logger = logging.getLogger(__name__)

# Loading has its own deadline, because a grader may load a reward model as it is imported.
_LOAD_SECONDS = 600.0
_SHARED_CALLS = 64


class WorkerPool:
    """A plain function has a worker to itself for each call, so stopping one call harms no other.

    Calls of an async function share a worker. If that has to be stopped, nobody can tell which call was at
    fault, so each is made again alone.
    """

    def __init__(self, name: str, config: Mapping[str, Any], *, workers: int, timeout: float) -> None:
        self._name, self._size, self._timeout = name, workers, timeout
        self._load_request = encode({"load": config})
        self._folder = Path.cwd()
        self._workers: list[Worker] = []
        self._shared: Worker | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closed = self._logged_traceback = self._logged_edit = False
        first = self._start_worker()
        self._idle = [first]
        try:
            self.signature = self._load_first(first)
        except BaseException:
            self.close()
            raise

    async def call(self, arguments: Mapping[str, Any]) -> Any:
        request = encode({"call": arguments})
        if self._loop is not asyncio.get_running_loop():
            self._loop = asyncio.get_running_loop()
            self._own_slots = asyncio.Semaphore(self._size)
            self._shared_slots = asyncio.Semaphore(_SHARED_CALLS)
        reply = await self._ask_shared(request) if self.signature.is_async else None
        return self._result(reply or await self._ask_alone(request))

    def close(self) -> None:
        self._closed = True
        for worker in self._workers:
            worker.stop()
        for worker in self._workers:
            worker.wait()

    def _load_first(self, worker: Worker) -> Signature:
        try:
            reply = worker.ask_and_wait(self._load_request, _LOAD_SECONDS)
        except TimeoutError as error:
            raise UserError(f"The reward {self._name} did not load within {_LOAD_SECONDS:g} s.") from error
        except WorkerLost as error:
            worker.stop()
            raise UserError(f"The reward {self._name} crashed as it loaded ({worker.wait()}).") from error
        if "error" in reply:
            raise UserError(reply["error"])
        worker.loaded = True
        return Signature(**reply["result"])

    async def _ask_shared(self, request: bytes) -> dict[str, Any] | None:
        async with self._shared_slots:
            if self._shared is None or self._shared.stopped:
                self._shared = self._take_worker()
            worker = self._shared
            try:
                return await self._ask(worker, request)
            except GraderError:
                if worker.calls_when_stopped == 1:
                    raise
                return None

    async def _ask_alone(self, request: bytes) -> dict[str, Any]:
        async with self._own_slots:
            worker = self._take_worker()
            reply = await self._ask(worker, request)
            self._idle.append(worker)
            return reply

    async def _ask(self, worker: Worker, request: bytes) -> dict[str, Any]:
        """The worker's reply. Unless there is one, even on cancellation, the worker is stopped."""
        worker.calls += 1
        try:
            if not worker.loaded:
                await self._load(worker)
            async with asyncio.timeout(self._timeout):
                return await worker.ask(request)
        except BaseException as error:
            worker.stop()
            if isinstance(error, TimeoutError):
                raise GraderError(
                    f"The reward {self._name} was stopped after {self._timeout:g} s. If it needs longer, "
                    "raise --orchestrator.environment.args.reward-timeout."
                ) from None
            if isinstance(error, WorkerLost):
                ending = await asyncio.to_thread(worker.wait)
                raise GraderError(f"The process of the reward {self._name} ended ({ending}).") from None
            raise
        finally:
            worker.calls -= 1

    async def _load(self, worker: Worker) -> None:
        try:
            async with asyncio.timeout(_LOAD_SECONDS):
                signature = Signature(**self._result(await worker.ask(self._load_request)))
        except TimeoutError:
            raise GraderError(f"The reward {self._name} did not load within {_LOAD_SECONDS:g} s.") from None
        if signature != self.signature and not self._logged_edit:
            self._logged_edit = True
            logger.warning(
                "The code of the reward %s has changed, and new workers run the new code.", self._name
            )
        worker.loaded = True

    def _take_worker(self) -> Worker:
        while self._idle:
            worker = self._idle.pop()
            if worker.is_listening():
                return worker
            worker.stop()
        return self._start_worker()

    def _start_worker(self) -> Worker:
        if self._closed:
            raise GraderError(f"The reward {self._name} is closed.")
        self._workers = [*(worker for worker in self._workers if not worker.stopped), Worker(self._folder)]
        return self._workers[-1]

    def _result(self, reply: dict[str, Any]) -> Any:
        if "error" not in reply:
            return reply["result"]
        if not self._logged_traceback:
            self._logged_traceback = True
            logger.warning(
                "The reward %s failed. Only this first traceback is logged.\n%s",
                self._name,
                printable(reply["traceback"]),
            )
        raise GraderError(f"The reward {self._name} failed: {reply['error']}")
