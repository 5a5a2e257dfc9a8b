"""Builds a run's parts, hands each its collaborators, and restores them. Only `.scratch/` is written."""

import logging
import uuid
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from ..buffers.base import Buffer
from ..buffers.factory import build_buffer
from ..core.disk import writing
from ..core.errors import RunError, UserError
from ..core.records import Origin
from ..core.stateful import Stateful
from ..model.devices import pick_device
from ..model.files.source import ModelSource, with_weights
from ..model.tokenizer import ChatTokenizer, load_tokenizer
from ..orchestrator.batches.batch import BatchSource
from ..orchestrator.batches.offline import OfflineSource
from ..orchestrator.batches.pairs import PairSource, has_pairs
from ..orchestrator.batches.queue import BatchQueue
from ..orchestrator.batches.stream import BatchStream
from ..orchestrator.callbacks import Callbacks, RunControl
from ..orchestrator.checkpoint.manager import CheckpointManager
from ..orchestrator.checkpoint.problems import HELD_OUT, HeldOutPart
from ..orchestrator.clients.check import PROMPT, ServerCheck
from ..orchestrator.clients.client import InferenceClient, ServerInfo
from ..orchestrator.clients.teacher import ServerTeacher
from ..orchestrator.environments.task import Task, inexact_grading, load_task
from ..orchestrator.evaluation import Evaluator, require_held_out
from ..orchestrator.grace import Grace
from ..orchestrator.learner import Learner, Sharing
from ..orchestrator.loop import Orchestrator
from ..orchestrator.prefetch import Prefetcher
from ..orchestrator.progress import Progress
from ..orchestrator.reporting import Reporter
from ..orchestrator.rollouts.checks import refuse_unembedded_tokens
from ..orchestrator.rollouts.sampler import RoutedSampler
from ..trainer.trainer import Trainer
from .checks import check_servers
from .config import RunConfig
from .cores import Threads
from .display import Display
from .folder import RunFolder
from .lineage import write_model_card
from .ranks import Ranks
from .resume.plan import LaunchPlan
from .resume.problems import saved_problems
from .resume.record import PART, LaunchPart, LaunchRecord
from .serving import Serving, vllm_shares_gpus
from .teacher import Teaching, open_teacher

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Servers:
    client: InferenceClient
    sampler: RoutedSampler
    teacher: ServerTeacher | None
    inexact_reason: str | None


