"""From a plan's settings to those of each stage, and what no plan may ask for."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ...buffers.config import Filter
from ...core.errors import RunError, UserError
from ...orchestrator.checkpoint.config import RESUME_KEYS, CheckpointConfig
from ...orchestrator.checkpoint.store import STAGES
from ...orchestrator.environments.config import QAConfig
from ...run.checks import ignored_keys
from ...run.config import RunConfig
from ...run.dump import NONE, saved_table
from ..settings.hints import hint
from ..settings.layers import Layer, get, has, leaves, merge, without
from ..settings.resolve import Layers, merge_layers
from ..settings.resume import RunLocation
from ..settings.schema import Key, Shape, Table, all_keys
from ..settings.validation import build
from .next_stage import with_buffer_as_data

logger = logging.getLogger(__name__)

FILTER_KEYS = tuple(field.name for field in fields(Filter))
_LAUNCH_KEYS = [("ckpt", name) for name in sorted(RESUME_KEYS)]
_BASE_ONLY = [("model", "name"), ("model", "revision"), ("output_dir",), ("stages",), *_LAUNCH_KEYS]
_ROOT = Shape.of(RunConfig)


@dataclass(frozen=True)
class PlannedStage:
    number: int
    """From 1."""
    own: Table
    """Its table in `[[stages]]`."""
    conditions: Filter
    table: Table
    """All its settings, still with the plan's first model and the unfiltered data."""
    config: RunConfig
    """Made of `table`."""
    takes_buffer: bool
    """Whether it trains on the filtered buffer of the stage before."""
    merges_adapter: bool
    """Whether the stage before leaves an adapter that this one cannot start from."""

    @property
    def folder(self) -> Path:
        return self.config.output_dir

    @property
    def problems(self) -> Path:
        return self.folder / "inputs" / "problems"

    @property
    def merged_model(self) -> Path:
        return self.folder / "inputs" / "model"

    def layers(self, resume: Table) -> Layers:
        """What its launch gets: `table`, with what the stage before hands over."""
        table = merge(self.table, {"ckpt": resume}, _ROOT)
        if self.number > 1:
            earlier = self.folder.with_name(str(self.number - 1)) / "model"
            # Absolute, or `a/stages/1/model` could be taken for a name on the hub.
            model = self.merged_model if self.merges_adapter else earlier
            table = merge(table, {"model": {"name": str(model.absolute()), "revision": None}}, _ROOT)
        if self.takes_buffer:
            environment = with_buffer_as_data(saved_table(self.config)["orchestrator"], self.problems, {})
            table = merge(table, {"orchestrator": {"environment": environment}}, _ROOT)
            from_scratch = ("orchestrator", "buffer", "from_scratch")
            if not (self.config.is_offline or has(self.own, from_scratch)):
                table = merge(table, {"orchestrator": {"buffer": {"from_scratch": False}}}, _ROOT)
        return Layers([Layer(f"stage {self.number}", table)], [])


@dataclass(frozen=True)
class StagePlan:
    folder: Path
    base: Table
    """Files, variables and flags together, without what describes only this launch."""
    ckpt: CheckpointConfig
    """How this launch resumes."""
    stages: Sequence[PlannedStage]

    @property
    def table(self) -> Table:
        """What starts the same plan."""
        return as_written(self.base | {"stages": [stage.own for stage in self.stages]})

    def describe(self, stage: PlannedStage) -> str:
        config = stage.config
        what = f"Stage {stage.number} of {len(self.stages)}: {config.algorithm} to step {config.max_steps}"
        if stage.takes_buffer:
            return f"{what}, on the buffer of stage {stage.number - 1}."
        return f"{what}." if config.is_offline else f"{what}, with a new buffer."


def listed_stages(layers: Layers) -> Any:
    """None also for settings with a mistake, which their launch will report."""
    with suppress(UserError):
        listed = merge_layers(layers).get("stages")
        return None if listed == NONE else listed
    return None


def read_plan(layers: Layers) -> StagePlan:
    where, given = RunLocation.of(layers), merge_layers(layers)
    listed = given["stages"]
    if not (isinstance(listed, list) and listed and all(isinstance(each, dict) for each in listed)):
        raise UserError("stages must be a list of tables. In TOML, begin each stage with [[stages]].")
    base = without(given, [("stages",), *_LAUNCH_KEYS]) | {"output_dir": str(where.folder)}
    sources = [*layers.files, *layers.overrides]
    owns, ignored = [], []
    for number, table in enumerate(listed, 1):
        with about(f"Stage {number}"):
            owns.append(_own_settings(table))
            ignored.append(set(ignored_keys(_lay_over(base, owns[-1], number, sources)[1])))
    # The base may hold keys for some stages alone. One that no stage uses stays, and is refused.
    unused = set.intersection(*ignored)
    stages: list[PlannedStage] = []
    for number, (table, own, keys) in enumerate(zip(listed, owns, ignored, strict=True), 1):
        with about(f"Stage {number}"):
            settings, config = _lay_over(without(base, keys - unused), own, number, sources)
            conditions = _conditions(table)
            _refuse_leak(config, [stage.config for stage in stages])
            before = stages[-1].config if stages else None
            takes_buffer = _takes_buffer(before, config, conditions != Filter())
            if before and takes_buffer:
                _refuse_two_held_out_sets(before)
        own = own | {name: table[name] for name in FILTER_KEYS if name in table}
        merges = _merges_adapter(before, config)
        stages.append(PlannedStage(number, own, conditions, settings, config, takes_buffer, merges))
    _note_overruled(layers, owns)
    return StagePlan(where.folder, base, where.ckpt or CheckpointConfig(), stages)


