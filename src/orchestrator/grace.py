"""The time that a run is given between a stop signal and its last save."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class Interrupted(Exception):
    """The run was told to stop, and has reached a point where it can."""


class Grace:
    def __init__(self, seconds: float, on_expiry: Callable[[], None]) -> None:
        self._seconds = seconds
        self._on_expiry = on_expiry
        self._expired = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self.has_begun = False

    def begin(self) -> None:
        """Safe in a signal handler. The flag is set at once, so that no further step starts."""
        self.has_begun = True
        self._loop.call_soon_threadsafe(self._loop.call_later, self._seconds, self._expire)

    async def allow(self, work: Coroutine[Any, Any, T]) -> T:
        """The result of `work`. If the grace runs out first, cancels it and raises `Interrupted`."""
        task = asyncio.create_task(work)
        expiry = asyncio.create_task(self._expired.wait())
        try:
            await asyncio.wait([task, expiry], return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                return task.result()
            raise Interrupted
        finally:
            task.cancel()
            expiry.cancel()

    def _expire(self) -> None:
        self._expired.set()
        self._on_expiry()
