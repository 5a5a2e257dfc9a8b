"""The process behind a tracker. Its stdin gives the orders, then a row of metrics a line."""

import json
import math
import os
import signal
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from rlcore.disk import replace_file
from rlcore.signals import STOP_SIGNALS

Write = Callable[[int, Mapping[str, float]], None]

_ORPHAN_SECONDS = 15.0


def main() -> int:
    # A scheduler signals every process of a job, and the run has its last steps still to send.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_outlive_briefly, args=(os.getppid(),), daemon=True).start()
    orders = json.loads(sys.stdin.readline())
    track = _tensorboard if orders["name"] == "tensorboard" else _wandb
    with track(Path(orders["folder"]), orders) as write:
        for row in chain(orders["earlier"], map(json.loads, sys.stdin)):
            step = int(row.pop("step"))
            write(step, {name: value for name, value in row.items() if math.isfinite(value)})
    return 0


@contextmanager
def _tensorboard(folder: Path, orders: Mapping[str, Any]) -> Iterator[Write]:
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
        writer.add_event(Event(wall_time=time.time(), step=orders["step"] + 1, session_log=start))
    try:
        yield write
    finally:
        writer.close()


@contextmanager
def _wandb(folder: Path, orders: Mapping[str, Any]) -> Iterator[Write]:
    import wandb

    options = orders["config"]["log"]["wandb"]
    folder.mkdir(exist_ok=True)
    # The id stays with the folder, so a run forked with resume_from does not write into its parent.
    id_file = folder / "id"
    if not id_file.exists():
        replace_file(id_file, f"{orders['run_id'][:8]}-{uuid.uuid4().hex[:8]}")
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
    run.config.update(orders["config"], allow_val_change=True)  # type: ignore[no-untyped-call]
    # W&B's own step only goes up, so it would refuse the steps that a resume repeats.
    run.define_metric("*", step_metric="step")
    try:
        yield lambda step, metrics: run.log({"step": step, **metrics})
    finally:
        run.finish()


def _outlive_briefly(parent: int) -> None:
    """After the run is killed there is time to flush, but a hung tracker does not stay for ever."""
    while os.getppid() == parent:
        time.sleep(1)
    time.sleep(_ORPHAN_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)
