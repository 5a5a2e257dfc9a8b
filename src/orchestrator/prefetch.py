"""The lock-step schedule: which batches are sampled when, and by which version."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from ..core.errors import RunError, WriteFailed
from ..core.records import Origin
from .batches.batch import Batch, BatchSource
from .grace import Grace
from .learner import Learner
from .progress import Progress

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Prefetcher:
    source: BatchSource
    learner: Learner
    progress: Progress
    grace: Grace
    origin: Origin
    async_level: int
    max_steps: int
    is_extensible: bool
    """Whether the queue is filled at the last step too, so that a longer run can go on from it exactly."""
    _failed_past_the_end: bool = field(default=False, init=False)

    async def load(self) -> Batch:
        """The next step's batch. It stays queued until `take`."""
        await self._sample_through(self.progress.step + 1)
        await self.grace.allow(self.learner.prepare(self.source.batches[:1]))
        # Before training starts, since that changes the weights.
        if self._next_batch <= self._last_to_prefetch:
            with self._tolerate_past_the_end():
                await self.publish()
        return self.source.batches[0]

    async def prefetch(self) -> Exception | None:
        """Fill the queue while a step trains. A failure is returned, since that step must still be ended."""
        try:
            with self._tolerate_past_the_end():
                await self._sample_through(self._last_to_prefetch)
            needed = [batch for batch in self.source.batches if batch.step <= self.max_steps]
            await self.grace.allow(self.learner.prepare(needed))
        except Exception as error:
            return error
        return None

    def take(self) -> Batch:
        return self.source.take()

    async def publish(self) -> Origin:
        """Have the present weights answer all later requests."""
        await self.grace.allow(self.learner.publish(self.progress.step))
        return self._present_origin

    @property
    def is_full(self) -> bool:
        """Whether the queue holds, between two steps, all that an unbroken run's would."""
        return self.progress.step == 0 or self._next_batch > self._horizon(self.progress.step)

    async def _sample_through(self, last: int) -> None:
        while self._next_batch <= last:
            if self.source.samples_the_policy:
                await self.publish()
            await self.grace.allow(self.source.sample_batch(self._next_batch, self._present_origin))

    @contextmanager
    def _tolerate_past_the_end(self) -> Iterator[None]:
        """Batches past the last step serve only a longer run, so their failure does not fail this one."""
        try:
            yield
        except RunError as error:
            if isinstance(error, WriteFailed) or self._next_batch <= self.max_steps:
                raise
            logger.warning("Sampling ahead for a later resume failed; this run does not need it. %s", error)
            self._failed_past_the_end = True

    def _horizon(self, step: int) -> int:
        """The last batch that is queued when `step` ends."""
        last = step + self.async_level
        return last if self.is_extensible else min(last, self.max_steps)

    @property
    def _last_to_prefetch(self) -> int:
        last = self._horizon(self.progress.step + 1)
        return min(last, self.max_steps) if self._failed_past_the_end else last

    @property
    def _next_batch(self) -> int:
        return self.progress.step + len(self.source.batches) + 1

    @property
    def _present_origin(self) -> Origin:
        return replace(self.origin, policy_version=self.progress.step)
