"""The observer of a run: it passes what the loop does to the view, the warnings and the trackers."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ...orchestrator.batches.batch import Batch
from ...orchestrator.callbacks import Phase
from ...orchestrator.checkpoint.store import CheckpointStore
from ...run.config import RunConfig
from ..report.branch import copy_parent_history
from ..report.curves import HELD_OUT, Curves
from ..report.run_files import RunFiles
from .advice import Advisor
from .dashboard import Dashboard, Facts, describe_custom
from .disk import DiskWatch
from .logs import Logs
from .summary import summary
from .trackers import Tracker, finish_trackers, start_trackers

logger = logging.getLogger(__name__)

_FINISH_SECONDS = 60.0
_STOP_SECONDS = 10.0
"""Trackers get less time when a run is stopped, since whoever sent the signal is waiting."""


@dataclass
class Watch:
    config: RunConfig
    logs: Logs
    curves: Curves
    dashboard: Dashboard
    advisor: Advisor
    disk: DiskWatch
    trackers: Sequence[Tracker]
    step: int
    _has_noted_the_grader: bool = False

    def on_phase(self, phase: Phase) -> None:
        self.dashboard.on_phase(phase)

    def on_step(self, batch: Batch, metrics: Mapping[str, float]) -> None:
        self.step = batch.step
        self._record(metrics)
        self.dashboard.on_step(batch, metrics)
        logger.info("%s", _step_line(metrics, self.config.max_steps))
        self.advisor.on_step()
        self.disk.check()

    def on_more_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        self._record({"step": step, **metrics})
        self.dashboard.on_more_metrics(metrics)
        logger.info("  %s", describe_custom(metrics))

    def on_eval_progress(self, done: int, total: int) -> None:
        self.dashboard.on_eval_progress(done, total)

    def on_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        # An evaluation inside a step comes again in that step's row.
        if step == self.step:
            self._record({"step": step, **metrics})

    def on_save(self, path: Path) -> None:
        self.dashboard.on_save(path)
        self.disk.on_save(path)
        if self.step < self.config.max_steps:
            self.disk.check()

    def on_finish(self, step: int) -> None:
        self.close(_FINISH_SECONDS)
        logger.info("%s", summary(self.config, self.curves, step))

    def close(self, seconds: float) -> None:
        trackers, self.trackers = self.trackers, []
        if trackers:
            self.logs.show_activity("Sending the last metrics")
            finish_trackers(trackers, seconds)
        self.logs.end_live()

    def _record(self, row: Mapping[str, float]) -> None:
        note = self.curves.grader_note()
        self.curves.add(row)
        if self.curves.grader_note() != note and not self._has_noted_the_grader:
            self._has_noted_the_grader = True
            logger.warning("%s", self.curves.grader_note())
        if HELD_OUT in row:
            self.dashboard.on_evaluation(row)
        for tracker in self.trackers:
            tracker.send(row)


@contextmanager
def watch_run(
    config: RunConfig, logs: Logs, *, run_id: str, step: int, parent: Path | None = None
) -> Iterator[Watch]:
    """Entered once the run folder is as it was at `step`. `parent` is another run's checkpoint of it."""
    if parent is not None:
        copy_parent_history(parent, step, config.output_dir)
    earlier = RunFiles(config.output_dir).metrics()
    curves, facts = Curves(earlier), _facts_so_far(config, earlier, step)
    dashboard = Dashboard(config, curves, facts)
    disk = DiskWatch(config, facts.checkpoint)
    disk.check()
    trackers = start_trackers(config, run_id, step, earlier)
    del earlier  # This frame lasts as long as the run.
    watch = Watch(config, logs, curves, dashboard, Advisor(config, curves), disk, trackers, step)
    logs.show_live(dashboard)
    try:
        yield watch
    finally:
        watch.close(_STOP_SECONDS)


def _step_line(row: Mapping[str, float], max_steps: int) -> str:
    def column(key: str, form: str) -> str:
        return form.format(row[key]) if key in row else ""

    reward, sampled = column("reward/mean", "{:.3f}"), column("reward/sampled_mean", "{:.3f}")
    update = [column("loss", "loss {:+.3f}"), column("grad_norm", "grad {:.2f}"), column("lr", "lr {:.1e}")]
    columns = [
        f"Step {row['step']:>{len(str(max_steps))}}/{max_steps}",
        reward and f"reward {reward}",
        f"sampled {sampled}" if sampled not in ("", reward) else "",
        column("teacher_kl", "teacher KL {:.3f}"),
        column("pairs/accuracy", "accuracy {:.2f}"),
        *([f"skipped ({_skip_reason(row)})"] if row.get("skipped") else update),
        column("time/step", "{:.1f} s"),
        describe_custom(row),
    ]
    return "  ".join(filter(None, columns))


def _skip_reason(row: Mapping[str, float]) -> str:
    if row.get("tokens/trained"):
        return "not finite"
    return "no signal" if row.get("tokens/trainable") else "no tokens to train on"


def _facts_so_far(config: RunConfig, rows: Sequence[Mapping[str, float]], step: int) -> Facts:
    store = CheckpointStore(config.output_dir / "checkpoints")
    return Facts(
        step,
        row=rows[-1] if rows else {},
        evaluation=next((row for row in reversed(rows) if HELD_OUT in row), {}),
        checkpoint=store.path(step) if step in store.steps() else None,
    )
