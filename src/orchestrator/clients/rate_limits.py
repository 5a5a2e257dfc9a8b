"""Waiting while a server answers HTTP 429."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")

_PATIENCE_SECONDS = 3600.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 20.0
_SECONDS_BETWEEN_NOTICES = 60.0


class RateLimited(Exception):
    """The server will take the request later."""

    def __init__(self, message: str, *, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class RateLimitWaiter:
    def __init__(self, who: str, advice: str = "") -> None:
        self._who, self._advice = who, advice
        self._next_notice = 0.0

    async def call(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Try until the server takes it. Raises `RateLimited` if that would take more than an hour."""
        deadline, pause = time.monotonic() + _PATIENCE_SECONDS, _FIRST_PAUSE
        while True:
            try:
                return await attempt()
            except RateLimited as error:
                now, seconds = time.monotonic(), max(pause, error.retry_after)
                if now + seconds > deadline:
                    raise
                if now >= self._next_notice:
                    self._next_notice = now + _SECONDS_BETWEEN_NOTICES
                    logger.warning("%s is at its rate limit, so requests wait.%s", self._who, self._advice)
            await asyncio.sleep(seconds)
            pause = min(2 * pause, _LONGEST_PAUSE)
