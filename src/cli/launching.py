"""Launching a run from its settings: in this process, or one after another in processes of their own."""

import importlib
import os
import signal
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from types import FrameType
from typing import TYPE_CHECKING, Any, Self

from ..core.errors import RunError
from ..core.processes import STOP_SIGNALS, Child
from ..run.config import RunConfig
from .settings.resolve import Layers
from .view.logs import Logs, capture_logs

if TYPE_CHECKING:
    from ..run.display import RunObserver
    from ..run.resume.plan import LaunchPlan


def launch_run(
    layers: Layers, logs: Logs, *, trust_code: bool, prepare: Callable[[], None] = lambda: None
) -> int:
    """`prepare` makes the run's inputs. Under torchrun, the other ranks hear if it fails."""
    from ..run.launch import launch
    from ..run.ranks import follow_under_torchrun
    from .settings.resume import RunLocation, make_plan

    @cache
    def plan() -> "LaunchPlan":
        prepare()
        return make_plan(layers, trust_code=trust_code)

    def watch(config: RunConfig, run_id: str, step: int) -> AbstractContextManager["RunObserver"]:
        from .view.watch import watch_run

        resume = plan().resume
        parent = resume.checkpoint.path if resume and not resume.is_own else None
        return watch_run(config, logs, run_id=run_id, step=step, parent=parent)

    if follow_under_torchrun():
        return 0
    return launch(lambda: RunLocation.of(layers).folder, plan, logs, watch)


class Stopped(Exception):
    """A stop signal has ended a job, or has come between two."""

    def __init__(self, status: int) -> None:
        self.status = status


class Supervisor:
    """Gives each job a process, and passes stop signals on to it.

    When a job ends, all its memory is free, a GPU's too. And nothing that it did to its process reaches the
    next job, which therefore runs the same after a kill as in an unbroken command.
    """

    def __init__(self) -> None:
        self._child: Child | None = None
        self._received: int | None = None
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        # Under nohup, a hang-up must stay ignored.
        for number in (*STOP_SIGNALS, signal.SIGTSTP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                self._previous[number] = signal.signal(number, self._pass_on)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def run(self, job: Callable[..., int], **arguments: Any) -> None:
        """Call `job(logs, **arguments)`, which returns an exit status. Raises unless that is 0."""
        if self._received is not None:
            raise Stopped(128 + self._received)
        self._child = child = Child(
            f"{__name__}:_work",
            {"job": f"{job.__module__}:{job.__name__}", "arguments": arguments, "import_path": sys.path},
            takes_signals=True,
            on_output=None if sys.stdout is sys.__stdout__ else lambda line: print(line, end="", flush=True),
        )
        try:
            if self._received is not None:
                child.process.send_signal(self._received)
            child.wait(None)
        except BaseException:
            child.stop()
            raise
        child.release()
        self._child = None
        if child.error is not None:
            raise child.error
        if status := child.process.returncode or child.result:
            number = -status if status < 0 else status - 128
            if number in STOP_SIGNALS:
                raise Stopped(128 + number)
            raise RunError(f"Its process {child.ending}.")

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        # The job has a session of its own, so the terminal's signals do not reach it.
        send = self._child.process.send_signal if self._child else lambda number: None
        if number == signal.SIGTSTP:
            send(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            send(signal.SIGCONT)
        else:
            self._received = number
            send(number)


def _work(job: str, arguments: dict[str, Any], import_path: list[str]) -> int:
    """The job's side."""
    from . import prepare_process, survive_closed_pipes

    sys.path += [entry for entry in import_path if entry not in sys.path]
    # Until a run has something to save, Ctrl-C ends it without a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    prepare_process()
    module, _, name = job.partition(":")
    try:
        with capture_logs() as logs:
            return int(getattr(importlib.import_module(module), name)(logs, **arguments))
    except OSError as error:
        raise RunError(str(error)) from error
    finally:
        survive_closed_pipes()
