"""Saves and restores a map of stateful parts as one unit."""

import logging
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from pathlib import Path

from orchestrator.checkpoint.config import CheckpointConfig
from orchestrator.checkpoint.manifest import Summary
from orchestrator.checkpoint.policy import expired_steps
from orchestrator.checkpoint.store import Checkpoint, CheckpointStore
from orchestrator.worker import Worker, wait_until_done
from rlcore.errors import RunError
from rlcore.stateful import Slot, Snapshot, Stateful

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
        self._writer = Worker("checkpoint")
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
        late = f"A save has not finished after {self._config.timeout:g} s (--ckpt.timeout)."
        try:
            await wait_until_done(self._saving, timeout=self._config.timeout, late=late)
        except RunError as error:
            self._saving = None
            raise SaveFailed(f"{error} Earlier checkpoints are unharmed.") from None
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
