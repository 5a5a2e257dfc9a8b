"""Defaults < files < `RL_*` variables < flags. Everything is merged first, and validated once."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError, create_model

from ...core.config import flag_name
from ...core.errors import UserError, suggest
from ...core.objects import OBJECT_PREFIX
from ...orchestrator.environments.config import AgentConfig
from ...orchestrator.rewards.config import RewardConfig
from ...run.config import SHARED_KEYS, TABLES, RunConfig
from .flags import parse_value, parse_words
from .hints import other_name_hint
from .layers import Layer, get, has, leaves, merge, merge_all, nest
from .schema import Key, Shape, Table, all_keys
from .validation import build

logger = logging.getLogger(__name__)

_ARGS = ("orchestrator", "environment", "args")
ALIASES: dict[str, Key] = {
    "model_name": ("model", "name"),
    "buffer": ("orchestrator", "buffer"),
    "eval": ("orchestrator", "eval"),
    "data": (*_ARGS, "dataset_name"),
    "reward": (*_ARGS, "reward"),
    "agent": (*_ARGS, "agent"),
}
_ID = ("orchestrator", "environment", "id")
_COMMAND = (*_ARGS, "command")
_BESIDE_ID = ("agent", "command")
"""Arguments that may also stand directly under `[environment]`."""
_AGENT = ("--agent", "RL_AGENT")
_FUNCTION = re.compile(r"(\S+\.py|[\w.]+)(:\w+)?|.+\.py:\w+")
_IMPLY_QA = ("--data", "--reward", "RL_DATA", "RL_REWARD")
_PREFIX = "RL_"
_NOT_SETTINGS = ("RL_COMMAND", "RL_SERVER_TOKEN")
_ROOT = Shape.of(RunConfig)


@dataclass(frozen=True)
class Layers:
    """What the user asked for, before it is merged."""

    files: Sequence[Layer]
    overrides: Sequence[Layer]

    @classmethod
    def from_json(cls, sent: Table) -> "Layers":
        """In a child process, from `asdict`."""
        return cls(*([Layer(**layer) for layer in sent[name]] for name in ("files", "overrides")))


@dataclass(frozen=True)
class Settings:
    config: RunConfig
    layers: Layers


def resolve_settings(args: Sequence[str]) -> Settings:
    return resolve_layers(read_layers(args))


def read_layers(args: Sequence[str]) -> Layers:
    files, flags = parse_words(RunConfig, args, _unalias)
    return Layers(files, [*map(_function_or_command, [*_read_variables(), *_join_rewards(flags)])])


def resolve_layers(layers: Layers) -> Settings:
    return Settings(build(RunConfig, merge_layers(layers), [*layers.files, *layers.overrides]), layers)


def merge_layers(layers: Layers, base: Table | None = None) -> Table:
    """`base` is what the caller will merge the result over."""
    layers = Layers([*map(_agent_in_args, layers.files)], [*map(_agent_in_args, layers.overrides)])
    _note_replaced_rewards(layers)
    table = merge_all(layers.files, _ROOT)
    overrides = [_hoist_shared(layer.table, [layer], []) for layer in layers.overrides]
    table = _hoist_shared(table, layers.files, overrides)
    # All at once, so that the order of a type's flag and of its options' flags does not matter.
    combined: Table = _implied_environment(layers.overrides, get(table, _ID) or get(base, _ID))
    for override in overrides:
        combined = merge(combined, override, Shape(()))
    return _with_earlier_held_out(merge(table, combined, _ROOT), table)


def _with_earlier_held_out(merged: Table, of_files: Table) -> Table:
    """A buffer given as `--data` lacks what its run held out, which is still in the data that it replaces."""
    earlier, data = get(of_files, ALIASES["data"]), get(merged, ALIASES["data"])
    is_a_stage = str(get(merged, (*ALIASES["buffer"], "from_scratch"))).lower() == "false"
    if (
        (is_a_stage and get(merged, (*ALIASES["eval"], "holdout")))
        and (isinstance(earlier, str) and data not in (None, earlier) and os.path.exists(earlier))  # noqa: PTH110
        and get(merged, _ID) in ("qa", "agent", "reverse-text", None)
        and not any(key.startswith("eval_") for key in get(merged, _ARGS))
    ):
        return merge(merged, nest((*_ARGS, "eval_dataset_name"), earlier), _ROOT)
    return merged


def _unalias(key: Key) -> Key:
    if len(key) > 1 and key[0] in TABLES and key[1] in (*SHARED_KEYS, "model_name"):
        key = key[1:]
    if key[:-1] == _ARGS[:-1] and key[-1] in _BESIDE_ID:
        return (*_ARGS, key[-1])
    return (*ALIASES.get(key[0], key[:1]), *key[1:])


def _read_variables() -> Iterator[Layer]:
    """`RL_TRAINER__OPTIM__LR` is `--trainer.optim.lr`."""
    present = [name for name in os.environ if name.startswith(_PREFIX) and name not in _NOT_SETTINGS]
    if not present:
        return
    # Imported here, since most launches set no variable and should not wait for it.
    from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsError

    fields: dict[str, Any] = {
        name: (Table if _ROOT.at(_unalias((name,))).is_table else str, None)
        for name in [*RunConfig.model_fields, *ALIASES]
    }
    known = [_PREFIX + name.upper() for name in fields]
    for name in present:
        # Only a notice: other programs may use the same prefix.
        if name.partition("__")[0] not in known:
            key = tuple(name.removeprefix(_PREFIX).lower().split("__"))
            advice = other_name_hint(key, all_keys(RunConfig), _variable_name) or suggest(name, known)
            logger.warning("%s is not a setting, and is ignored.%s", name, advice)
    model = create_model("Variables", __base__=BaseSettings, **fields)
    try:
        table = EnvSettingsSource(
            model, env_prefix=_PREFIX, env_nested_delimiter="__", env_ignore_empty=True
        )()
    except SettingsError as error:
        raise UserError(f"An {_PREFIX}* variable for a table is not valid JSON: {error}.") from None
    for written, value in leaves(table):
        key, source = _unalias(written), _variable_name(written)
        if (shape := _ROOT.at(key)).takes_text:
            # The source reads a nested "7" as a number.
            value = os.environ.get(source, value)
        yield Layer(source, nest(key, parse_value(value, shape, source) if isinstance(value, str) else value))


def _variable_name(key: Key) -> str:
    return _PREFIX + "__".join(key).upper()


def _implied_environment(overrides: Sequence[Layer], of_files: Any) -> Table:
    """`--agent` means the `agent` environment. `--data` and `--reward` mean `qa`, unless an agent plays."""
    if any(layer.source in _AGENT for layer in overrides):
        return dict(nest(_ID, "agent"))
    if any(layer.source in _IMPLY_QA for layer in overrides):
        has_agent = any(get(layer.table, key) for layer in overrides for key in (ALIASES["agent"], _COMMAND))
        is_built_in = (has_agent or of_files == "agent") and not AgentConfig.is_shadowed()
        return dict(nest(_ID, "agent" if is_built_in else "qa"))
    return {}


def _agent_in_args(layer: Layer) -> Layer:
    def moved(environment: Any) -> Any:
        if isinstance(environment, list):
            return [*map(moved, environment)]
        if not isinstance(environment, dict) or environment.get("id", "agent") != "agent":
            return environment
        args = environment.get("args", {})
        # One that stands in both places stays, and is refused.
        names = [name for name in _BESIDE_ID if name in environment and not has(args, (name,))]
        if not names or not isinstance(args, dict):
            return environment
        rest = {name: value for name, value in environment.items() if name not in names}
        return rest | {"args": args | {name: environment[name] for name in names}}

    if (given := get(layer.table, _ARGS[:-1])) is None:
        return layer
    orchestrator = layer.table["orchestrator"] | {"environment": moved(given)}
    return Layer(layer.source, layer.table | {"orchestrator": orchestrator})


def _function_or_command(layer: Layer) -> Layer:
    """`--agent` takes either, in the place of whichever a file has."""
    given = get(layer.table, ALIASES["agent"])
    if layer.source not in _AGENT or not isinstance(given, str):
        return layer
    is_function = _FUNCTION.fullmatch(given) or given.startswith(OBJECT_PREFIX)
    keys = {"agent": given, "command": None} if is_function else {"agent": None, "command": given}
    return Layer(layer.source, nest(_ARGS, keys))


def _join_rewards(flags: Sequence[Layer]) -> list[Layer]:
    """A repeated `--reward` adds to the rubric."""
    given = [get(layer.table, ALIASES["reward"]) for layer in flags if layer.source == "--reward"]
    if len(given) < 2:
        return list(flags)
    rewards = [item for value in given for item in (value if isinstance(value, list) else [value])]
    return [
        *(layer for layer in flags if layer.source != "--reward"),
        Layer("--reward", nest(ALIASES["reward"], rewards)),
    ]


def _note_replaced_rewards(layers: Layers) -> None:
    """Since a repeated `--reward` adds up, one beside a file's reward looks as if it did too."""
    setting = [layer for layer in [*layers.files, *layers.overrides] if has(layer.table, ALIASES["reward"])]
    if len(setting) < 2 or setting[-1] not in layers.overrides:
        return
    # What is not a reward gets its error later, if it is used.
    with suppress(ValidationError):
        before, after = map(_rewards, setting[-2:])
        if lost := [reward for reward in before if reward not in after]:
            names = [getattr(reward, "function", None) or reward.name or reward.type for reward in lost]
            logger.warning(
                "%s replaces the reward in %s, so this is no longer graded: %s. "
                "To add rewards up, give --reward once for each.",
                *(setting[-1].source, setting[-2].source, ", ".join(names)),
            )


