"""What sampling a rollout needs from a server."""

from collections.abc import Sequence
from typing import Protocol

from rlcore.records import Completion


class RequestFailed(Exception):
    """One request got no usable answer, retries included. Its rollout fails; the run goes on."""


class Completer(Protocol):
    async def complete(
        self, prompt_ids: Sequence[int], *, seed: int, temperature: float, max_tokens: int
    ) -> Completion:
        """Sample one turn. Raises `RequestFailed`, or `RunError` when no request could succeed."""
