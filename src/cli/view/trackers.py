"""Feeds TensorBoard and W&B. Each runs in a process of its own, so no fault or hang of theirs is ours."""

import json
import logging
import math
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...core.concurrency import JobThread
from ...core.disk import replace_file
from ...core.processes import Child
from ...run.config import RunConfig
from ...run.dump import saved_table
from ..report.curves import GRADERS

logger = logging.getLogger(__name__)

Row = Mapping[str, float]

_BACKLOG = 20_000

Write = Callable[[int, Mapping[str, float]], None]

_ORPHAN_SECONDS = 15
"""After the run is killed there is time to flush, but a hung tracker does not stay for ever."""
_ENTRY = f"{__name__}:track"


class Tracker:
    def __init__(self, name: str, arguments: Mapping[str, Any], log: Path) -> None:
        self._name, self._log = name, log
        self._has_failed = False
        log.parent.mkdir(exist_ok=True)
        with log.open("ab") as output:
            self._child = Child(
                _ENTRY, arguments, grace=_ORPHAN_SECONDS, stdin=subprocess.PIPE, stdout=output, stderr=output
            )
        assert self._child.process.stdin is not None
        self._pipe, self._feeder = self._child.process.stdin, JobThread(name)

    def send(self, *rows: Row) -> None:
        if self._child.wait(0) is not None:
            self._give_up("has failed")
        elif self._feeder.backlog >= _BACKLOG:
            self._give_up("has stopped reading")
        else:
            metrics = ({name: row[name] for name in row if name not in GRADERS} for row in rows)
            lines = [json.dumps(row).encode() + b"\n" for row in metrics]
            self._feeder.submit(lambda: self._pipe.writelines(lines))
            self._feeder.submit(self._pipe.flush)

    def finish(self) -> None:
        self._feeder.submit(self._pipe.close)
        self._feeder.close()

    def wait(self, deadline: float) -> None:
        status = self._child.wait(max(0.0, deadline - time.monotonic()))
        if status != 0:
            self._give_up("has not finished in time" if status is None else "has failed")
        self._child.stop()

    def _give_up(self, how: str) -> None:
        if self._has_failed:
            return
        self._has_failed = True
        self._child.stop()
        logger.warning(
            "--log.%s %s: see %s. The run is unaffected, and metrics.jsonl has every step.",
            *(self._name, how, self._log),
        )


def start_trackers(config: RunConfig, run_id: str, step: int, earlier: Sequence[Row]) -> list[Tracker]:
    """`earlier` are the run's rows up to `step`, for a tracker that joins it late."""
    trackers = []
    for name in config.log.trackers:
        folder = config.output_dir.absolute() / "logs" / name
        launch = {"run_id": run_id, "step": step, "config": saved_table(config)}
        missed = [] if folder.exists() else earlier
        try:
            tracker = Tracker(
                name, {"name": name, "folder": folder, "launch": launch}, folder.with_suffix(".log")
            )
        except OSError as error:
            logger.warning("--log.%s cannot start: %s. The run goes on without it.", name, error)
            continue
        tracker.send(*missed)
        trackers.append(tracker)
    return trackers


def finish_trackers(trackers: Sequence[Tracker], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for tracker in trackers:
        tracker.finish()
    for tracker in trackers:
        tracker.wait(deadline)


def track(name: str, folder: str, launch: Mapping[str, Any]) -> None:
    """In the child, whose stdin gives a row of metrics a line."""
    with (_tensorboard if name == "tensorboard" else _wandb)(Path(folder), launch) as write:
        for row in map(json.loads, sys.stdin):
            step = int(row.pop("step"))
            write(step, {name: value for name, value in row.items() if math.isfinite(value)})


@contextmanager
def _tensorboard(folder: Path, launch: Mapping[str, Any]) -> Iterator[Write]:
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    def write(step: int, metrics: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
        writer.add_event(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))
        writer.flush()

    is_resumed = folder.exists()
    writer = EventFileWriter(str(folder))
    if is_resumed:
        # Readers drop what earlier launches wrote from this step on.
        start = SessionLog(status=SessionLog.START)
        writer.add_event(Event(wall_time=time.time(), step=launch["step"] + 1, session_log=start))
    try:
        yield write
    finally:
        writer.close()


@contextmanager
def _wandb(folder: Path, launch: Mapping[str, Any]) -> Iterator[Write]:
    import wandb

    options = launch["config"]["log"]["wandb"]
    folder.mkdir(exist_ok=True)
    # The id stays with the folder, so a run forked with resume_from does not write into its parent.
    id_file = folder / "id"
    if not id_file.exists():
        replace_file(id_file, f"{launch['run_id'][:8]}-{uuid.uuid4().hex[:8]}")
    run = wandb.init(
        project=options["project"],
        entity=options.get("entity"),
        name=options.get("name", folder.parents[1].name),
        id=id_file.read_text(encoding="utf-8").strip(),
        resume="allow",
        mode="offline" if options["offline"] else None,
        dir=folder.parent,
        # What it would record of a process and its code describes this one, not the run.
        settings=wandb.Settings(console="off", x_disable_meta=True, x_disable_stats=True, disable_git=True),
    )
    run.config.update(launch["config"], allow_val_change=True)  # type: ignore[no-untyped-call]
    # W&B's own step only goes up, so it would refuse the steps that a resume repeats.
    run.define_metric("*", step_metric="step")
    try:
        yield lambda step, metrics: run.log({"step": step, **metrics})
    finally:
        run.finish()
