"""The one kind of thread for blocking work. Unlike an executor's, a stuck job cannot block the exit."""

import ctypes
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


class _Aborted(BaseException):
    """Raised inside a job that nobody waits for. Not an Exception, so that few handlers catch it."""


class JobThread:
    """Runs jobs in order, on one daemon thread."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._is_running = self._is_aborted = False
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    @property
    def backlog(self) -> int:
        return self._jobs.qsize()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        # Marked as running at once: cancelling a wait for a job must never cancel the job.
        future.set_running_or_notify_cancel()
        self._jobs.put((job, future))
        return future

    def close(self, wait: float = 0.0) -> None:
        """End the thread after the jobs that it has, and wait up to `wait` seconds for that."""
        self._jobs.put(None)
        self._thread.join(wait)

    def abort(self) -> None:
        """End the running job at its next bytecode, and start no other."""
        with self._lock:
            self._is_aborted = True
            if self._is_running:
                self._is_running = False
                thread = ctypes.c_ulong(self._thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(_Aborted))
        self.close()

    def _work(self) -> None:
        with suppress(_Aborted):
            while self._run_next():
                pass

    def _run_next(self) -> bool:
        # A method of its own, so that a finished job's memory is free while the thread waits.
        item = self._jobs.get()
        with self._lock:
            if item is None or self._is_aborted:
                return False
            self._is_running = True
        job, future = item
        try:
            future.set_result(job())
        except BaseException as error:
            if not future.done():
                future.set_exception(error)
        with self._lock:
            self._is_running = False
        return True


def run_in_thread(job: Callable[[], T]) -> Future[T]:
    """Run one job on a thread of its own."""
    thread = JobThread("rl-job")
    future = thread.submit(job)
    thread.close()
    return future
