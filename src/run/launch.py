"""One launch of a run, from its plan to its exit status. Nothing heavy loads until it must."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from ..core.memory import heavy_imports, tune_memory
from ..server.config import InferenceConfig
from .checks import check_plan
from .cores import share_cores
from .display import Display, WatchRun
from .folder import RunFolder
from .ranks import Ranks
from .resume.changes import announce_finished
from .resume.inputs import Inputs
from .resume.plan import LaunchPlan, starting_model
from .serving import start_serving
from .signals import StopSignals


def launch(
    find_folder: Callable[[], Path], make_plan: Callable[[], LaunchPlan], display: Display, watch: WatchRun
) -> int:
    """The settings come as functions: a mistake in them must reach torchrun's other ranks too."""
    tune_memory()
    with (
        StopSignals() as signals,
        Ranks() as ranks,
        RunFolder(find_folder()) as folder,
        ExitStack() as cleanup,
    ):
        # Before looking for a checkpoint, which another writer could add or prune.
        if folder.store.folder.exists():
            folder.lock()
        plan = make_plan()
        display.show_run(plan.config.log.level)
        if _is_finished(plan, folder):
            ranks.status = 0
            return 0
        check_plan(plan)
        folder.lock()
        inputs = Inputs(folder)
        plan = replace(
            plan, config=inputs.secure(plan.config, resuming=bool(plan.resume and plan.resume.is_own))
        )
        source = starting_model(plan, folder.scratch)
        threads = share_cores(plan.config)
        ranks.start(plan.config.trainer.workers)
        serving, inference = None, Future[InferenceConfig]()
        if plan.config.needs_server:
            serving = cleanup.enter_context(
                start_serving(plan.config, source, threads.server, settled=inference)
            )
            signals.before_quitting = serving.stop

        # Only now, so that the server's imports and ours run side by side.
        with heavy_imports():
            from .memory.check import settle
            from .memory.machine import Machine
            from .memory.shape import ModelShape

            settled = settle(plan, ModelShape.read(source.path), Machine.here())
            # The server loads its model while we import the rest.
            inference.set_result(settled.inference)
            from .build import Builder
            from .session import Session

        builder = Builder(plan, settled, folder, source, threads, serving, ranks, display)
        ranks.status = Session(builder, inputs, signals, watch).run()
    return ranks.status


def _is_finished(plan: LaunchPlan, folder: RunFolder) -> bool:
    resume = plan.resume
    if resume is None or resume.checkpoint.step < plan.config.max_steps:
        return False
    step = resume.checkpoint.step
    # A run that was stopped in its last step has still to write its model.
    if (
        step == plan.config.max_steps
        and resume.is_own
        and folder.store.steps()[-1] == step
        and not folder.model.exists()
    ):
        return False
    announce_finished(plan.config, resume)
    return True
