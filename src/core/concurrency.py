"""Waiting on the event loop for tasks, threads and the user's code, so that none outlives its caller."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from .threads import JobThread, run_in_thread

T = TypeVar("T")
R = TypeVar("R")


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