@dataclass(frozen=True)
class Builder:
    plan: LaunchPlan
    settled: RunConfig
    """The plan's config, with the launch's choices in it."""
    folder: RunFolder
    source: ModelSource
    threads: Threads
    serving: Serving | None
    ranks: Ranks
    display: Display
    cleanup: AsyncExitStack = field(default_factory=AsyncExitStack)

    async def build(self, record: LaunchRecord) -> Orchestrator:
        config, settings = self.plan.config, self.plan.config.orchestrator
        callbacks = Callbacks(settings.callbacks, record.grader)
        # Before the model loads, so that a mistake in the data shows at once.
        task, tokenizer, data = await self.load_data(record)
        teaching = await open_teacher(self.plan, tokenizer, self.cleanup)
        if self._takes_turns:
            # Each would load on all the cores, and their threads would spin on each other's.
            sampling, trainer = await self._sampling(task, tokenizer, teaching), self.trainer()
        else:
            trainer, sampling = self.trainer(), await self._sampling(task, tokenizer, teaching)
        with writing(self.folder.scratch):
            trainer.use_scratch(self.folder.scratch)

        def inexact_reason() -> str | None:
            of_sampling = sampling.inexact_reason if sampling else None
            return self.inexact_reason(task, of_sampling, trainer.inexact_reason)

        evaluator = self._evaluator(task, sampling)
        source, source_parts = self._batch_source(data, sampling, record.grader)
        progress = Progress()
        if sampling is not None:
            sampling.sampler.on_failure, sampling.sampler.on_race = progress.note_failure, progress.note_race
        launch = LaunchPart(config, record, progress)
        own_parts: dict[str, Stateful] = {
            "progress": progress,
            "callbacks": callbacks,
            "log": self.folder.log,
        }
        if task and evaluator:
            own_parts[HELD_OUT] = HeldOutPart(task.held_out_rows)
        parts = {**trainer.parts(), **source_parts, **own_parts, PART: launch}
        manager = CheckpointManager(self.folder.store, parts, config.ckpt)
        self.cleanup.callback(manager.close)
        self._restore(manager, source, progress)
        self._introduce(data.describe(), inexact_reason())
        learner = await self._learner(trainer, sampling, tokenizer, progress.step)
        control = RunControl(max_steps=config.max_steps, output_dir=config.output_dir)
        control.step = progress.step
        grace = Grace(self.plan.ckpt.grace, on_expiry=learner.cancel_step)
        batches = Prefetcher(
            source=source,
            learner=learner,
            progress=progress,
            grace=grace,
            origin=Origin(record.run_id, tokenizer.fingerprint),
            # A stream runs ahead by itself, and makes each batch as its step begins.
            async_level=0 if config.is_streaming else config.batches_ahead,
            max_steps=config.max_steps,
            is_extensible=manager.is_on,
        )
        reporter = Reporter(
            control=control,
            progress=progress,
            log=self.folder.log,
            callbacks=callbacks,
            evaluator=evaluator,
            eval_interval=settings.eval.interval if settings.eval else None,
            grader=record.grader,
            publish=batches.publish,
            grace=grace,
        )
        return Orchestrator(
            control=control,
            progress=progress,
            batches=batches,
            learner=learner,
            reporter=reporter,
            checkpoints=manager,
            grace=grace,
            inexact_reason=inexact_reason,
            save_model=lambda: learner.save_model(
                self.folder.model, partial(write_model_card, stages=launch.lineage())
            ),
        )

    async def load_data(
        self, record: LaunchRecord
    ) -> tuple[Task | None, ChatTokenizer, Buffer | OfflineSource]:
        """What a checkpoint holds is still to be restored."""
        config, task = self.plan.config, self._task(record)
        tokenizer = load_tokenizer(self.source.path, config.model.chat_template_kwargs, record.date)
        if task:
            refuse_unembedded_tokens(tokenizer, task.train, task.held_out)
        if config.is_offline:
            return task, tokenizer, await self._offline(task, tokenizer)
        return task, tokenizer, self._buffer(task, Origin(record.run_id, tokenizer.fingerprint))

    def _task(self, record: LaunchRecord) -> Task | None:
        """None if the checkpoint holds the examples, and nothing is sampled."""
        settings = self.plan.config.orchestrator
        if self.plan.restores_data and not self.plan.config.needs_server:
            return None
        self.display.show_activity("Loading the problems")
        holdout = settings.eval.holdout if settings.eval else None
        task = load_task(settings.environment, holdout=holdout, saved=saved_problems(self.plan, record))
        self.cleanup.callback(task.close)
        if settings.eval:
            require_held_out(settings.eval, task)
        return task

    def trainer(self) -> Trainer:
        self.display.show_activity("Loading the model")
        torch.set_num_threads(self.threads.trainer)
        source = self.plan.teacher if self.settled.trainer.teacher else None
        teacher = source and with_weights(source)
        return self.ranks.trainer(
            self.settled, self.source, self.threads.trainer, self.folder.scratch, teacher
        )

    async def _sampling(
        self, task: Task | None, tokenizer: ChatTokenizer, teaching: Teaching
    ) -> _Servers | None:
        if self.serving is None or task is None:
            return None
        client = self.serving.client()
        self.cleanup.push_async_callback(client.close)
        self.display.show_activity("Waiting for the server")
        served = await self.serving.connect(client)
        check_servers(self.plan.config, self.source, [replica.card for replica in client.replicas])
        timeout = self.plan.config.orchestrator.environment_timeout
        sampler = RoutedSampler(
            task, client, tokenizer, seq_len=self._seq_len(served, teaching.longest_rollout), timeout=timeout
        )
        return _Servers(client, sampler, teaching.server, served.inexact_reason or teaching.inexact_reason)

    def _evaluator(self, task: Task | None, sampling: _Servers | None) -> Evaluator | None:
        settings = self.plan.config.orchestrator
        if settings.eval is None or sampling is None or task is None:
            return None
        seed, max_tokens, stop = self.plan.config.seed, settings.sampling.max_tokens, settings.sampling.stop
        return Evaluator(settings.eval, task, sampling.sampler, seed=seed, max_tokens=max_tokens, stop=stop)

    async def _learner(
        self, trainer: Trainer, sampling: _Servers | None, tokenizer: ChatTokenizer, step: int
    ) -> Learner:
        client, timeout = sampling.client if sampling else None, self.plan.config.orchestrator.step_timeout
        learner = Learner(
            trainer,
            client,
            self.folder.scratch,
            threads=self.threads.trainer,
            timeout=timeout,
            sharing=Sharing(
                host=bool(self.serving and self.serving.processes),
                cores=self._takes_turns,
                gpu=vllm_shares_gpus(self.plan.config),
            ),
            streams=self.plan.config.is_streaming,
            teacher=sampling.teacher if sampling else None,
        )
        self.cleanup.callback(learner.close)
        if client is not None:
            await learner.publish(step)
            await self._check_servers(client, learner, tokenizer)
        return learner

    @property
    def _takes_turns(self) -> bool:
        """Whether the trainer and the server use the same cores and memory, one after the other."""
        config = self.plan.config
        overlaps = config.is_streaming or config.batches_ahead > 0
        return (
            config.has_embedded_server and not overlaps and pick_device(config.trainer.device).type == "cpu"
        )

    def _buffer(self, task: Task | None, origin: Origin) -> Buffer:
        assert task is not None
        config, settings = self.plan.config, self.plan.config.orchestrator
        if config.method.from_data and has_pairs(task.train.dataset.column_names):
            logger.warning(
                "With a reward, the pairs come from the model's own rollouts, and not from the data's chosen "
                "and rejected. To train on those, give no --reward, or give --orchestrator.offline.data."
            )
        # Rollouts that a skipped buffer stored in its dataset may have been trained since, so none is ours.
        owner = Origin(uuid.uuid4().hex, origin.tokenizer) if self.plan.ckpt.skip_buffer else origin
        problems = replace(task.train, keeps_scores=settings.keep_scores, is_graded=settings.has_reward)
        options = config.settled_buffer
        return build_buffer(
            options, problems, seed=config.seed, origin=None if self.plan.restores_data else owner
        )

    async def _offline(self, task: Task | None, tokenizer: ChatTokenizer) -> OfflineSource:
        config = self.plan.config
        kind = PairSource if config.method.source == "pairs" else OfflineSource
        source = kind(config.orchestrator, uses_rewards=config.method.source != "examples", seed=config.seed)
        if task and not self.plan.restores_data:
            await source.fill(task, tokenizer)
        return source

    def _batch_source(
        self, data: Buffer | OfflineSource, sampling: _Servers | None, grader: int | None
    ) -> tuple[BatchSource, dict[str, Stateful]]:
        if isinstance(data, OfflineSource):
            return data, data.parts()
        assert sampling is not None
        config = self.plan.config
        kind = partial(BatchStream, last_step=config.max_steps) if config.is_streaming else BatchQueue
        queue = kind(
            config.orchestrator,
            data,
            sampling.sampler,
            seed=config.seed,
            async_level=config.async_level,
            advantage=config.advantage,
            grader=grader,
        )
        if isinstance(queue, BatchStream):
            self.cleanup.push_async_callback(queue.close)
        return queue, {"buffer": data, "queue": queue}

    async def _check_servers(
        self, client: InferenceClient, learner: Learner, tokenizer: ChatTokenizer
    ) -> None:
        settings = self.plan.config.orchestrator
        try:
            await client.confirm_weights()
        except RunError as error:
            raise (UserError(str(error)) if settings.client.base_url else error) from None
        temperature, max_gap = settings.sampling.temperature, settings.client.max_logprob_gap
        check = ServerCheck(client.replicas, tokenizer.encode(PROMPT), temperature, learner.rescore, max_gap)
        await check.run()
        learner.after_publishing = check.after_update

    def _seq_len(self, served: ServerInfo, of_teacher: int | None) -> int:
        seq_len = self.plan.config.orchestrator.seq_len
        for who, limit in (("server", served.max_model_len), ("teacher", of_teacher)):
            if limit is not None and limit < seq_len:
                logger.warning(
                    "seq_len is %d, but the %s takes %d tokens, so that is the limit.", seq_len, who, limit
                )
                seq_len = limit
        return seq_len

    def _restore(self, manager: CheckpointManager, source: BatchSource, progress: Progress) -> None:
        if self.plan.resume is None:
            return
        ckpt = self.plan.ckpt
        data = source.parts() if isinstance(source, OfflineSource) else ["buffer"]
        skips = {**dict.fromkeys(data, ckpt.skip_buffer), "optimizer": ckpt.skip_optimizer}
        manager.load(self.plan.resume.checkpoint, skip=[name for name, skipped in skips.items() if skipped])
        if ckpt.skip_optimizer:
            logger.warning("Starting a new optimizer.")
        if ckpt.skip_buffer and isinstance(source, BatchQueue):
            unsettled = source.draws - progress.groups_settled
            source.clear()
            progress.drop(unsettled, "skip_buffer")
            logger.warning(
                "Starting a new buffer, and dropping %d groups that were queued or held.", unsettled
            )

    def inexact_reason(
        self, task: Task | None, of_sampling: str | None, of_training: str | None
    ) -> str | None:
        if self.plan.config.is_streaming:
            return "streaming batches take whichever groups finish first"
        config, of_task = self.plan.config, None
        if config.needs_server and task:
            of_task = inexact_grading(config.orchestrator.environment) or task.inexact_reason
        return of_task or of_sampling or of_training

    def _introduce(self, data: str, inexact_reason: str | None) -> None:
        config = self.plan.config
        logger.info("Training %s to step %d, in %s.", config.model.name, config.max_steps, config.output_dir)
        logger.info("%s", data)
        if inexact_reason:
            logger.warning("A resume will lose no draw, but will not be bit for bit: %s.", inexact_reason)
