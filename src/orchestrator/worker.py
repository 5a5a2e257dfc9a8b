"""A thread for blocking work that the event loop must be able to walk away from."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from rlcore.errors import RunError

T = TypeVar("T")


class Worker:
    """Runs jobs in order on one daemon thread. Unlike an executor's, a stuck job cannot block the exit."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, name=name, daemon=True).start()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        # Marked as running at once: cancelling a wait for a job must never cancel the job.
        future.set_running_or_notify_cancel()
        self._jobs.put((job, future))
        return future

    def close(self) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        # A method of its own, so that a finished job's memory is free while the thread waits.
        if (item := self._jobs.get()) is None:
            return False
        job, future = item
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)
        return True


async def wait_until_done(job: Future[Any], *, timeout: float, late: str) -> None:
    """Wait for `job` to end, well or badly. Raises `RunError(late)` at the deadline."""
    waiter = asyncio.wrap_future(job)
    # The caller reads the outcome from `job`; this keeps asyncio from reporting it as unread.
    waiter.add_done_callback(lambda done: done.cancelled() or done.exception())
    done, _ = await asyncio.wait([waiter], timeout=timeout)
    if not done:
        raise RunError(late)