@contextmanager
def about(label: str) -> Iterator[None]:
    """Say in an error which stage, or which run of a sweep, it is about."""
    try:
        yield
    except (UserError, RunError) as error:
        raise (UserError if isinstance(error, UserError) else RunError)(f"{label}: {error}") from error


def as_written(table: Table, shape: Shape = _ROOT) -> Table:
    """Merged settings as TOML can hold them. It has no null."""

    def written(value: Any, shape: Shape) -> Any:
        if isinstance(value, list):
            return [written(item, _ROOT if shape == _ROOT.child("stages") else shape.items) for item in value]
        return as_written(value, shape) if isinstance(value, dict) else NONE if value is None else value

    kept = (name for name, value in table.items() if value is not None or shape.child(name).is_optional)
    return {name: written(table[name], shape.child(name)) for name in kept}


def problem_sources(config: RunConfig) -> list[str]:
    """What decides each environment's problems. One's own may make them from any argument."""

    def source(environment: Any) -> str:
        args = dict(environment.args)
        if isinstance(environment, QAConfig):
            return json.dumps([args[f"dataset_{part}"] for part in ("name", "subset", "split")])
        kept = {name: value for name, value in args.items() if not name.startswith("eval_")}
        return json.dumps([environment.id, kept], sort_keys=True, default=str)

    return [source(each) for each in config.orchestrator.environments]


def _own_settings(table: Table) -> Table:
    for name in table:
        if name not in FILTER_KEYS and name not in RunConfig.model_fields:
            known = [*((each,) for each in FILTER_KEYS), *all_keys(RunConfig)]
            raise UserError(f"unknown key {name}.{hint((name,), known, '.'.join)}")
    own = merge_layers(Layers([Layer("[[stages]]", without(table, [(name,) for name in FILTER_KEYS]))], []))
    if key := next((key for key in _BASE_ONLY if has(own, key)), None):
        raise UserError(f"{'.'.join(key)} holds for the whole plan, so it belongs outside [[stages]].")
    return own


def _lay_over(base: Table, own: Table, number: int, sources: Sequence[Layer]) -> tuple[Table, RunConfig]:
    table = merge(base, own, _ROOT)
    folder = Path(base["output_dir"])
    table["output_dir"] = str(folder / STAGES / str(number))
    # The next stage reads the last checkpoint's buffer, and a resume tells by it that this one is done.
    if table.get("ckpt") in (None, False, NONE):
        table["ckpt"] = {}
    sources = [*sources, Layer("[[stages]]", own)]
    config = build(RunConfig, table, sources)
    if (wandb := config.log.wandb) and not has(own, ("log", "wandb", "name")):
        name = f"{wandb.name or folder.absolute().name}, stage {number}"
        table = merge(table, {"log": {"wandb": {"name": name}}}, _ROOT)
        config = build(RunConfig, table, sources)
    return table, config


def _conditions(table: Table) -> Filter:
    given = {name: table[name] for name in FILTER_KEYS if name in table}
    given |= {name: [given[name]] for name in ("difficulty", "task") if isinstance(given.get(name), str)}
    try:
        return TypeAdapter(Filter).validate_json(json.dumps(given, default=str), strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{first['loc'][0]}: {first['msg'].replace('Input', 'it', 1)}.") from None


def _takes_buffer(before: RunConfig | None, config: RunConfig, filters: bool) -> bool:
    def names(config: RunConfig) -> list[object]:
        return [
            source if isinstance(each, QAConfig) else (each.id, dict(each.args).get("dataset_name"))
            for each, source in zip(config.orchestrator.environments, problem_sources(config), strict=True)
        ]

    if before is None:
        reason = "it is the first stage"
    elif before.is_offline:
        reason = f"the stage before it is {before.algorithm} on stored examples, which keeps none"
    elif names(before) != names(config):
        reason = "it has other data than the stage before it"
    else:
        return filters or (not config.is_offline and problem_sources(before) == problem_sources(config))
    if filters:
        raise UserError(f"It has no buffer to filter, because {reason}.")
    return False


def _merges_adapter(before: RunConfig | None, config: RunConfig) -> bool:
    if before is None or before.trainer.lora is None:
        return False
    starts_vllm = config.needs_server and config.inference.engine == "vllm"
    return starts_vllm or config.trainer.lora not in (None, before.trainer.lora)


def _refuse_leak(config: RunConfig, earlier: Sequence[RunConfig]) -> None:
    def holdout(config: RunConfig) -> float:
        return (config.orchestrator.eval and config.orchestrator.eval.holdout) or 0.0

    for number, other in enumerate(earlier, 1):
        if holdout(other) < holdout(config) and set(problem_sources(other)) & set(problem_sources(config)):
            raise UserError(
                f"It holds out {holdout(config):g} of the problems, but stage {number} only "
                f"{holdout(other):g}, so it would be evaluated on problems that were trained on. "
                "Set eval.holdout outside [[stages]]."
            )


def _refuse_two_held_out_sets(before: RunConfig) -> None:
    """`holdout` wins while the data has such problems. A buffer has none, so the other set takes over."""
    settings = before.orchestrator
    names_another = any(dict(each.args).get("eval_dataset_name") for each in settings.environments)
    if names_another and settings.eval and settings.eval.holdout and settings.buffer.from_scratch:
        raise UserError(
            "With both eval.holdout and eval_dataset_name, it would be evaluated on other problems than the "
            "stage before it. Give only one of the two."
        )


def _note_overruled(layers: Layers, owns: Sequence[Table]) -> None:
    def is_overruled(key: Key) -> bool:
        return all(has(own, key) and not isinstance(get(own, key), dict) for own in owns)

    for layer in layers.overrides:
        if all(is_overruled(key) for key, _ in leaves(layer.table)):
            logger.warning("%s has no effect, because every stage sets that key itself.", layer.source)
