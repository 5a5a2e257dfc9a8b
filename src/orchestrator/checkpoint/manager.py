"""Saves and restores a map of stateful parts as one unit."""

import logging
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from pathlib import Path

from ...core.concurrency import JobThread, wait_until_done
from ...core.errors import RunError
from ...core.stateful import Slot, Snapshot, Stateful
from .config import CheckpointConfig
from .manifest import Manifest, Summary, set_eval_reward
from .store import Checkpoint, CheckpointStore, rank_by_reward

logger = logging.getLogger(__name__)


class SaveFailed(RunError):
    pass


class CheckpointManager:
    def __init__(
        self, store: CheckpointStore, parts: Mapping[str, Stateful], config: CheckpointConfig | None
    ) -> None:
        """Without `config` no save is ever due, but a run that is stopped still makes one."""
        self.store = store
        self.is_on = config is not None
        self.on_commit: Callable[[Path], None] = lambda path: None
        self._parts = parts
        self._config = config or CheckpointConfig()
        self._last_save = time.monotonic()
        self._writer = JobThread("checkpoint")
        self._saving: Future[Path] | None = None
        self._sound_step: int | None = None
        self._holds_back = False

    def load(self, checkpoint: Checkpoint, *, skip: Collection[str] = ()) -> None:
        """Restore every part in place. Having a `Checkpoint` means that its files were verified."""
        for name, part in self._parts.items():
            if name not in skip:
                part.restore(Slot(checkpoint.path, name))

    def is_due(self, summary: Summary) -> bool:
        config, minutes = self._config, (time.monotonic() - self._last_save) / 60
        return self.is_on and (
            summary.step % config.interval == 0
            or (config.interval_minutes is not None and minutes >= config.interval_minutes)
            or (config.keep_best is not None and summary.eval_reward is not None)
        )

    def save(self, summary: Summary) -> None:
        """Snapshot every part now, and commit them in the background. `wait` for the last save first."""
        if self._saving is not None:
            raise RuntimeError("The last save has not been waited for.")
        # The saved one is as good: the run went on from it.
        if summary.step in self.store.steps():
            return
        snapshots = {name: part.snapshot() for name, part in self._parts.items()}
        self._saving = self._writer.submit(lambda: self._commit(summary, snapshots))
        self._last_save = time.monotonic()

    def amend(self, summary: Summary) -> None:
        """For a step that was saved before its evaluation was done."""
        if summary.step in self.store.steps():
            set_eval_reward(self.store.path(summary.step), summary)

    def mark_sound(self, step: int) -> None:
        """Only the next step shows whether weights still work, so retention spares the latest that did."""
        self._sound_step = step
        self._writer.submit(lambda: self._prune() if self._holds_back else None)

    async def poll(self) -> None:
        """Like `wait`, unless the save is still being written."""
        if self._saving is not None and self._saving.done():
            await self.wait()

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
        self.on_commit(saving.result())
        return saving.result()

    def last_sound(self, saved: list[Manifest]) -> int | None:
        """The step to go back to if the run diverges: the oldest, if none is known to be sound."""
        if self._sound_step is None or not saved:
            return None
        return max((each.step for each in saved if each.step <= self._sound_step), default=saved[0].step)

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
        logger.info("Saved %s%s", path, "" if summary.exact else f" (inexact: {summary.inexact_reason})")
        self._prune()
        return path

    def _prune(self) -> None:
        saved = self.store.summaries()
        expired, spared = expired_steps(self._config, saved), self.last_sound(saved)
        self._holds_back = spared in expired
        for step in (step for step in expired if step != spared):
            try:
                self.store.delete(step)
            except OSError as error:
                logger.warning("Cannot delete the old checkpoint %s: %s.", self.store.path(step), error)


def expired_steps(config: CheckpointConfig, saved: list[Manifest]) -> list[int]:
    """Which of `saved`, oldest first, no retention rule keeps."""
    if config.keep is None and config.keep_every is None and config.keep_best is None:
        return []
    kept = saved[-(config.keep or 1) :]
    kept += [summary for ranking in rank_by_reward(saved) for summary in ranking[: config.keep_best or 0]]
    if config.keep_every:
        kept += [summary for summary in saved if summary.step % config.keep_every == 0]
    return sorted({summary.step for summary in saved} - {summary.step for summary in kept})
