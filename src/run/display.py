"""What a launch needs from whoever shows it to a person."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from ..orchestrator.callbacks import Observer
from .config import RunConfig


class Display(Protocol):
    def show_run(self, level: str) -> None:
        """A run is about to start, at this log level."""

    def show_activity(self, label: str) -> None:
        """What is being waited for."""

    def write_to(self, path: Path) -> None:
        """The run has a log file now."""


class RunObserver(Observer, Protocol):
    def on_finish(self, step: int) -> None: ...


WatchRun = Callable[[RunConfig, str, int], AbstractContextManager[RunObserver]]
"""Given the config, the run's id and its step, once the run's folder is as it was at that step."""