def _rewards(layer: Layer) -> list[RewardConfig]:
    given = get(layer.table, ALIASES["reward"])
    return TypeAdapter(list[RewardConfig]).validate_python(given if isinstance(given, list) else [given])


def _hoist_shared(table: Table, files: Sequence[Layer], overrides: Sequence[Table]) -> Table:
    """Move the shared keys from inside the tables to the top. Two that disagree need an override."""
    top = {name: value for name, value in table.items() if name not in TABLES}
    places: dict[Key, tuple[Key, Any]] = {key: (key, value) for key, value in leaves(top)}
    own_keys: Table = {}
    for name in TABLES:
        inner = table.get(name, {})
        if not isinstance(inner, dict):
            hint = f" A file is given as --{name} @{inner}." if str(inner).endswith(".toml") else ""
            raise UserError(f"{name} must be a table, not {inner!r}.{hint}")
        shared = {key: value for key, value in inner.items() if key in SHARED_KEYS}
        for key, value in leaves(shared):
            first_place, first_value = places.setdefault(key, ((name, *key), value))
            if first_value != value and not any(has(override, key) for override in overrides):
                raise UserError(
                    f"{'.'.join(key)} is {first_value!r} in {_file_of(first_place, files)} but {value!r} in "
                    f"{_file_of((name, *key), files)}. Give it once, or settle it with {flag_name(key)}."
                )
        top = merge(top, shared, Shape(()))
        if name in table:
            own_keys[name] = {key: value for key, value in inner.items() if key not in SHARED_KEYS}
    return top | own_keys


def _file_of(key: Key, files: Sequence[Layer]) -> str:
    source = next(layer.source for layer in reversed(files) if has(layer.table, key))
    return f"{source} [{key[0]}]" if key[0] in TABLES and len(files) == 1 else source
