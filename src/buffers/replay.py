"""A buffer that mixes groups which were trained before into later batches.

They train like any others, against their stored sampler logprobs, but are not draws: the rollout logs call
them `replayed`, and they stay out of the `reward/` and `completion/` metrics.
"""

import logging
import math

from pydantic import BaseModel

from ..core.errors import UserError
from ..core.records import Dropped, Group
from .base import Buffer, Release
from .config import ReplayConfig

log = logging.getLogger(__name__)


class ReplayBuffer(Buffer):
    class State(BaseModel):
        credit: float = 0.0
        """The fraction of a group that earlier batches were owed."""

    options: ReplayConfig
    state: State
    _events = ("replayed",)
    _noted_short_age = False

    def expire(self, oldest_version: int) -> list[Dropped]:
        had_any = bool(self._past)
        dropped = super().expire(oldest_version)
        self._trim()  # A resume may have lowered the capacity.
        if had_any and not self._past and not self._noted_short_age:
            self._noted_short_age = True
            log.info("Every stored group is too old to replay. If that recurs, raise --buffer.max-age.")
        return dropped

    def draws_needed(self, groups: int) -> int:
        return super().draws_needed(groups - self._replays(groups))

    def release(self, groups: int) -> Release:
        count = self._replays(groups)
        fresh = self.sample_rollouts(groups - count)
        if not fresh:
            return Release([], [])
        replayed = [self._past[index] for index in sorted(self.rng.sample(range(len(self._past)), count))]
        # Whole groups that the store could not give are not made up for, or a later batch would be flooded.
        self.state.credit = self._owed(groups) % 1
        self._count("replayed", count)
        self._remember([group for group in fresh if _may_teach(group)])
        self._trim()
        return Release(fresh, replayed)

    def _owed(self, groups: int) -> float:
        # Rounded, because ten times 0.1 adds up to less than 1.
        return round(self.state.credit + self.options.share * groups, 9)

    def _replays(self, groups: int) -> int:
        if round(self.options.share * groups, 9) > groups - 1:
            raise UserError(
                f"--buffer.share {self.options.share:g} of a batch of {groups} groups leaves less than one "
                "new group. Lower it, or raise --orchestrator.batch-size."
            )
        return min(math.floor(self._owed(groups)), len(self._past), groups - 1)

    def _trim(self) -> None:
        del self._past[: -self.options.capacity]

    def _sizes(self) -> dict[str, int]:
        return super()._sizes() | {"replayable": len(self._past)}


def _may_teach(group: Group) -> bool:
    """Equal rewards give every rollout of a group the advantage 0."""
    return len(group.rewards) == 1 or len(set(group.rewards)) > 1
