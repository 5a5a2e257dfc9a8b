"""Builds a run's parts, restores them, and runs the loop. The folder is not touched until all are ready."""

import asyncio
import logging
import signal
import uuid
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass
from functools import partial

import torch

from buffers.base import Buffer
from buffers.factory import build_buffer
from orchestrator.batch_queue import BatchQueue
from orchestrator.batch_stream import BatchStream
from orchestrator.callbacks import Callbacks, RunControl
from orchestrator.checkpoint.manager import CheckpointManager
from orchestrator.client import InferenceClient, ServerInfo
from orchestrator.environments.loading import load_task
from orchestrator.environments.task import Task
from orchestrator.evaluation import Evaluator
from orchestrator.grace import Grace, Interrupted
from orchestrator.learner import Learner
from orchestrator.loop import Orchestrator
from orchestrator.observer import Observer
from orchestrator.offline.source import OfflineSource
from orchestrator.progress import Progress
from orchestrator.rollouts import RolloutSampler
from orchestrator.saver import Saver
from orchestrator.servers.check import PROMPT, ServerCheck
from orchestrator.servers.sampler import RoutedSampler
from orchestrator.source import BatchSource
from policy.loading import load_tokenizer
from policy.source import ModelSource
from policy.tokenizer import ChatTokenizer
from rl.lineage import read_lineage, write_model_card
from rl.logs import Logs
from rl.run.algorithm import check_server_kinds
from rl.run.changes import announce, find_changes
from rl.run.cores import Threads
from rl.run.folder import RunFolder
from rl.run.inputs import Inputs
from rl.run.plan import Plan
from rl.run.record import PART, LaunchPart, LaunchRecord, describe_machine, read_sources
from rl.run.serving import Serving
from rl.run.signals import StopSignals
from rl.settings.dump import saved_table, to_toml
from rl.terminal import command_line
from rl.view.watch import watch_run
from rlcore.errors import RunError, UserError
from rlcore.records import Origin
from rlcore.stateful import Stateful
from trainer.trainer import Trainer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Session:
    plan: Plan
    folder: RunFolder
    inputs: Inputs
    source: ModelSource
    threads: Threads
    serving: Serving | None
    signals: StopSignals
    logs: Logs

    def run(self) -> int:
        return asyncio.run(self._run())

    async def _run(self) -> int:
        async with AsyncExitStack() as cleanup:
            record = self._record()
            loop = await self._build(record, cleanup)
            self.signals.arm(partial(self._stop, loop.grace, asyncio.get_running_loop()))
            self._take_folder(record)
            with watch_run(
                self.plan.config, self.logs, run_id=record.run_id, step=loop.progress.step
            ) as watch:
                status = await self._train(loop, watch)
                if status == 0:
                    watch.on_finish(loop.progress.step)
                return status

    async def _build(self, record: LaunchRecord, cleanup: AsyncExitStack) -> Orchestrator:
        config, settings = self.plan.config, self.plan.config.orchestrator
        callbacks = Callbacks(settings.callbacks)
        task = load_task(settings.environment, holdout=settings.eval.holdout if settings.eval else None)
        cleanup.callback(task.close)
        tokenizer = load_tokenizer(self.source.path)
        origin = Origin(record.run_id, tokenizer.fingerprint)
        # Before the model loads, so that a mistake in the data shows at once.
        data = await self._offline(task, tokenizer) if config.is_offline else self._buffer(task, origin)
        torch.set_num_threads(self.threads.trainer)
        trainer = Trainer(
            config.trainer,
            self.source,
            max_steps=config.max_steps,
            seed=config.seed,
            micro_batch_size=settings.micro_batch_size,
            algorithm=config.algorithm,
        )
        client = sampler = served = evaluator = None
        if self.serving is not None:
            client = self.serving.client()
            cleanup.push_async_callback(client.close)
            served = await self.serving.connect(client)
            check_server_kinds(config, [replica.card.kind for replica in client.replicas])
            sampler = RoutedSampler(
                task, client, tokenizer, seq_len=self._seq_len(served), timeout=settings.environment_timeout
            )
        if settings.eval is not None and sampler is not None:
            max_tokens = settings.sampling.max_tokens
            evaluator = Evaluator(settings.eval, task, sampler, seed=config.seed, max_tokens=max_tokens)
        source, source_parts = self._batch_source(data, sampler, cleanup)
        progress = Progress()
        launch = LaunchPart(config, record, progress)
        parts: dict[str, Stateful] = {
            **trainer.parts(),
            "progress": progress,
            **source_parts,
            "callbacks": callbacks,
            "log": self.folder.log,
            PART: launch,
        }
        manager = CheckpointManager(self.folder.store, parts, self.plan.ckpt)
        cleanup.callback(manager.close)
        self._restore(manager, source, progress)
        self._introduce(data.describe(), trainer, served)
        learner = Learner(
            trainer, client, self.folder.scratch, threads=self.threads.trainer, timeout=settings.step_timeout
        )
        cleanup.callback(learner.close)
        if client is not None:
            await learner.publish(progress.step)
            await self._check_servers(client, learner, tokenizer)
        control = RunControl(max_steps=config.max_steps, output_dir=config.output_dir)
        return Orchestrator(
            max_steps=config.max_steps,
            # A stream runs ahead by itself, and makes each batch as its step begins.
            async_level=0 if config.is_streaming else config.batches_ahead,
            eval_interval=settings.eval.interval if settings.eval else None,
            origin=origin,
            progress=progress,
            source=source,
            learner=learner,
            evaluator=evaluator,
            callbacks=callbacks,
            control=control,
            saver=Saver(manager, config.ckpt, control),
            grace=Grace(self.plan.ckpt.grace, on_expiry=learner.cancel_step),
            log=self.folder.log,
            save_model=lambda: learner.save_model(
                self.folder.model, partial(write_model_card, stages=launch.lineage())
            ),
        )

    def _buffer(self, task: Task, origin: Origin) -> Buffer:
        config = self.plan.config
        # Rollouts that a skipped buffer stored in its dataset may have been trained since, so none is ours.
        owner = Origin(uuid.uuid4().hex, origin.tokenizer) if self.plan.ckpt.skip_buffer else origin
        return build_buffer(config.orchestrator.buffer, task.train, seed=config.seed, origin=owner)

    async def _offline(self, task: Task, tokenizer: ChatTokenizer) -> OfflineSource:
        config = self.plan.config
        source = OfflineSource(config.orchestrator, uses_rewards=config.algorithm == "ilql", seed=config.seed)
        if self.plan.resume is None or self.plan.ckpt.skip_buffer:
            await source.fill(task, tokenizer)
        return source

    def _batch_source(
        self, data: Buffer | OfflineSource, sampler: RolloutSampler | None, cleanup: AsyncExitStack
    ) -> tuple[BatchSource, dict[str, Stateful]]:
        if isinstance(data, OfflineSource):
            return data, data.parts()
        assert sampler is not None
        config = self.plan.config
        kind = partial(BatchStream, last_step=config.max_steps) if config.is_streaming else BatchQueue
        queue = kind(
            config.orchestrator,
            data,
            sampler,
            seed=config.seed,
            async_level=config.async_level,
            algorithm=config.algorithm,
        )
        if isinstance(queue, BatchStream):
            cleanup.push_async_callback(queue.close)
        return queue, {"buffer": data, "queue": queue}

    async def _check_servers(
        self, client: InferenceClient, learner: Learner, tokenizer: ChatTokenizer
    ) -> None:
        settings = self.plan.config.orchestrator
        if self.plan.config.algorithm == "ilql" and any(each.card.kind != "rl" for each in client.replicas):
            raise UserError("Only rl's own server steers by ILQL heads, so [eval] cannot use vLLM or SGLang.")
        try:
            await client.confirm_weights()
        except RunError as error:
            raise (UserError(str(error)) if settings.client.base_url else error) from None
        temperature, max_gap = settings.sampling.temperature, settings.client.max_logprob_gap
        check = ServerCheck(client.replicas, tokenizer.encode(PROMPT), temperature, learner.rescore, max_gap)
        await check.run()
        learner.after_publishing = check.after_update

    def _record(self) -> LaunchRecord:
        saved = self.plan.resume.record if self.plan.resume else None
        return LaunchRecord(
            run_id=saved.run_id if saved else uuid.uuid4().hex,
            model_pin=self.source.pin,
            earlier_stages=saved.earlier_stages if saved else read_lineage(self.source.path),
            sources=read_sources(self.plan.config, self.source.pin),
            machine=describe_machine(self.threads.trainer, self.threads.server),
        )

    def _seq_len(self, served: ServerInfo) -> int:
        seq_len = self.plan.config.orchestrator.seq_len
        if served.max_model_len is None or seq_len <= served.max_model_len:
            return seq_len
        logger.warning(
            "seq_len is %d, but the server takes %d tokens, so that is the limit.",
            seq_len,
            served.max_model_len,
        )
        return served.max_model_len

    def _restore(self, manager: CheckpointManager, source: BatchSource, progress: Progress) -> None:
        if self.plan.resume is None:
            return
        ckpt = self.plan.ckpt
        data = source.parts() if isinstance(source, OfflineSource) else ["buffer"]
        skips = {**dict.fromkeys(data, ckpt.skip_buffer), "optimizer": ckpt.skip_optimizer}
        manager.load(self.plan.resume.checkpoint, skip=[name for name, skipped in skips.items() if skipped])
        if ckpt.skip_buffer and isinstance(source, BatchQueue):
            unsettled = source.draws - progress.groups_settled
            source.clear()
            progress.drop(unsettled, "skip_buffer")
            logger.warning(
                "Starting a new buffer, and dropping %d groups that were queued or held.", unsettled
            )

    def _introduce(self, data: str, trainer: Trainer, served: ServerInfo | None) -> None:
        config = self.plan.config
        logger.info("Training %s to step %d, in %s.", config.model.name, config.max_steps, config.output_dir)
        logger.info("%s", data)
        reason = trainer.inexact_reason
        if config.is_streaming:
            reason = "streaming batches take whichever groups finish first"
        elif served is not None and served.inexact_reason:
            reason = served.inexact_reason
        if reason:
            logger.warning("A resume will lose no draw, but will not be bit for bit: %s.", reason)

    def _take_folder(self, record: LaunchRecord) -> None:
        config, resume = self.plan.config, self.plan.resume
        changes = find_changes(config, record, resume) if resume else []
        if resume:
            announce(self.plan, record, resume, changes)
        self.inputs.commit()
        if resume and resume.is_own:
            self.folder.rewind(resume.checkpoint.step)
        else:
            self.folder.start_fresh()
        self.logs.write_to(self.folder.log_file)
        launch = {
            "step": resume.checkpoint.step if resume else 0,
            "resumed_from": str(resume.checkpoint.path) if resume else None,
            "skip_buffer": self.plan.ckpt.skip_buffer,
            "skip_optimizer": self.plan.ckpt.skip_optimizer,
            "changes": [asdict(change) for change in changes],
        }
        self.folder.record_launch(to_toml(saved_table(config)), launch)

    def _stop(self, grace: Grace, event_loop: asyncio.AbstractEventLoop, received: signal.Signals) -> None:
        grace.begin()
        hint = "Ctrl-C again" if received == signal.SIGINT else "Ctrl-C twice"
        notice = (
            f"{received.name}: saving when this step ends, or in {self.plan.ckpt.grace:g} s. {hint} quits."
        )
        # Not from the signal handler, which may have interrupted a write.
        event_loop.call_soon_threadsafe(logger.warning, "%s", notice)

    async def _train(self, loop: Orchestrator, observer: Observer) -> int:
        try:
            await loop.run(observer)
        except Interrupted:
            logger.warning("Stopped at step %d. %s", loop.progress.step, self._how_to_resume())
            return 128 + (self.signals.received or 0)
        except (RunError, UserError, OSError) as error:
            logger.debug("The failure's traceback:", exc_info=True)
            kind = UserError if isinstance(error, UserError) else RunError
            raise kind(f"{error}\n{self._how_to_resume()}".strip()) from error
        if loop.control.stop_reason and loop.progress.step < loop.max_steps:
            logger.info("Stopped early: %s.", loop.control.stop_reason)
        return 0

    def _how_to_resume(self) -> str:
        if not (steps := self.folder.store.steps()):
            return ""
        args = [
            f"@{self.folder.config}",
            "--output-dir",
            str(self.folder.path),
            "--ckpt.resume-step",
            "latest",
        ]
        return f"To resume from step {steps[-1]}:\n  {command_line(args)}"
