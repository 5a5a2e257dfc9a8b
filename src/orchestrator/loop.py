"""The one loop: load, step, save. Step n trains batch n while version n - 1 samples batch n + async_level."""

import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from ..core.errors import RunError, UserError
from .batches.batch import Batch
from .callbacks import Observer, RunControl, is_over
from .checkpoint.manager import CheckpointManager, SaveFailed
from .checkpoint.manifest import Summary
from .grace import Grace, Interrupted
from .learner import Learner, TrainerBroken
from .prefetch import Prefetcher
from .progress import Progress
from .reporting import Reporter

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Orchestrator:
    control: RunControl
    progress: Progress
    batches: Prefetcher
    learner: Learner
    reporter: Reporter
    checkpoints: CheckpointManager
    grace: Grace
    inexact_reason: Callable[[], str | None]
    """Why device, server or schedule would not give the same bits twice."""
    save_model: Callable[[], Awaitable[None]]

    async def run(self, observer: Observer) -> None:
        """Train to the end. An interrupted or failed run saves its latest trained step before it raises."""
        self.checkpoints.on_commit = self.reporter.on_save
        self.reporter.on_run_start(observer)
        try:
            await self._train()
        except (SaveFailed, TrainerBroken):
            raise
        except Exception as error:
            await self._rescue(error)
            raise
        finally:
            await self.checkpoints.wait()
            self.reporter.on_run_end()

    async def _train(self) -> None:
        if await self.reporter.catch_up():
            self.checkpoints.amend(self._summary())
        while not is_over(self.control):
            if self.grace.has_begun:
                raise Interrupted
            started = time.perf_counter()
            self.reporter.on_phase("sampling")
            batch = await self.batches.load()
            await self._step(batch, started)
            if not is_over(self.control):
                await self._save_if_due()
        await self._finish()

    async def _step(self, batch: Batch, started: float) -> None:
        training = await self.learner.start_step(batch)
        self.reporter.on_phase("sampling and training")
        sampling_failure = await self.batches.prefetch()
        sampling_seconds = time.perf_counter() - started
        self.reporter.on_phase("training")
        trained = await self.learner.finish_step(training)
        if trained is None:
            raise sampling_failure or Interrupted
        # The weights have moved, so the step counts, whatever else has failed.
        self.progress.advance(self.batches.take())
        self.control.step = batch.step
        times = {"time/sample": sampling_seconds, "time/step": time.perf_counter() - started}
        await self.reporter.on_step(batch, {**trained, **times}, may_evaluate=sampling_failure is None)
        if sampling_failure is not None:
            raise sampling_failure

    async def _save_if_due(self) -> None:
        summary = self._summary()
        await self.checkpoints.poll()
        if self.checkpoints.is_due(summary) or self.control.save_requested:
            await self._save(summary)

    async def _save(self, summary: Summary) -> None:
        await self.checkpoints.wait()
        self.control.save_requested = False
        self.checkpoints.save(summary)

    async def _finish(self) -> None:
        if await self.reporter.conclude():
            self.checkpoints.amend(self._summary())
        self.reporter.on_phase("saving")
        # The model first: a last checkpoint then shows that the whole run is done.
        await self.save_model()
        if self.checkpoints.is_on or self.control.save_requested:
            await self._save(self._summary())

    async def _rescue(self, error: Exception) -> None:
        if self.progress.step == 0 and isinstance(error, UserError):
            return
        summary = self._summary()
        # Anything else may have struck a part in the middle of a change.
        if not isinstance(error, Interrupted | RunError):
            summary = summary.model_copy(update={"exact": False})
        try:
            await self._save(summary)
            await self.checkpoints.wait()
        except RunError as failure:
            if isinstance(error, Interrupted):
                raise
            # The first failure is the one that ends the run.
            logger.error("%s", failure)

    def _summary(self) -> Summary:
        is_exact = self.inexact_reason() is None and self.batches.is_full
        return Summary(step=self.progress.step, exact=is_exact, eval_reward=self.progress.present_reward)
