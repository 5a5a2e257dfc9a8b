"""Saves and restores a map of stateful parts as one unit."""

import logging
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from pathlib import Path

from ...core.concurrency import JobThread, wait_until_done
from ...core.errors import RunError
from ...core.stateful import Slot, Snapshot, Stateful
from .config import CheckpointConfig
from .manifest import Manifest, Summary
from .store import Checkpoint, CheckpointStore, rank_by_reward

logger = logging.getLogger(__name__)


class SaveFailed(RunError):
    pass


class CheckpointManager:
    def __init__(
        self, store: CheckpointStore, parts: Mapping[str, Stateful], config: CheckpointConfig
    ) -> None:
        self.store = store
        self._parts = parts
        self._config = config
        self._writer = JobThread("checkpoint")
        self._saving: Future[Path] | None = None

    def load(self, checkpoint: Checkpoint, *, skip: Collection[str] = ()) -> None:
        """Restore every part in place. Having a `Checkpoint` means that its files were verified."""
        for name, part in self._parts.items():
            if name not in skip:
                part.restore(Slot(checkpoint.path, name))

    def save(self, summary: Summary) -> None:
        """Snapshot every part now, and commit them in the background. `wait` for the last save first."""
        if self._saving is not None:
            raise RuntimeError("The last save has not been waited for.")
        snapshots = {name: part.snapshot() for name, part in self._parts.items()}
        self._saving = self._writer.submit(lambda: self._commit(summary, snapshots))

    @property
    def is_writing(self) -> bool:
        return self._saving is not None and not self._saving.done()

    async def wait(self) -> Path | None:
        """The checkpoint of the last save, once, when it is committed. Raises `SaveFailed` if it is not."""
        if self._saving is None:
            return None
        try:
            await wait_until_done(self._saving, self._config.timeout)
        except TimeoutError:
            self._saving = None
            raise SaveFailed(
                f"A save has not finished after {self._config.timeout:g} s (--ckpt.timeout). "
                "Earlier checkpoints are unharmed."
            ) from None
        saving, self._saving = self._saving, None
        return saving.result()

    def close(self) -> None:
        self._writer.close()

    def _commit(self, summary: Summary, snapshots: dict[str, Snapshot]) -> Path:
        def write(folder: Path) -> None:
            for name in list(snapshots):
                snapshots.pop(name)(Slot(folder, name))

        try:
            path = self.store.commit(summary, write)
        except Exception as error:
            raise SaveFailed(
                f"Saving step {summary.step} to {self.store.folder} failed: {error}. "
                "Earlier checkpoints are unharmed."
            ) from error
        logger.info("Saved %s%s", path, "" if summary.exact else " (inexact)")
        self._prune()
        return path

    def _prune(self) -> None:
        for step in expired_steps(self._config, self.store.summaries()):
            try:
                self.store.delete(step)
            except OSError as error:
                logger.warning("Cannot delete the old checkpoint %s: %s.", self.store.path(step), error)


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
