"""Running coroutines side by side, so that none outlives the call that started it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TypeVar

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
