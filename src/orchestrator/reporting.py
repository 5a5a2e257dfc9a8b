"""What follows a step: its evaluation, its row in the log, the view and the callbacks."""

import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from textwrap import indent

from ..core.errors import RunError, WriteFailed
from ..core.records import Origin
from .batches.batch import Batch
from .batches.run_log import RunLog
from .callbacks import Callbacks, Observer, Phase, RunControl, is_over
from .evaluation import Evaluator
from .grace import Grace
from .progress import Progress

logger = logging.getLogger(__name__)

Metrics = dict[str, float]


@dataclass(kw_only=True)
class Reporter:
    control: RunControl
    progress: Progress
    log: RunLog
    callbacks: Callbacks
    evaluator: Evaluator | None
    eval_interval: int | None
    grader: int | None
    publish: Callable[[], Awaitable[Origin]]
    grace: Grace
    _observer: Observer = field(init=False)

    def on_run_start(self, observer: Observer) -> None:
        self._observer = observer
        self.callbacks.call("on_run_start", self.control)

    def on_phase(self, phase: Phase) -> None:
        self._observer.on_phase(phase)

    def on_save(self, path: Path) -> None:
        self._observer.on_save(path)
        self.callbacks.call("on_save", self.control, path)

    def on_run_end(self) -> None:
        self.callbacks.call("on_run_end", self.control)

    async def on_step(self, batch: Batch, trained: Metrics, *, may_evaluate: bool) -> None:
        """The step is logged even if its evaluation fails. Its callbacks then wait for `catch_up`."""
        row = {"step": batch.step, **batch.metrics, **trained}
        self.progress.unreported_row = row
        try:
            if may_evaluate and self._evaluation_is_due():
                row |= await self._evaluate()
        finally:
            self.log.write_step(batch, row)
            self._observer.on_step(batch, row)
        if not self._evaluation_is_due():
            self._call_back()

    async def catch_up(self) -> bool:
        """Do what a stop cut short, or step 0's evaluation. Says whether that took an evaluation."""
        self.log.write_unwritten()
        is_wanted = self.progress.unreported_row is not None or not is_over(self.control)
        return await self._complete_step(evaluate=is_wanted and self._evaluation_is_due())

    async def conclude(self) -> bool:
        """The last step is evaluated whatever the interval. Says whether it had not been."""
        is_missing = self.evaluator is not None and self.progress.evaluated_step != self.progress.step
        return await self._complete_step(evaluate=is_missing)

    async def _complete_step(self, *, evaluate: bool) -> bool:
        if evaluation := await self._evaluate() if evaluate else {}:
            if self.progress.unreported_row is not None:
                self.progress.unreported_row |= evaluation
            self.log.amend_step(self.progress.step, evaluation)
        self._call_back()
        return bool(evaluation)

    def _call_back(self) -> None:
        row, self.progress.unreported_row = self.progress.unreported_row, None
        if row is not None and (added := self.callbacks.call_with_metrics("on_step_end", self.control, row)):
            self.log.amend_step(self.progress.step, added)
            self._observer.on_more_metrics(self.progress.step, added)

    async def _evaluate(self) -> Metrics:
        """Empty if the last evaluation fails, which does not fail the run."""
        try:
            return await self._measure()
        except RunError as error:
            if isinstance(error, WriteFailed) or not is_over(self.control):
                raise
            logger.warning("The last evaluation failed. %s", error)
            return {}

    async def _measure(self) -> Metrics:
        assert self.evaluator is not None
        step, started = self.progress.step, time.perf_counter()
        self.on_phase("evaluating")
        origin, done, total = await self.publish(), count(1), len(self.evaluator.problems)
        evaluation = await self.grace.allow(
            self.evaluator.evaluate(
                origin,
                self.log.eval_samples_path(step),
                on_group=lambda _: self._observer.on_eval_progress(next(done), total),
            )
        )
        self.progress.evaluated_step, self.progress.eval_reward = step, evaluation.reward
        self.progress.eval_grader = self.grader
        metrics = evaluation.metrics | ({"grader": self.grader} if self.grader else {})
        logger.info("Evaluation at step %d:\n%s", step, indent(evaluation.summary(), "  "))
        metrics |= self.callbacks.call_with_metrics("on_evaluation", self.control, evaluation.metrics)
        self._observer.on_evaluation(step, metrics)
        return {**metrics, "time/eval": time.perf_counter() - started}

    def _evaluation_is_due(self) -> bool:
        step = self.progress.step
        is_scheduled = bool(self.eval_interval and step % self.eval_interval == 0)
        return is_scheduled and self.progress.evaluated_step != step
