"""How much the server takes on. The limits grow with its context, so a full-length sequence meets none."""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..protocol.errors import ApiError

SEQUENCES_PER_REQUEST = 4096
SEQUENCES_PER_CLIENT = 16384


@dataclass(frozen=True)
class Limits:
    max_model_len: int

    @property
    def body_bytes(self) -> int:
        """A token takes at most 8 bytes as an id, and seldom 32 as escaped text."""
        return (4 << 20) + 32 * self.max_model_len

    @property
    def tokens_per_request(self) -> int:
        return max(1 << 22, 64 * self.max_model_len)

    @property
    def bytes_per_client(self) -> int:
        """Enough for a thousand prompts of the full length."""
        return (64 << 20) + 8192 * self.max_model_len


class Quota:
    """What each client's unfinished requests hold. All together get twice as much, so one leaves room."""

    def __init__(self, per_client: int, unit: str) -> None:
        self._per_client, self._unit = per_client, unit
        self._held: Counter[Hashable] = Counter()
        self._total = 0

    @contextmanager
    def hold(self, client: Hashable, amount: int) -> Iterator[None]:
        if self._held[client] + amount > self._per_client:
            raise self._busy("A client's", self._per_client)
        if self._total + amount > 2 * self._per_client:
            raise self._busy("All clients'", 2 * self._per_client)
        self._add(client, amount)
        try:
            yield
        finally:
            self._add(client, -amount)

    def _add(self, client: Hashable, amount: int) -> None:
        self._total += amount
        self._held[client] += amount
        if not self._held[client]:
            del self._held[client]

    def _busy(self, whose: str, limit: int) -> ApiError:
        message = (
            f"{whose} unfinished requests may hold {limit:,} {self._unit}. Try again when some have ended."
        )
        return ApiError(429, message, code="rate_limit_exceeded")
