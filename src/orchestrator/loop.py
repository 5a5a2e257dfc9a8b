"""The one loop. Step n trains batch n while version n - 1 samples batch n + async_level."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from textwrap import indent
from typing import Any, TypeVar

from ..core.errors import RunError, UserError
from ..core.records import Origin
from .batches.batch import BatchSource
from .batches.run_log import RunLog
from .callbacks import Callbacks, Observer, RunControl
from .checkpoint.manager import SaveFailed
from .checkpoint.manifest import Summary
from .evaluation import Evaluator
from .learner import Learner, TrainerBroken
from .progress import Progress
from .saver import Saver

logger = logging.getLogger(__name__)

Metrics = dict[str, float]

T = TypeVar("T")


class Interrupted(Exception):
    """The run was told to stop, and has reached a point where it can."""


class Grace:
    def __init__(self, seconds: float, on_expiry: Callable[[], None]) -> None:
        self._seconds = seconds
        self._on_expiry = on_expiry
        self._expired = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self.has_begun = False

    def begin(self) -> None:
        """Safe in a signal handler. The flag is set at once, so that no further step starts."""
        self.has_begun = True
        self._loop.call_soon_threadsafe(self._loop.call_later, self._seconds, self._expire)

    async def allow(self, work: Coroutine[Any, Any, T]) -> T:
        """The result of `work`. If the grace runs out first, cancels it and raises `Interrupted`."""
        task = asyncio.create_task(work)
        expiry = asyncio.create_task(self._expired.wait())
        try:
            await asyncio.wait([task, expiry], return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                return task.result()
            raise Interrupted
        finally:
            task.cancel()
            expiry.cancel()

    def _expire(self) -> None:
        self._expired.set()
        self._on_expiry()


@dataclass(kw_only=True)
class Orchestrator:
    max_steps: int
    async_level: int
    eval_interval: int | None
    is_repeatable: Callable[[], bool]
    """Whether device, server and schedule give the same bits twice."""
    origin: Origin
    progress: Progress
    source: BatchSource
    learner: Learner
    evaluator: Evaluator | None
    callbacks: Callbacks
    control: RunControl
    saver: Saver
    grace: Grace
    log: RunLog
    save_model: Callable[[], Awaitable[None]]
    _observer: Observer = field(init=False)
    _may_sample_past_the_end: bool = field(default=True, init=False)

    async def run(self, observer: Observer) -> None:
        """Train to the end. An interrupted or failed run saves its latest trained step before it raises."""
        self._observer = observer
        self.saver.listeners += [observer.on_save, partial(self.callbacks.call, "on_save", self.control)]
        self.control.step = self.progress.step
        self.callbacks.call("on_run_start", self.control)
        try:
            await self._train()
        except (SaveFailed, TrainerBroken):
            raise
        except Exception as error:
            await self._rescue(error)
            raise
        finally:
            await self.saver.settle()
            self.callbacks.call("on_run_end", self.control)

    async def _train(self) -> None:
        await self._catch_up()
        while not self._is_over():
            if self.grace.has_begun:
                raise Interrupted
            await self._step(self.progress.step + 1)
            if not self._is_over():
                await self.saver.save_if_due(self._summary())
        await self._finish()

    async def _catch_up(self) -> None:
        """The evaluation of step 0, or one that a stop cut short, and the callbacks that waited for it."""
        row, evaluation = self.progress.unreported_row, {}
        if self._evaluation_is_due() and (row is not None or not self._is_over()):
            with self._tolerate_at_the_end():
                evaluation = await self._evaluate()
                self.log.amend_step(self.progress.step, evaluation)
                self.saver.note_reward(self._summary())
        if row is not None:
            self.progress.unreported_row = None
            self.callbacks.call("on_step_end", self.control, {**row, **evaluation})

    async def _step(self, step: int) -> None:
        started = time.perf_counter()
        self._observer.on_phase("sampling")
        await self._sample_through(step)
        # Before training starts, since that changes the weights.
        if self._next_batch <= self._horizon(step):
            with self._tolerate_past_the_end():
                await self._publish()
        await self.learner.make_room(self.source.batches[0])
        training = self.learner.start_step(self.source.batches[0])
        sampled = False
        try:
            self._observer.on_phase("sampling and training")
            with self._tolerate_past_the_end():
                await self._sample_through(self._horizon(step))
            sampled = True
        finally:
            sampling_seconds = time.perf_counter() - started
            self._observer.on_phase("training")
            # Saving never depends on sampling: a step that was trained counts, whatever else failed.
            metrics = await self.learner.finish_step(training)
            if metrics is not None:
                metrics |= {"time/sample": sampling_seconds, "time/step": time.perf_counter() - started}
                await self._close_step(metrics, evaluate=sampled)
        if metrics is None:
            raise Interrupted

    async def _close_step(self, trained: Metrics, *, evaluate: bool) -> None:
        batch = self.source.take()
        self.progress.advance(batch)
        self.control.step = batch.step
        metrics = {"step": batch.step, **batch.metrics, **trained}
        try:
            if evaluate and self._evaluation_is_due():
                with self._tolerate_at_the_end():
                    metrics |= await self._evaluate()
        finally:
            self.log.write_step(batch, metrics)
            self._observer.on_step(batch, metrics)
            if self._evaluation_is_due():
                self.progress.unreported_row = metrics
            else:
                self.callbacks.call("on_step_end", self.control, dict(metrics))

    async def _finish(self) -> None:
        if self.progress.unreported_row is not None:
            await self._catch_up()
        elif self.evaluator is not None and self.progress.evaluated_step != self.progress.step:
            with self._tolerate_at_the_end():
                self.log.amend_step(self.progress.step, await self._evaluate())
        self._observer.on_phase("saving")
        # The model first: a last checkpoint then shows that the whole run is done.
        await self.save_model()
        if self.saver.is_on or self.control.save_requested:
            await self.saver.save(self._summary())

    async def _rescue(self, error: Exception) -> None:
        if self.progress.step == 0 and isinstance(error, UserError):
            return
        summary = self._summary()
        # Anything else may have struck a part in the middle of a change.
        if not isinstance(error, Interrupted | RunError):
            summary = summary.model_copy(update={"exact": False})
        try:
            await self.saver.save(summary)
            await self.saver.settle()
        except RunError as failure:
            if isinstance(error, Interrupted):
                raise
            # The first failure is the one that ends the run.
            logger.error("%s", failure)

    async def _sample_through(self, last: int) -> None:
        while self._next_batch <= last:
            if self.source.samples_the_policy:
                await self._publish()
            await self.grace.allow(self.source.sample_batch(self._next_batch, self._origin))

    async def _publish(self) -> None:
        await self.grace.allow(self.learner.publish(self.progress.step))

    async def _evaluate(self) -> Metrics:
        assert self.evaluator is not None
        step, started = self.progress.step, time.perf_counter()
        self._observer.on_phase("evaluating")
        await self._publish()
        done, total = count(1), len(self.evaluator.problems)
        evaluation = await self.grace.allow(
            self.evaluator.evaluate(
                self._origin,
                self.log.eval_samples_path(step),
                on_group=lambda _: self._observer.on_eval_progress(next(done), total),
            )
        )
        self.progress.evaluated_step, self.progress.eval_reward = step, evaluation.reward
        logger.info("Evaluation at step %d:\n%s", step, indent(evaluation.summary(), "  "))
        self._observer.on_evaluation(step, evaluation.metrics)
        self.callbacks.call("on_evaluation", self.control, dict(evaluation.metrics))
        return {**evaluation.metrics, "time/eval": time.perf_counter() - started}

    @contextmanager
    def _tolerate_past_the_end(self) -> Iterator[None]:
        """Batches past the last step serve only a longer run, so their failure does not fail this one."""
        try:
            yield
        except RunError as error:
            if self._next_batch <= self.max_steps:
                raise
            logger.warning("Sampling ahead for a later resume failed; this run does not need it. %s", error)
            self._may_sample_past_the_end = False

    @contextmanager
    def _tolerate_at_the_end(self) -> Iterator[None]:
        try:
            yield
        except RunError as error:
            if not self._is_over():
                raise
            logger.warning("The last evaluation failed. %s", error)

    def _horizon(self, step: int) -> int:
        """The last batch that must be queued when `step` ends."""
        if self.saver.is_on and self._may_sample_past_the_end:
            return step + self.async_level
        return min(step + self.async_level, self.max_steps)

    def _summary(self) -> Summary:
        step = self.progress.step
        needed = step + self.async_level if self.saver.is_on else self._horizon(step)
        reward = self.progress.eval_reward if self.progress.evaluated_step == step else None
        is_exact = self.is_repeatable() and (step == 0 or self._next_batch > needed)
        return Summary(step=step, exact=is_exact, eval_reward=reward)

    def _is_over(self) -> bool:
        return self.progress.step >= self.max_steps or self.control.stop_reason is not None

    def _evaluation_is_due(self) -> bool:
        step = self.progress.step
        return (
            bool(self.eval_interval and step % self.eval_interval == 0)
            and self.progress.evaluated_step != step
        )

    @property
    def _next_batch(self) -> int:
        return self.progress.step + len(self.source.batches) + 1

    @property
    def _origin(self) -> Origin:
        return replace(self.origin, policy_version=self.progress.step)
