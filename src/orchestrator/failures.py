"""Tells the user about rollouts that got no reward, and stops a run in which most do."""

import logging
from collections import Counter, deque
from collections.abc import Sequence

from rlcore.errors import RunError
from rlcore.records import Group

logger = logging.getLogger(__name__)

# Enough that one problem which always fails cannot stop a run with small batches.
_MIN_WINDOW = 8


class FailureWatch:
    """Not checkpointed: it decides only when to stop, and a resume deserves a clean slate."""

    def __init__(self, max_rate: float, groups_per_batch: int) -> None:
        self._max_rate = max_rate
        self._window = max(_MIN_WINDOW, groups_per_batch)
        self._recent: deque[Group] = deque(maxlen=self._window)

    def check(self, groups: Sequence[Group]) -> None:
        _report(groups)
        # An overlong prompt is a property of the data, not a sign that something broke.
        self._recent.extend(group for group in groups if not _was_skipped(group))
        rollouts = [rollout for group in self._recent for rollout in group.rollouts]
        errors = [rollout.error for rollout in rollouts if rollout.error]
        if len(self._recent) == self._window and len(errors) > self._max_rate * len(rollouts):
            counts = ", ".join(f"{count} {kind}" for kind, count in Counter(e.kind for e in errors).items())
            raise RunError(
                f"{len(errors)} of the last {len(rollouts)} rollouts got no reward ({counts}), which is over "
                f"--orchestrator.max-failure-rate {self._max_rate:g}. The latest cause: {errors[-1].message}"
            )


def _was_skipped(group: Group) -> bool:
    return all(rollout.error and rollout.error.kind == "prompt_too_long" for rollout in group.rollouts)


def _report(groups: Sequence[Group]) -> None:
    failed = [(rollout.problem_id, rollout.error) for g in groups for rollout in g.rollouts if rollout.error]
    for kind, count in Counter(error.kind for _, error in failed).items():
        problems = list(dict.fromkeys(problem for problem, error in failed if error.kind == kind))
        names = ", ".join(problems[:3]) + (f" and {len(problems) - 3} more" if len(problems) > 3 else "")
        cause = next(error.message for _, error in failed if error.kind == kind)
        logger.warning("%d rollouts of problem %s got no reward (%s): %s", count, names, kind, cause)
