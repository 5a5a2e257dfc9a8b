"""Runs the loop once its parts are ready. Only then is the run's folder touched."""

import asyncio
import logging
import signal
import uuid
from dataclasses import asdict
from datetime import date
from functools import partial

from ..core.config import flag_name
from ..core.errors import RunError, UserError
from ..core.plugins import describe_error
from ..core.text import command_line
from ..orchestrator.callbacks import Observer
from ..orchestrator.checkpoint.store import plan_folder
from ..orchestrator.environments.graders import run_fingerprint
from ..orchestrator.grace import Grace, Interrupted
from ..orchestrator.loop import Orchestrator
from ..trainer.errors import Diverged
from .build import Builder
from .display import WatchRun
from .dump import saved_table, to_toml
from .folder import RunFolder
from .lineage import read_lineage
from .objects.check import named_objects
from .ranks import count_workers
from .resume.changes import announce, find_changes
from .resume.choices import choices_in
from .resume.inputs import Inputs
from .resume.record import LaunchRecord, describe_machine, read_sources
from .signals import StopSignals
from .trust.own import remember

logger = logging.getLogger(__name__)


def launch_record(builder: Builder) -> LaunchRecord:
    plan = builder.plan
    saved = plan.resume.record if plan.resume else None
    return LaunchRecord(
        run_id=saved.run_id if saved else uuid.uuid4().hex,
        model_pin=builder.source.pin,
        teacher_pin=plan.teacher.pin if plan.teacher else None,
        date=(saved and saved.date) or date.today(),
        grader=run_fingerprint(plan.config.orchestrator.environments),
        earlier_stages=saved.earlier_stages if saved else read_lineage(builder.source.path),
        sources=read_sources(plan.config, builder.source.pin),
        machine=describe_machine(builder.threads, count_workers(plan.config)[0]),
        # The server's are kept through a launch that samples elsewhere.
        choices=(plan.resume.choices if plan.resume else {}) | choices_in(builder.settled),
    )


class Session:
    def __init__(self, builder: Builder, inputs: Inputs, signals: StopSignals, watch: WatchRun) -> None:
        self.builder, self.inputs, self.signals, self.watch = builder, inputs, signals, watch
        self.plan, self.folder = builder.plan, builder.folder

    def run(self) -> int:
        return asyncio.run(self._run())

    async def _run(self) -> int:
        async with self.builder.cleanup:
            record = launch_record(self.builder)
            loop = await self.builder.build(record)
            self.signals.arm(partial(self._stop, loop.grace, asyncio.get_running_loop()))
            self._take_folder(record)
            with self.watch(self.plan.config, record.run_id, loop.progress.step) as watch:
                status = await self._train(loop, watch)
                if status == 0:
                    watch.on_finish(loop.progress.step)
                return status

    def _take_folder(self, record: LaunchRecord) -> None:
        config, resume = self.plan.config, self.plan.resume
        changes = find_changes(config, record, resume) if resume else []
        if resume:
            announce(self.plan, record, resume, changes)
        self.inputs.commit()
        if resume and resume.is_own:
            if resume.record.grader not in (None, record.grader) and not config.orchestrator.keep_scores:
                self.folder.keep_copy(resume.checkpoint.path / "buffer")
            self.folder.rewind(resume.checkpoint.step)
        else:
            self.folder.start_fresh()
        self.builder.display.write_to(self.folder.log_file)
        launch = {
            "step": resume.checkpoint.step if resume else 0,
            "resumed_from": str(resume.checkpoint.path) if resume else None,
            "skip_buffer": self.plan.ckpt.skip_buffer,
            "skip_optimizer": self.plan.ckpt.skip_optimizer,
            "changes": [asdict(change) for change in changes],
        }
        self.folder.record_launch(to_toml(saved_table(config)), launch)
        remember(self.plan, record.run_id)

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
            await self.builder.ranks.guard(loop.run(observer))
        except Interrupted:
            logger.warning("Stopped at step %d. %s", loop.progress.step, self._how_to_resume())
            return 128 + (self.signals.received or 0)
        except Diverged as error:
            step = loop.checkpoints.last_sound(self.folder.store.summaries())
            raise RunError(f"{error}\n{self._how_to_resume(step)}".strip()) from error
        except (RunError, UserError, OSError) as error:
            logger.debug("The failure's traceback:", exc_info=True)
            kind = UserError if isinstance(error, UserError) else RunError
            raise kind(f"{error}\n{self._how_to_resume()}".strip()) from error
        except Exception as error:
            logger.debug("The failure's traceback:", exc_info=True)
            cause = f"{describe_error(error)}. The traceback is in {self.folder.log_file}."
            raise RunError(f"{cause}\n{self._how_to_resume()}".strip()) from error
        if loop.control.stop_reason and loop.progress.step < loop.control.max_steps:
            logger.info("Stopped early: %s.", loop.control.stop_reason)
        return 0

    def _how_to_resume(self, step: int | None = None) -> str:
        if not (steps := self.folder.store.steps()):
            return ""
        ckpt: dict[str, object] = {"resume_step": "latest" if step is None else step}
        step = steps[-1] if step is None else step
        # Until a later step is saved, what this launch skipped is still in the latest checkpoint.
        if (resume := self.plan.resume) and resume.is_own and resume.checkpoint.step == step:
            ckpt |= {
                name: True for name in ("skip_buffer", "skip_optimizer") if getattr(self.plan.ckpt, name)
            }
        if named_objects(self.plan.config):
            return f"To resume from step {step}, call rl.train as before, with these keys in ckpt:\n  {ckpt}"
        folder = plan_folder(self.folder.path) or self.folder.path
        args = [f"@{RunFolder(folder).config}", "--output-dir", str(folder)]
        for name, value in ckpt.items():
            args += [flag_name(("ckpt", name)), *([] if value is True else [str(value)])]
        return f"To resume from step {step}:\n  {command_line(args)}"
