"""`--dry-run`: every check that needs no model, then the resolved config."""

import sys

from buffers.config import BUILT_IN_BUFFERS
from orchestrator.config import UserCallbackConfig
from rl.config import RunConfig
from rl.run.launch import check_plan
from rl.run.plan import Whereabouts, make_plan
from rl.settings.dump import resolved_table, to_toml
from rl.settings.resolve import Layers


def check_and_print(layers: Layers, *, trust_code: bool) -> None:
    plan = make_plan(layers, Whereabouts.of(layers), trust_code=trust_code)
    check_plan(plan)
    _check_plugins(plan.config)
    sys.stdout.write(to_toml(resolved_table(plan.config)))


def _check_plugins(config: RunConfig) -> None:
    """A plug-in's options are known only to its code."""
    settings = config.orchestrator
    if settings.buffer.type not in BUILT_IN_BUFFERS:
        from buffers.factory import check_buffer

        check_buffer(settings.buffer)
    if any(isinstance(callback, UserCallbackConfig) for callback in settings.callbacks):
        from orchestrator.callbacks import Callbacks

        Callbacks(settings.callbacks)
