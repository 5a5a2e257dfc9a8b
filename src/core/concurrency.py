"""The one kind of job thread, and waiting for tasks, jobs and the user's code so that none outlives us."""

import asyncio
import ctypes
import inspect
import queue
import threading
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class _JobAborted(BaseException):
    """Raised inside a job that nobody waits for. Not an Exception, so that few handlers catch it."""


class JobThread:
    """Runs jobs in order, on one daemon thread. Unlike an executor's, a stuck job cannot block the exit."""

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
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(_JobAborted))
        self.close()

    def _work(self) -> None:
        with suppress(_JobAborted):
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


async def gather_or_cancel(work: Iterable[Awaitable[T]]) -> list[T]:
    """Results in order. If one raises, the rest have ended by the time that its exception arrives."""
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise


async def map_bounded(work: Callable[[T], Awaitable[R]], items: Sequence[T], at_once: int) -> list[R]:
    """`work` on each item, on no more than `at_once` at a time. Results are in the order of the items."""
    waiting = enumerate(items)
    results: dict[int, R] = {}

    async def worker() -> None:
        for index, item in waiting:
            results[index] = await work(item)

    await gather_or_cancel(worker() for _ in range(min(at_once, len(items))))
    return [results[index] for index in range(len(items))]


async def wait_until_done(job: Future[Any], timeout: float | None = None) -> None:
    """Wait for a thread's job to end, well or badly. Raises `TimeoutError` at the deadline."""
    loop, done = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(done.set)

    job.add_done_callback(wake)
    async with asyncio.timeout(timeout):
        await done.wait()


async def call_user_code(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The result of a plain or async function. A plain one runs on a thread, which cancelling stops."""
    try:
        if inspect.iscoroutinefunction(function):
            result = function(*args, **kwargs)
        else:
            # A thread for each call, since a pool would fill up with stuck ones.
            thread = JobThread("rl-user-code")
            job = thread.submit(lambda: function(*args, **kwargs))
            thread.close()
            try:
                await wait_until_done(job)
            except asyncio.CancelledError:
                thread.abort()  # Left alone, a spinning call would slow every later step.
                raise
            result = job.result()
        return await result if inspect.isawaitable(result) else result
    except SystemExit as error:
        raise RuntimeError(f"It called exit({error.code!r}).") from error


def call_and_wait(function: Callable[[], Any], timeout: float | None) -> Any:
    """`call_user_code` for callers that are not async themselves, whether or not a loop is running."""
    return run_in_thread(lambda: asyncio.run(call_user_code(function))).result(timeout)
