"""Decides which steps are saved, and announces each commit once."""

import time
from collections.abc import Callable
from pathlib import Path

from .callbacks import RunControl
from .checkpoint.config import CheckpointConfig
from .checkpoint.manager import CheckpointManager, is_due
from .checkpoint.manifest import Summary, set_eval_reward


class Saver:
    def __init__(
        self, manager: CheckpointManager, config: CheckpointConfig | None, control: RunControl
    ) -> None:
        self._manager = manager
        self._config = config
        self._control = control
        self._last_save = time.monotonic()
        self.listeners: list[Callable[[Path], None]] = []

    @property
    def is_on(self) -> bool:
        return self._config is not None

    async def save_if_due(self, summary: Summary) -> None:
        if not self._manager.is_writing:
            await self.settle()
        is_scheduled = self._config is not None and is_due(
            self._config,
            summary.step,
            evaluated=summary.eval_reward is not None,
            seconds_since_save=time.monotonic() - self._last_save,
        )
        if is_scheduled or self._control.save_requested:
            await self.save(summary)

    async def save(self, summary: Summary) -> None:
        """Start saving this step, unless it has been. The saved one is as good: the run went on from it."""
        await self.settle()
        self._control.save_requested = False
        if summary.step not in self._manager.store.steps():
            self._manager.save(summary)
            self._last_save = time.monotonic()

    def note_reward(self, summary: Summary) -> None:
        """For a step that was saved before its evaluation was done."""
        if summary.step in self._manager.store.steps():
            set_eval_reward(self._manager.store.path(summary.step), summary.eval_reward)

    async def settle(self) -> None:
        """Wait for the save in progress, if any."""
        if path := await self._manager.wait():
            for listener in self.listeners:
                listener(path)
