"""When to save, and what to keep."""

from orchestrator.checkpoint.config import CheckpointConfig
from orchestrator.checkpoint.manifest import Manifest
from orchestrator.checkpoint.store import rank_by_reward


def is_due(config: CheckpointConfig, step: int, *, evaluated: bool, seconds_since_save: float) -> bool:
    return (
        step % config.interval == 0
        or (config.interval_minutes is not None and seconds_since_save >= 60 * config.interval_minutes)
        or (config.keep_best is not None and evaluated)
    )


def expired_steps(config: CheckpointConfig, saved: list[Manifest]) -> list[int]:
    """Which of `saved`, oldest first, no retention rule keeps."""
    if config.keep is None and config.keep_every is None and config.keep_best is None:
        return []
    kept = saved[-(config.keep or 1) :] + rank_by_reward(saved)[: config.keep_best or 0]
    if config.keep_every:
        kept += [summary for summary in saved if summary.step % config.keep_every == 0]
    return sorted({summary.step for summary in saved} - {summary.step for summary in kept})
