"""One launch of a run, from the command's words to its exit status. Nothing heavy loads until it must."""

import logging
import os
from contextlib import ExitStack
from dataclasses import replace

from rl.logs import Logs
from rl.run.changes import refuse_what_cannot_work
from rl.run.cores import share_cores
from rl.run.folder import RunFolder
from rl.run.inputs import Inputs
from rl.run.plan import Plan, Whereabouts, make_plan
from rl.run.signals import StopSignals
from rl.run.starting_model import starting_model
from rl.server_process import embedded_server
from rl.settings.dump import saved_table, to_toml
from rl.settings.resolve import Layers
from rlcore.errors import UserError

logger = logging.getLogger(__name__)


def launch(layers: Layers, logs: Logs, *, trust_code: bool) -> int:
    where = Whereabouts.of(layers)
    with StopSignals() as signals, RunFolder(where.folder) as folder, ExitStack() as cleanup:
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
        server = None
        if not (client := plan.config.orchestrator.client).base_url:
            inference = plan.config.inference.model_copy(update={"threads": threads.server})
            # Half the client's patience, so that a restart comes before requests give up.
            patience = min(client.connect_timeout, max(client.timeout, 120.0)) / 2
            server = cleanup.enter_context(
                embedded_server(source, inference, max_restarts=client.max_restarts, patience=patience)
            )
            signals.before_quitting = server.stop

        # Only now, so that the server's imports and ours run side by side.
        from rl.run.session import Session

        return Session(plan, folder, inputs, source, threads, server, signals, logs).run()


def check_plan(plan: Plan) -> None:
    """What can be refused without loading anything."""
    to_toml(saved_table(plan.config))
    if plan.resume:
        refuse_what_cannot_work(plan, plan.resume)
    client = plan.config.orchestrator.client
    if client.base_url and not os.environ.get(client.api_key_var):
        raise UserError(
            f"The server at {client.base_url} takes weights only with its token. "
            f"Set {client.api_key_var} to the value that the server was started with."
        )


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
        "This run is already finished: %s is at step %d, and max_steps is %d. To train on, raise --max-steps.",
        *(resume.checkpoint.path, step, plan.config.max_steps),
    )
    return True
