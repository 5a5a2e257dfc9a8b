"""From an `[environment]` table to the environment."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from ...core.concurrency import call_and_wait
from ...core.errors import UserError, suggest
from ...core.objects import OBJECT_PREFIX, names_object
from ...core.plugins import describe_error, load_plugin, split_spec, type_hint
from .base import Environment
from .config import (
    BUILT_IN_ENVIRONMENTS,
    AgentConfig,
    CustomEnvironmentConfig,
    EnvironmentConfig,
    QAConfig,
    ReverseTextConfig,
    VerifiersConfig,
)

ENTRY_POINT_GROUP = "rl.environments"


def build_environment(config: EnvironmentConfig) -> Environment:
    if isinstance(config, ReverseTextConfig):
        from .reverse_text import ReverseText

        return ReverseText(config.args, environment_name(config))
    if isinstance(config, AgentConfig):
        from .agent import TableAgent

        return TableAgent(config.args, environment_name(config))
    if isinstance(config, QAConfig):
        from .qa import QAEnvironment

        return QAEnvironment(config.args, environment_name(config))
    if isinstance(config, VerifiersConfig) and config.args.venv:
        from .verifiers_agent import VerifiersAgent

        return VerifiersAgent(config.args)
    if isinstance(config, VerifiersConfig):
        from .verifiers_adapter import load_verifiers

        return load_verifiers(config.args, load_with_args)
    environment = load_with_args(config.id, config.args)
    check_environment(environment, config.id)
    return environment  # type: ignore[no-any-return]


def without_stand_in(config: EnvironmentConfig) -> tuple[EnvironmentConfig, str | None]:
    """Take out a `dataset_name` that the environment will not read itself. It stands in for its rows."""
    if isinstance(config, VerifiersConfig):
        return config, config.args.dataset_name
    if not isinstance(config, CustomEnvironmentConfig) or config.args.get("dataset_name") is None:
        return config, None
    parameters = inspect.signature(_loader(config.id)).parameters
    if "dataset_name" in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return config, None
    args = dict(config.args)
    stand_in = str(args.pop("dataset_name"))
    return config.model_copy(update={"args": args}), stand_in


def environment_name(config: EnvironmentConfig) -> str:
    if config.name is not None:
        return config.name
    spec = config.args.env_id if isinstance(config, VerifiersConfig) else config.id
    source = spec.removeprefix(OBJECT_PREFIX) if names_object(spec) else split_spec(spec)[0]
    return re.sub(r"[^\w.-]", "_", Path(source).name.removesuffix(".py"))


def check_environment(environment: object, source: str) -> None:
    if not isinstance(environment, Environment):
        foreign = any(kind.__module__.startswith("verifiers.") for kind in type(environment).__mro__)
        hint = ' For a verifiers environment, set id = "verifiers" and args.env_id.' if foreign else ""
        raise UserError(f"{source} gave a {type(environment).__name__}, not an rl.Environment.{hint}")
    if type(environment).score is Environment.score and not environment.scores_groups:
        raise UserError(f"{type(environment).__name__} of {source} has no score method.")


def load_with_args(spec: str, args: Mapping[str, Any]) -> Any:
    """Call the `load_environment` that `spec` names."""
    load = _loader(spec)
    return call_at_start(f"Loading {spec}", partial(load, **_checked_args(load, spec, args)))


def _loader(spec: str) -> Callable[..., Any]:
    try:
        load = load_plugin(spec, group=ENTRY_POINT_GROUP, default_name="load_environment")
    except UserError as error:
        missing = error.__cause__
        if not isinstance(missing, ModuleNotFoundError) or missing.name != split_spec(spec)[0].split(".")[0]:
            raise
        raise UserError(
            f"There is no environment {spec!r}.{suggest(spec, BUILT_IN_ENVIRONMENTS)} Built in are "
            f"{', '.join(BUILT_IN_ENVIRONMENTS)}; your own is ./my_env.py or an installed module."
        ) from error
    if not callable(load):
        raise UserError(f"{spec} must name a function that returns an environment.")
    return load  # type: ignore[no-any-return]


def _checked_args(load: Callable[..., Any], spec: str, args: Mapping[str, Any]) -> dict[str, Any]:
    declared = inspect.signature(load).parameters.values()
    named = {
        each.name: each for each in declared if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    }
    takes_any = any(each.kind is each.VAR_KEYWORD for each in declared)
    for name in args:
        if name not in named and not takes_any:
            takes = ", ".join(named) or "none"
            raise UserError(f"{spec} has no argument {name!r}.{suggest(name, named)} It takes: {takes}.")
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in args:
            raise UserError(f"{spec} needs the argument {name!r}. Give it among the environment's args.")
    return {
        name: _converted(load, named[name], value, spec) if name in named else value
        for name, value in args.items()
    }


def _converted(load: Callable[..., Any], parameter: inspect.Parameter, value: Any, spec: str) -> Any:
    """`value` as the parameter's type hint wants it. A flag cannot tell 7 from "7", and the hint can."""
    try:
        adapter = TypeAdapter(type_hint(load, parameter), config=ConfigDict(coerce_numbers_to_str=True))
        return adapter.validate_python(value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise UserError(f"{spec}: the argument {parameter.name} cannot be {value!r}. {reason}.") from error
    except (PydanticUserError, NameError):  # A hint that cannot be checked.
        return value


def call_at_start(what: str, function: Callable[[], Any]) -> Any:
    """The result of set-up code, run on this thread. If it fails, the message begins with `what`."""
    try:
        result = function()
        return call_and_wait(lambda: result, None) if inspect.isawaitable(result) else result
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"{what} failed: {describe_error(error)}") from error
