"""What `rl eval` is asked to measure: a run's settings, over those saved with the model if there are any."""

import logging
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

from ...core.errors import UserError
from ...orchestrator.checkpoint.store import find_checkpoint
from ...orchestrator.config import EvalConfig, SamplingConfig
from ...run.config import RunConfig
from ...run.trust.gate import Gate
from ..settings.layers import Layer, get, has, merge, nest, read_layer
from ..settings.resolve import ALIASES, Layers, merge_layers, read_layers
from ..settings.schema import Shape, Table
from ..settings.validation import build

logger = logging.getLogger(__name__)

UNNAMED = "(the endpoint's only model)"
"""Stands in for the model's name, which an endpoint can be asked for."""

_ENVIRONMENT = ("orchestrator", "environment")
# Not `client`: the server that a run trained against holds other weights by now.
_TASK_KEYS = ("environment", "eval", "sampling", "seq_len", "environment_timeout")
_SAMPLING = ("orchestrator", "sampling")
_DATA_KEYS = ("dataset_split", "dataset_subset", "eval_dataset_name", "eval_split", "eval_subset")


@dataclass(frozen=True)
class EvalSettings:
    config: RunConfig
    step: int = 0
    """The step of the checkpoint, if the model is one."""
    saved: Path | None = None
    """The checkpoint or the run's folder, if the model is one."""


def resolve_eval_settings(words: Sequence[str], *, trust_code: bool) -> EvalSettings:
    """`words` are a run's flags and @files, perhaps after the model, run or checkpoint to evaluate."""
    target = words[0] if words and not words[0].startswith(("-", "@")) else None
    layers = _with_sampling_under_eval(read_layers(words if target is None else words[1:]))
    settings = _resolve(target, layers, trust_code)
    orchestrator = settings.config.orchestrator
    trained, evaluated = orchestrator.sampling.temperature, (orchestrator.eval or EvalConfig()).temperature
    is_chosen = any(has(layer.table, (*ALIASES["eval"], "temperature")) for layer in layers.overrides)
    if trained not in (evaluated, SamplingConfig().temperature) and not is_chosen:
        logger.warning(
            "sampling.temperature = %g is for training. Evaluation samples at %g, as in a run; "
            "change that with --eval.temperature.",
            *(trained, evaluated),
        )
    return settings


def _with_sampling_under_eval(layers: Layers) -> Layers:
    """Nothing is trained here, so a sampling flag can only mean the evaluation's. `--eval.*` still wins.

    A file's temperature stays the training's, so that a run's file gives the run's figures.
    """
    return Layers(
        _moved(layers.files, ["top_p"]), _moved(layers.overrides, ["temperature", "top_p", "max_tokens"])
    )


def _moved(layers: Sequence[Layer], names: Sequence[str]) -> list[Layer]:
    moved, rest = [], deepcopy(list(layers))
    for layer in rest:
        sampling = get(layer.table, _SAMPLING)
        if keys := {name: sampling.pop(name) for name in names if has(sampling, (name,))}:
            moved.append(Layer(layer.source, nest(ALIASES["eval"], keys)))
    return [*moved, *rest]


def _resolve(target: str | None, layers: Layers, trust_code: bool) -> EvalSettings:
    if target is not None and any(has(layer.table, ("model", "name")) for layer in layers.overrides):
        raise UserError(f"There are two models to evaluate: {target}, and the one in --model-name.")
    table = merge_layers(layers)
    if target is not None:
        flagged = any(has(layer.table, ("model", "revision")) for layer in layers.overrides)
        table["model"] = _model(table, target) | {"revision": table["model"]["revision"] if flagged else None}
    name = get(table, ("model", "name"))
    on_endpoint = bool(get(table, ("orchestrator", "client", "base_url")))
    if name is None and not on_endpoint:
        raise UserError("Name a model, a run folder or a checkpoint to evaluate, or give --base-url.")
    sources = [*layers.files, *layers.overrides]
    found = _saved_folder(Path(name).expanduser(), trust_code) if isinstance(name, str) else None
    if found is None:
        named = table if name else table | {"model": _model(table, UNNAMED)}
        return EvalSettings(build(RunConfig, named, sources))
    gate, saved = found
    if on_endpoint:
        raise UserError(
            f"The endpoint would answer with its own weights, not those of {name}. To evaluate these, pass "
            f"--no-orchestrator.client.base-url; for the endpoint on this task, @{saved / 'config.toml'}, "
            "which runs whatever that file names."
        )
    base = _saved_task(saved / "config.toml", table)
    if get(base.table, (*_ENVIRONMENT, "id")) == "agent":
        table = merge_layers(layers, base.table) | {"model": table["model"]}
    merged = merge(base.table, table, Shape.of(RunConfig))
    merged["model"] = _model(merged, str(saved / "model")) | {"revision": None}
    config = build(RunConfig, merged, [base, *sources])
    gate.admit(saved, config, table)
    step = saved.name.removeprefix("step_")
    return EvalSettings(config, int(step) if step.isdecimal() and step != saved.name else 0, saved)


def _model(table: Table, name: str) -> Table:
    """The `[model]` table, for another model."""
    given = table.get("model")
    return {**(given if isinstance(given, dict) else {}), "name": name}


def _saved_folder(path: Path, trust_code: bool) -> tuple[Gate, Path] | None:
    """The folder with `model/` and `config.toml`: a checkpoint, a run's latest, or a run without any."""
    if not path.is_dir() or (path / "config.json").is_file():
        return None
    gate = Gate.open(path, trust_code=trust_code)
    if (checkpoint := find_checkpoint(path)) is not None:
        return gate, checkpoint
    if not (path / "config.toml").is_file():
        return None
    if not (path / "model").is_dir():
        raise UserError(f"The run in {path} has neither a checkpoint nor a final model yet.")
    return gate, path


def _saved_task(path: Path, given: Table) -> Layer:
    """The saved settings that say what the task is, less those that `given` makes meaningless."""
    saved = read_layer(path).table
    task = {key: value for key, value in saved.get("orchestrator", {}).items() if key in _TASK_KEYS}
    environment, new_data = task.get("environment"), get(given, ALIASES["data"])
    if new_data is not None and new_data != get(saved, ALIASES["data"]):
        # Another file is evaluated whole: the run's way of splitting its own file says nothing about it.
        task.get("eval", {}).pop("holdout", None)
        for key in _DATA_KEYS:
            (get(environment, ("args",)) or {}).pop(key, None)
    if isinstance(environment, list) and has(given, (*_ENVIRONMENT, "id")):
        del task["environment"]
    model = {"chat_template_kwargs": get(saved, ("model", "chat_template_kwargs")) or {}}
    table = {"seed": saved.get("seed", 0), "model": model, "orchestrator": task}
    if get(given, ("inference", "engine")) != "vllm":  # It has an `auto` of its own.
        table["inference"] = {"dtype": _sampler_precision(saved)}
    return Layer(str(path), table)


def _sampler_precision(saved: Table) -> object:
    """The one that the run was told to sample in. A trainer in float32 takes its sampler along."""
    dtype = get(saved, ("inference", "dtype")) or "auto"
    return "float32" if dtype == "auto" and get(saved, ("trainer", "dtype")) == "float32" else dtype
