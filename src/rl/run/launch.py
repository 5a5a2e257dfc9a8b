"""One launch of a run, from the command's words to its exit status. Nothing heavy loads until it must."""

import importlib.util
import logging
from contextlib import ExitStack
from dataclasses import replace

from rl.logs import Logs
from rl.rank_child import follow_under_torchrun
from rl.run.algorithm import check_algorithm
from rl.run.changes import refuse_what_cannot_work
from rl.run.cores import share_cores
from rl.run.folder import RunFolder
from rl.run.inputs import Inputs
from rl.run.plan import Plan, Whereabouts, make_plan
from rl.run.ranks import Ranks, check_workers
from rl.run.serving import check_serving, start_serving
from rl.run.signals import StopSignals
from rl.run.starting_model import starting_model
from rl.settings.dump import saved_table, to_toml
from rl.settings.resolve import Layers
from rl.view.trackers import check_trackers
from rlcore.heap import collector_paused, tune_memory

logger = logging.getLogger(__name__)


def launch(layers: Layers, logs: Logs, *, trust_code: bool) -> int:
    tune_memory()
    if follow_under_torchrun():
        return 0
    with StopSignals() as signals, Ranks() as ranks:
        ranks.status = _lead(layers, logs, signals, ranks, trust_code=trust_code)
    return ranks.status


def _lead(layers: Layers, logs: Logs, signals: StopSignals, ranks: Ranks, *, trust_code: bool) -> int:
    where = Whereabouts.of(layers)
    with RunFolder(where.folder) as folder, ExitStack() as cleanup:
        # Before looking for a checkpoint, which another writer could add or prune.
        if folder.store.folder.exists():
            folder.lock()
        plan = make_plan(layers, where, trust_code=trust_code)
        logs.show_run(plan.config.log.level)
        if _is_finished(plan, folder):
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
        serving = None
        if plan.config.needs_server:
            serving = cleanup.enter_context(start_serving(plan.config, source, threads.server))
            signals.before_quitting = serving.stop

        # Only now, so that the server's imports and ours run side by side.
        with collector_paused():
            from rl.run.session import Session

        return Session(plan, folder, inputs, source, threads, serving, ranks, signals, logs).run()


def check_plan(plan: Plan) -> None:
    """What can be refused without loading anything."""
    to_toml(saved_table(plan.config))
    if plan.resume:
        refuse_what_cannot_work(plan, plan.resume)
    check_algorithm(plan.config)
    check_serving(plan.config)
    check_workers(plan.config)
    check_trackers(plan.config.log)
    if plan.config.trainer.lora and importlib.util.find_spec("peft") is None:
        from policy.adapters import require_peft

        require_peft()


def _is_finished(plan: Plan, folder: RunFolder) -> bool:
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
    logger.warning(
        "This run is already finished: %s is at step %d of %d. To train on, raise --max-steps.",
        *(resume.checkpoint.path, step, plan.config.max_steps),
    )
    return True
