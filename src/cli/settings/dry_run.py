"""`--dry-run`: every check that needs no model, then the resolved config."""

import sys

from ...buffers.config import CustomBufferConfig
from ...core.errors import UserError
from ...orchestrator.batches.advantages import AdvantageFunction
from ...orchestrator.config import UserCallbackConfig
from ...orchestrator.environments.config import AgentConfig, QAArgs, QAConfig
from ...orchestrator.rewards.config import FunctionReward
from ...run.checks import check_plan
from ...run.config import RunConfig
from ...run.dump import resolved_table, to_toml
from ...run.resume.plan import LaunchPlan
from ...run.resume.sources import texts
from .resolve import Layers
from .resume import make_plan

_DATA_SUFFIXES = (".csv", ".gz", ".json", ".jsonl", ".parquet", ".tsv")


def check_and_print(layers: Layers, *, trust_code: bool) -> None:
    sys.stdout.write(to_toml(resolved_table(checked_plan(layers, trust_code=trust_code).config)))


def checked_plan(layers: Layers, *, trust_code: bool) -> LaunchPlan:
    plan = make_plan(layers, trust_code=trust_code)
    check_plan(plan)
    _check_files(plan)
    _check_plugins(plan.config)
    return plan


def _check_files(plan: LaunchPlan) -> None:
    code = plan.config.user_code()
    for setting in texts(plan.config):
        if setting.is_data:
            # Otherwise it may be a name on the hub, or a file of which the run has a copy.
            is_local = (
                setting.text.startswith(("/", ".", "~")) or setting.path.suffix.lower() in _DATA_SUFFIXES
            )
            is_needed = is_local and not setting.path.resolve().is_relative_to(
                plan.config.output_dir.resolve()
            )
        else:
            is_needed = setting.text in code and setting.path.suffix == ".py"
        if is_needed and not setting.exists and not (setting.is_data and plan.restores_data):
            raise UserError(f"{setting.key}: there is no file {setting.path}.")


def _check_plugins(config: RunConfig) -> None:
    """A plug-in's options are known only to its code."""
    settings = config.orchestrator
    if isinstance(settings.buffer, CustomBufferConfig):
        from ...buffers.factory import check_buffer

        check_buffer(settings.buffer)
    if any(isinstance(callback, UserCallbackConfig) for callback in settings.callbacks):
        from ...orchestrator.callbacks import Callbacks

        Callbacks(settings.callbacks)
    for environment in settings.environments:
        if isinstance(environment, QAConfig):
            _check_rewards(environment.args)
        if isinstance(environment, AgentConfig):
            from ...orchestrator.environments.agent import load_agent

            load_agent(environment.args)
    if config.advantage:
        AdvantageFunction(config.advantage).check(settings.rollouts_per_example)
    if config.trainer.user_code():
        from ...trainer.objectives.loss_function import LossFunction

        LossFunction(config.trainer.loss).check("cpu")


def _check_rewards(args: QAArgs) -> None:
    """Any word that is not built in is taken for a function's name, so only loading it finds a slip."""
    if functions := [reward for reward in args.reward if isinstance(reward, FunctionReward)]:
        from ...orchestrator.rewards.rubric import Rubric

        Rubric(functions, workers=1, timeout=args.reward_timeout).close()
