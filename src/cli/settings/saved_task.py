"""The task of a saved run, for the commands that look at its problems and need no model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from ...core.errors import UserError
from ...orchestrator.checkpoint.problems import read_held_out, read_rows
from ...orchestrator.checkpoint.store import find_checkpoint
from ...orchestrator.environments.config import AgentConfig, EnvironmentConfig, QAArgs, QAConfig
from ...orchestrator.environments.factory import environment_name
from ...orchestrator.environments.task import SavedProblems, Task, load_task
from ...orchestrator.rewards.config import PlainReward, RewardConfig
from ...run.config import RunConfig
from ...run.trust.gate import Gate
from .layers import Layer, get, leaves, merge, read_layer
from .resolve import Layers, merge_layers
from .schema import Shape, Table
from .validation import build

_TASK_KEYS = ("environment", "environment_timeout")


@dataclass(frozen=True)
class SavedTask:
    gate: Gate
    checkpoint: Path | None
    config: RunConfig
    """Only what says what the task is."""
    given: Table

    @classmethod
    def open(cls, path: Path, layers: Layers | None = None, *, trust_code: bool) -> Self:
        """A run or a checkpoint, with `layers` over its environment. None of its code is run yet."""
        gate, layers = Gate.open(path, trust_code=trust_code), layers or Layers([], [])
        checkpoint = find_checkpoint(path) if path.is_dir() else None
        file = (checkpoint or path) / "config.toml"
        if not file.is_file():
            raise UserError(f"{path} is neither a run nor a checkpoint: it has no config.toml.")
        for layer in (each for each in layers.overrides if each.source.startswith("--")):
            if any(
                key[:2] not in [("orchestrator", name) for name in _TASK_KEYS]
                for key, _ in leaves(layer.table)
            ):
                raise UserError(
                    f"{layer.source} would have no effect: only the environment's settings count here."
                )
        saved = read_layer(file).table
        base = _only(saved, (*_TASK_KEYS, "eval"))
        model = {
            "name": get(saved, ("model", "name")),
            "chat_template_kwargs": get(saved, ("model", "chat_template_kwargs")) or {},
        }
        base |= {"seed": saved.get("seed", 0), "model": model}
        given = _only(merge_layers(layers, base), _TASK_KEYS)
        if (file.parent / "model").is_dir():
            given["model"] = {"name": str(file.parent / "model")}
        sources = [Layer(str(file), base), *layers.files, *layers.overrides]
        return cls(
            gate, checkpoint, build(RunConfig, merge(base, given, Shape.of(RunConfig)), sources), given
        )

    def with_rewards(self, rewards: Sequence[RewardConfig]) -> Self:
        """In place of those of each environment that is made from a table."""
        return self._with([_with_rewards(each, rewards) for each in self.config.orchestrator.environments])

    def load(self, rewards: Sequence[RewardConfig] | None = None) -> Task:
        """No agent is loaded. Neither are the saved rewards, if the caller has `rewards` of its own."""
        task = self._with([_without_agent(each) for each in self.config.orchestrator.environments])
        asked = task if rewards is None else task.with_rewards([PlainReward()])
        self.gate.admit(self.checkpoint or self.gate.root, asked.config, self.given)
        settings = (task if rewards is None else task.with_rewards(rewards)).config.orchestrator
        holdout = settings.eval.holdout if settings.eval else None
        return load_task(settings.environment, holdout=holdout, saved=self._for_lost_data())

    def _with(self, environments: list[EnvironmentConfig]) -> Self:
        settings = self.config.orchestrator
        environment = environments if isinstance(settings.environment, list) else environments[0]
        changed = settings.model_copy(update={"environment": environment})
        return replace(self, config=self.config.model_copy(update={"orchestrator": changed}))

    def _for_lost_data(self) -> SavedProblems | None:
        names = [dict(each.args).get("dataset_name") for each in self.config.orchestrator.environments]
        is_there = all(Path(str(name)).expanduser().exists() for name in names if name)
        if (
            self.checkpoint is None
            or is_there
            or any(key[-1] == "dataset_name" for key, _ in leaves(self.given))
        ):
            return None
        return SavedProblems(read_rows(self.checkpoint / "buffer"), partial(read_held_out, self.checkpoint))


def _only(table: Table, keys: Sequence[str]) -> Table:
    settings = table.get("orchestrator", {})
    return {"orchestrator": {key: settings[key] for key in keys if key in settings}}


def _with_rewards(config: EnvironmentConfig, rewards: Sequence[RewardConfig]) -> EnvironmentConfig:
    if not isinstance(config, QAConfig):
        return config
    return config.model_copy(update={"args": config.args.model_copy(update={"reward": list(rewards)})})


def _without_agent(config: EnvironmentConfig) -> EnvironmentConfig:
    if not isinstance(config, AgentConfig):
        return config
    args = QAArgs(**{name: getattr(config.args, name) for name in QAArgs.model_fields})
    return QAConfig(name=environment_name(config), weight=config.weight, args=args)
