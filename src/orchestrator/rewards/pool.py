"""The worker processes of one grader, and the deadline on each call."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...core.concurrency import run_in_thread
from ...core.errors import UserError
from ...core.processes import Child
from ...core.text import printable
from ..clients.rate_limits import RateLimited, RateLimitWaiter
from .functions import GraderError, GraderTimeout, Signature

logger = logging.getLogger(__name__)

# Loading has its own deadline, because a grader may load a reward model as it is imported.
_LOAD_SECONDS = 600.0
SHARED_CALLS = 64

_STDERR = 2


class WorkerPool:
    """A plain function has a worker to itself for each call, so stopping one call harms no other.

    Calls of an async function share a worker. If that has to be stopped, nobody can tell which call was at
    fault, so each is made again alone.
    """

    def __init__(self, name: str, config: Mapping[str, Any], *, workers: int, timeout: float) -> None:
        self._name, self._size, self._timeout = name, workers, timeout
        self._load_request = encode({"load": config})
        self._folder = Path.cwd()
        self._workers: list[RewardWorker] = []
        self._shared: RewardWorker | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closed = self._logged_traceback = self._logged_edit = False
        self._rate_limit = RateLimitWaiter(
            f"The reward {name}", " In a run, a rollout waits for --orchestrator.environment-timeout at most."
        )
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
            self._shared_slots = asyncio.Semaphore(SHARED_CALLS)
        try:
            return await self._rate_limit.call(lambda: self._call_once(request))
        except RateLimited as error:
            raise GraderError(f"The reward {self._name} is at its rate limit for too long: {error}") from None

    def close(self) -> None:
        self._closed = True
        for worker in self._workers:
            worker.stop()
        for worker in self._workers:
            worker.wait()

    async def _call_once(self, request: bytes) -> Any:
        reply = await self._ask_shared(request) if self.signature.is_async else None
        reply = reply or await self._ask_alone(request)
        if "retry_after" in reply:
            raise RateLimited(reply["error"], retry_after=reply["retry_after"])
        return self._result(reply)

    def _load_first(self, worker: RewardWorker) -> Signature:
        try:
            reply = worker.ask_and_wait(self._load_request, _LOAD_SECONDS)
        except TimeoutError as error:
            raise UserError(f"The reward {self._name} did not load within {_LOAD_SECONDS:g} s.") from error
        except WorkerDied as error:
            worker.stop()
            raise UserError(f"The reward {self._name} crashed as it loaded: it {worker.wait()}.") from error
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

    async def _ask(self, worker: RewardWorker, request: bytes) -> dict[str, Any]:
        """The worker's reply. Unless there is one, even on cancellation, the worker is stopped."""
        worker.calls += 1
        try:
            if not worker.loaded:
                await self._load(worker)
            async with asyncio.timeout(self._timeout):
                return await worker.ask(request)
        except BaseException as error:
            worker.stop()
            if isinstance(error, TimeoutError) and worker.loaded:
                raise GraderTimeout(
                    f"The reward {self._name} was stopped after {self._timeout:g} s. If it needs longer, "
                    "raise --orchestrator.environment.args.reward-timeout."
                ) from None
            if isinstance(error, WorkerDied):
                ending = await asyncio.to_thread(worker.wait)
                raise GraderError(f"The process of the reward {self._name} {ending}.") from None
            raise
        finally:
            worker.calls -= 1

    async def _load(self, worker: RewardWorker) -> None:
        try:
            async with asyncio.timeout(_LOAD_SECONDS):
                signature = Signature(**self._result(await worker.ask(self._load_request)))
        except TimeoutError:
            raise GraderTimeout(f"The reward {self._name} did not load within {_LOAD_SECONDS:g} s.") from None
        if signature != self.signature and not self._logged_edit:
            self._logged_edit = True
            logger.warning(
                "The code of the reward %s has changed, and new workers run the new code.", self._name
            )
        worker.loaded = True

    def _take_worker(self) -> RewardWorker:
        while self._idle:
            worker = self._idle.pop()
            if worker.is_listening():
                return worker
            worker.stop()
        return self._start_worker()

    def _start_worker(self) -> RewardWorker:
        if self._closed:
            raise GraderError(f"The reward {self._name} is closed.")
        self._workers = [
            *(worker for worker in self._workers if not worker.stopped),
            RewardWorker(self._folder),
        ]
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


class WorkerDied(Exception):
    """The worker ended before it answered."""


class RewardWorker:
    def __init__(self, folder: Path) -> None:
        self.loaded = False
        self.calls = 0
        self.calls_when_stopped: int | None = None
        self._control, theirs = socket.socketpair()
        # The live view would erase what is written to its terminal behind its back.
        is_relayed = sys.stderr is not sys.__stderr__ and sys.stderr.isatty()
        with theirs:
            self._child = Child(
                "rl.orchestrator.rewards.worker:main",
                {"control_fd": theirs.fileno(), "import_path": _import_path(folder)},
                # What a grader prints must not end up in a command's JSON.
                stdout=_STDERR,
                on_output=(lambda line: sys.stderr.write(line)) if is_relayed else None,
                pass_fds=[theirs.fileno()],
                cwd=folder,
                ends_strays=True,
                env={"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", **os.environ},
            )

    @property
    def stopped(self) -> bool:
        return self.calls_when_stopped is not None

    def is_listening(self) -> bool:
        """False if it died while idle, which must not be blamed on the next call."""
        try:
            return bool(self._control.recv(1, socket.MSG_DONTWAIT))
        except OSError as error:
            return isinstance(error, BlockingIOError)

    async def ask(self, request: bytes) -> dict[str, Any]:
        loop, reply = asyncio.get_running_loop(), bytearray()
        with suppress(OSError), self._connect() as connection:
            connection.setblocking(False)
            await loop.sock_sendall(connection, request)
            while not reply.endswith(b"\n") and (chunk := await loop.sock_recv(connection, 1 << 16)):
                reply += chunk
        return _decode(reply)

    def ask_and_wait(self, request: bytes, timeout: float) -> dict[str, Any]:
        reply = b""
        with suppress(ConnectionError), self._connect() as connection, connection.makefile("rb") as file:
            connection.settimeout(timeout)
            connection.sendall(request)
            reply = file.readline()
        return _decode(reply)

    def stop(self) -> None:
        """Kill it and all that it started, without waiting."""
        if self.stopped:
            return
        self.calls_when_stopped = self.calls
        self._child.kill()
        self._control.close()
        with suppress(RuntimeError):  # No thread starts once the interpreter is exiting.
            run_in_thread(self._child.stop)

    def wait(self) -> str:
        """Wait for a stopped worker to be gone, and say how it ended."""
        self._child.stop()
        return self._child.ending

    def _connect(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
            except OSError:
                ours.close()
                raise
        return ours


def encode(request: Mapping[str, Any]) -> bytes:
    """JSON, with text for the dates and decimals that a Parquet file may hold."""
    return json.dumps(request, default=_plain).encode() + b"\n"


def _plain(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else str(value)


def _decode(reply: bytes | bytearray) -> dict[str, Any]:
    if not reply.endswith(b"\n"):
        raise WorkerDied
    return dict(json.loads(reply))


def _import_path(folder: Path) -> list[str]:
    """This process's, with the working folder last, where the user's files are found but shadow nothing."""
    entries = [str(Path(entry).resolve()) for entry in sys.path if entry]
    return [*(entry for entry in entries if entry != str(folder)), str(folder)]
