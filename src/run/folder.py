"""A run's folder: its one writer, and setting aside what a new launch supersedes."""

import errno
import fcntl
import itertools
import json
import logging
import os
import shutil
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from ..core.disk import replace_file
from ..core.errors import UserError
from ..orchestrator.batches.run_log import EVALS, METRICS, ROLLOUTS, RunLog
from ..orchestrator.checkpoint.store import STAGES, CheckpointStore, stage_folders

logger = logging.getLogger(__name__)

# Checkpoints first: once they are gone, a kill leaves nothing that `auto` would take for this run.
RUN_ENTRIES = ("checkpoints", "model", METRICS, ROLLOUTS, EVALS, "logs", "history.jsonl", "config.toml")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.toml"
        self.model = path / "model"
        self.log_file = path / "logs" / "rl.log"
        self.scratch = path / ".scratch"
        self.store = CheckpointStore(path / "checkpoints")
        self.log = RunLog(path)
        self._lock: int | None = None
        self._created: list[Path] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._lock is None:
            return
        shutil.rmtree(self.scratch, ignore_errors=True)
        # A launch that was refused leaves no empty folder behind.
        with suppress(OSError):
            if self._created and [entry.name for entry in self.path.iterdir()] == [".lock"]:
                (self.path / ".lock").unlink()
                for folder in self._created:
                    folder.rmdir()
        self._forget_lock()

    def lock(self) -> None:
        """Become the folder's one writer, until this process ends however it ends."""
        if self._lock is not None:
            return
        try:
            self._created = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise UserError(f"Cannot use {self.path} as the run's folder: {error.strerror}.") from None
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                os.close(descriptor)
                raise UserError(
                    f"Another run is writing to {self.path}. Stop it, or choose another --output-dir."
                ) from None
            logger.warning(
                "This file system has no locks, so nothing keeps a second run out of %s.", self.path
            )
        self._lock = descriptor
        # A fork shares the lock, and would keep it after this process is killed.
        os.register_at_fork(after_in_child=self._forget_lock)
        shutil.rmtree(self.scratch, ignore_errors=True)

    def start_fresh(self) -> None:
        self.store.sweep()
        self._set_aside([*self._stages_after(0), *(self.path / name for name in RUN_ENTRIES)])
        self._report("The folder held an earlier run")

    def rewind(self, step: int) -> None:
        """Leave the folder as it was when `step` was saved."""
        self.store.sweep()
        later = [self.store.path(other) for other in reversed(self.store.steps()) if other > step]
        # The model first: beside a last checkpoint, it would say that the run is finished.
        self._set_aside([self.model, *later, *self.log.files_after(step)])
        self.log.rewind_metrics(step, self._aside)
        self._report(f"Continuing from step {step} supersedes some files")

    def rewind_plan(self, stage: int) -> None:
        """Leave the folder of a plan as it was while `stage` ran. With 0, it is ready for a new plan."""
        if not stage:
            if not stage_folders(self.path) and (self.path / STAGES / "1").exists():
                raise UserError(f"{self.path / STAGES} is not part of a plan. Give another --output-dir.")
            return self.start_fresh()
        self._set_aside(self._stages_after(stage) or [self.model])
        self._report(f"Continuing from stage {stage} supersedes some files")

    def keep_copy(self, buffer: Path) -> None:
        """Of a history that the run is about to forget, and that retention would then delete."""
        if buffer.exists():
            shutil.copytree(buffer, self._aside / buffer.name)

    def record_launch(self, config_toml: str, launch: Mapping[str, Any]) -> None:
        replace_file(self.config, config_toml)
        history = self.path / "history.jsonl"
        row = {"time": time.strftime("%Y-%m-%dT%H:%M:%S%z"), **launch}
        earlier = history.read_text(encoding="utf-8") if history.exists() else ""
        replace_file(history, earlier + json.dumps(row) + "\n")

    @cached_property
    def _aside(self) -> Path:
        stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
        names = itertools.chain([stamp], (f"{stamp}_{number}" for number in itertools.count(2)))
        return next(folder for name in names if not (folder := self.path / "previous" / name).exists())

    def _stages_after(self, stage: int) -> list[Path]:
        """Led by the model, which says that the plan is finished, and then from the last."""
        later = stage_folders(self.path)[stage:]
        return [self.model, *reversed(later)] if later else []

    def _set_aside(self, paths: Iterable[Path]) -> None:
        for path in filter(Path.exists, paths):
            if path.is_symlink() and path.is_dir() and path.parent == self.path and path != self.model:
                self._empty_linked(path)
            elif path.is_file() or any(path.iterdir()) or path == self.model:
                target = self._aside / path.relative_to(self.path)
                target.parent.mkdir(parents=True, exist_ok=True)
                self._move(path, target)

    def _empty_linked(self, link: Path) -> None:
        """The user sent this folder to another disk, so the link stays, and what was in it stays there."""
        entries = [entry for entry in link.iterdir() if entry.name != "previous"]
        # Step by step from the newest, as a rewind would.
        self._set_aside(sorted(entries, key=lambda entry: (len(entry.name), entry.name), reverse=True))

    def _move(self, path: Path, target: Path) -> None:
        """From a linked folder, by a rename there and a link here: a copy could fill this disk."""
        if path.parent.is_symlink() and path.parent != self.path:
            beside = path.parent.resolve() / "previous" / self._aside.name / path.name
            beside.parent.mkdir(parents=True, exist_ok=True)
            target.symlink_to(path.rename(beside))
        else:
            shutil.move(path, target)

    def _report(self, cause: str) -> None:
        if self._aside.exists():
            names = ", ".join(sorted(path.name for path in self._aside.iterdir()))
            logger.warning("%s. Set aside in %s: %s.", cause, self._aside, names)

    def _forget_lock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None
