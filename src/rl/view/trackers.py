"""Feeds TensorBoard and W&B. Each runs in a process of its own, so no fault or hang of theirs is ours."""

import importlib.util
import json
import logging
import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rl.children import module_command
from rl.config import RunConfig
from rl.settings.dump import saved_table
from rl.view.config import LogConfig
from rlcore.errors import UserError

logger = logging.getLogger(__name__)

Row = Mapping[str, float]

_KILL_SECONDS = 5.0
_BACKLOG = 10_000


class Tracker:
    def __init__(self, name: str, command: Sequence[str], log: Path) -> None:
        self._name, self._log = name, log
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._has_failed = False
        log.parent.mkdir(exist_ok=True)
        with log.open("ab") as output:
            self._child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
            )
        threading.Thread(target=self._feed, name=name, daemon=True).start()

    def send(self, message: Mapping[str, Any]) -> None:
        if self._child.poll() is not None:
            self._give_up("has failed")
        elif self._lines.qsize() >= _BACKLOG:
            self._give_up("has stopped reading")
        else:
            self._lines.put(json.dumps(message, default=str).encode() + b"\n")

    def finish(self) -> None:
        self._lines.put(b"")

    def wait(self, deadline: float) -> None:
        try:
            if self._child.wait(max(0.0, deadline - time.monotonic())):
                self._give_up("has failed")
        except subprocess.TimeoutExpired:
            self._give_up("has not finished in time")

    def _feed(self) -> None:
        assert self._child.stdin is not None
        with suppress(OSError), self._child.stdin as pipe:
            while line := self._lines.get():
                pipe.write(line)
                pipe.flush()

    def _give_up(self, how: str) -> None:
        if self._has_failed:
            return
        self._has_failed = True
        with suppress(OSError, subprocess.TimeoutExpired):
            os.killpg(self._child.pid, signal.SIGKILL)
            self._child.wait(_KILL_SECONDS)
        logger.warning(
            "--log.%s %s: see %s. The run is unaffected, and metrics.jsonl has every step.",
            *(self._name, how, self._log),
        )


def check_trackers(config: LogConfig) -> None:
    for name in _wanted(config):
        if importlib.util.find_spec(name) is None:
            raise UserError(f"--log.{name} needs an extra: pip install 'rl-orchestrator[{name}]'")


def start_trackers(config: RunConfig, run_id: str, step: int, earlier: Sequence[Row]) -> list[Tracker]:
    """`earlier` are the run's rows up to `step`, for a tracker that joins it late."""
    trackers = []
    for name in _wanted(config.log):
        folder = config.output_dir.absolute() / "logs" / name
        orders = {"name": name, "folder": folder, "run_id": run_id, "step": step}
        orders |= {"config": saved_table(config), "earlier": [] if folder.exists() else earlier}
        try:
            tracker = Tracker(name, module_command("rl.view.tracker_child"), folder.with_suffix(".log"))
        except OSError as error:
            logger.warning("--log.%s cannot start: %s. The run goes on without it.", name, error)
            continue
        tracker.send(orders)
        trackers.append(tracker)
    return trackers


def finish_trackers(trackers: Sequence[Tracker], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for tracker in trackers:
        tracker.finish()
    for tracker in trackers:
        tracker.wait(deadline)


def _wanted(config: LogConfig) -> list[str]:
    return [name for name in ("tensorboard", "wandb") if getattr(config, name)]
