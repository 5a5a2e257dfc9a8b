"""Callbacks with which tests watch and steer a run."""

import json
import os
import time
from pathlib import Path

from rl import Callback


class StopAt(Callback):
    def __init__(self, step=None):
        self.step = step

    def on_step_end(self, run, metrics):
        if run.step == self.step:
            run.request_stop()


class SaveAt(StopAt):
    def on_step_end(self, run, metrics):
        if run.step == self.step:
            run.request_save()


class FailAt(StopAt):
    def on_step_end(self, run, metrics):
        if run.step == self.step:
            raise ValueError("the callback broke")


class SignalAt(Callback):
    """Signals its own process, so the signal lands at a known step."""

    def __init__(self, step=None, signal=0):
        self.step, self.signal = step, signal

    def on_step_end(self, run, metrics):
        if run.step == self.step:
            os.kill(os.getpid(), self.signal)


class PauseAt(Callback):
    """Leaves the file `paused` in the run's folder, and waits until the test has removed it."""

    def __init__(self, steps=()):
        self.steps = steps

    def on_step_end(self, run, metrics):
        if run.step in self.steps:
            marker = Path(run.output_dir) / "paused"
            marker.write_text(str(run.step))
            deadline = time.monotonic() + 120
            while marker.exists() and time.monotonic() < deadline:
                time.sleep(0.01)


class Tally(Callback):
    """State that only the checkpoint can carry over."""

    def __init__(self):
        self.steps = []

    def on_step_end(self, run, metrics):
        self.steps.append([run.step, metrics["loss"]])

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Diary(Callback):
    """Writes each call to `diary.jsonl`."""

    def note(self, run, *words):
        with (Path(run.output_dir) / "diary.jsonl").open("a") as file:
            file.write(json.dumps(words) + "\n")

    def on_run_start(self, run):
        self.note(run, "start", run.step)

    def on_evaluation(self, run, metrics):
        self.note(run, "evaluation", run.step)

    def on_step_end(self, run, metrics):
        self.note(run, "step", run.step)

    def on_save(self, run, path):
        self.note(run, "save", path.name, (path / "manifest.json").exists())

    def on_run_end(self, run):
        self.note(run, "end", run.step)


class Gauge(Callback):
    """Logs a sum that only the checkpoint can carry over, and a metric of each evaluation."""

    total = 0

    def on_step_end(self, run, metrics):
        self.total += run.step
        run.log_metric("total", self.total)
        run.log_metric("undefined", float("nan"))

    def on_evaluation(self, run, metrics):
        run.log_metric("doubled", 2 * metrics["eval/reward/mean"])

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class LogAtStart(Callback):
    def on_run_start(self, run):
        run.log_metric("early", 1)
