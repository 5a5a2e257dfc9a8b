"""The one loop: load, step, save. Step n trains batch n while version n - 1 samples batch n + async_level."""

import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from ..core.errors import RunError, UserError
from ..trainer.errors import Diverged
from .batches.batch import Batch
from .callbacks import Observer, RunControl, is_over
from .checkpoint.manager import CheckpointManager, SaveFailed
from .checkpoint.manifest import Summary
from .grace import Grace, Interrupted
from .learner import Learner, TrainerBroken
from .prefetch import Prefetcher
from .progress import RECENT_STEPS, Progress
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
    """Why device, server, grader or schedule would not give the same bits twice."""
    save_model: Callable[[], Awaitable[None]]

    async def run(self, observer: Observer) -> None:
        """Train to the end. An interrupted or failed run saves its latest trained step before it raises."""
        self.checkpoints.on_commit = self.reporter.on_save
        self.checkpoints.mark_sound(self.progress.sound_step)
        self.reporter.on_run_start(observer)
        try:
            await self._train()
        except (SaveFailed, TrainerBroken, Diverged):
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
        await self.grace.allow(self.learner.make_room(batch))
        training = self.learner.start_step(batch)
        self.reporter.on_phase("sampling and training")
        sampling_failure = await self.batches.prefetch()
        sampling_seconds = time.perf_counter() - started
        self.reporter.on_phase("training")
        trained = await self.learner.finish_step(training)
        if trained is None:
            raise sampling_failure or Interrupted
        # The weights have moved, so the step counts, whatever else has failed.
        self.progress.advance(self.batches.take(), trained)
        self.checkpoints.mark_sound(self.progress.sound_step)
        self.control.step = batch.step
        times = {"time/sample": sampling_seconds, "time/step": time.perf_counter() - started}
        await self.reporter.on_step(batch, {**trained, **times}, may_evaluate=sampling_failure is None)
        if trained.get("skipped/non_finite"):
            self._stop_if_diverged(RECENT_STEPS)
        if sampling_failure is not None:
            raise sampling_failure

    def _stop_if_diverged(self, recent: int) -> None:
        if (skipped := len(self.progress.non_finite_steps)) > recent / 2:
            raise Diverged(
                f"{skipped} of the last {min(recent, self.progress.step)} steps were skipped, as their loss "
                "or gradient was not finite. Lower --trainer.optim.lr, or look for extreme rewards."
            )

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
        self._stop_if_diverged(min(self.progress.step, RECENT_STEPS))
        if await self.reporter.conclude():
            self.checkpoints.amend(self._summary())
        self.reporter.on_phase("saving")
        # The model first: a last checkpoint then shows that the whole run is done.
        await self.save_model()
        if self.progress.step not in self.progress.non_finite_steps:
            # No later step will tell.
            self.checkpoints.mark_sound(self.progress.step)
        if self.checkpoints.is_on or self.control.save_requested:
            await self._save(self._summary())

    async def _rescue(self, error: Exception) -> None:
        if self.progress.step == 0 and isinstance(error, UserError):
            return
        is_orderly = isinstance(error, Interrupted | RunError)
        try:
            await self._save(self._summary(None if is_orderly else "an error may have struck in mid-change"))
            await self.checkpoints.wait()
        except RunError as failure:
            if isinstance(error, Interrupted):
                raise
            # The first failure is the one that ends the run.
            logger.error("%s", failure)

    def _summary(self, inexact_reason: str | None = None) -> Summary:
        progress, reason = self.progress, inexact_reason or self.inexact_reason()
        if not self.batches.is_full:
            reason = reason or "it was saved before the batches ahead were sampled"
        reason = reason or progress.timing_failure
        return Summary(
            step=progress.step,
            exact=reason is None,
            inexact_reason=reason,
            eval_reward=progress.present_reward,
            grader=None if progress.present_reward is None else progress.eval_grader,
        )
