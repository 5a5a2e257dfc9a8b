"""What users may rely on, as one fact a line. A release may add facts, and never loses one.

To record a release: python -m tests.support.surface > tests/fixtures/surface/COMMIT.txt
"""

import dataclasses
import inspect
import tempfile
from pathlib import Path
from typing import Literal, get_args, get_origin

import rl
from rl.cli import COMMANDS, _load
from rl.cli.completion import complete
from rl.cli.settings.schema import Shape, walk
from rl.model.files.source import ModelSource
from rl.protocol.requests import ChatRequest, CompletionRequest
from rl.run.config import RunConfig
from rl.server.app import WeightUpdate, create_app
from rl.server.config import InferenceConfig
from tests.support.models import build_model

_PROTOCOL = ("__init__", "__len__", "__getitem__")


def surface(model_folder):
    return sorted({*_commands(), *_config_keys(), *_routes(model_folder), *_exports()})


def _commands():
    for name in ["train", *COMMANDS]:
        command, words = _load(name), [] if name == "train" else [name]
        inner = [([*words, sub], each) for sub, each in getattr(command, "commands", {}).items()]
        for path, each in inner or [(words, command)]:
            prefix = " ".join(["command rl", *path])
            yield from (
                f"{prefix} {flag}" for flag in complete([*path, "--"], COMMANDS, _load) if "." not in flag
            )
            yield from (
                f"{prefix} {flag}" for option in each.params for flag in option.opts if flag[0] == "-"
            )
            arguments = [option for option in each.params if option.param_type_name == "argument"]
            yield from (f"{prefix} argument {index}" for index in range(len(arguments)))
            yield f"{prefix} requires {sum(option.required for option in each.params)}"
    yield from (f"command rl {flag}" for flag in complete(["--"], COMMANDS, _load))


def _config_keys():
    for key, field in walk(RunConfig):
        yield f"key {'.'.join(key)}"
        for option in Shape.of(field.annotation).options:
            for choice in get_args(option) if get_origin(option) is Literal else ():
                yield f"key {'.'.join(key)} = {choice}"


def _routes(model_folder):
    app = create_app(ModelSource("tiny", model_folder, "pin"), InferenceConfig(), token=None)
    app.state.engine.close()
    yield from (f"route {method} {route.path}" for route in app.routes for method in route.methods)
    bodies = {
        "/v1/completions": CompletionRequest,
        "/v1/chat/completions": ChatRequest,
        "/update_weights": WeightUpdate,
    }
    for path, body in bodies.items():
        yield from (f"route POST {path} takes {name}" for name in body.model_fields)
        required = sorted(name for name, field in body.model_fields.items() if field.is_required())
        yield f"route POST {path} requires {required}"


def _exports():
    for name in rl.__all__:
        exported = getattr(rl, name)
        yield f"export {name}"
        if not isinstance(exported, type):
            yield from _signature(name, exported)
            continue
        for base in exported.__mro__[1:]:
            if base.__name__ in rl.__all__ or base.__module__ == "builtins":
                yield f"export {name} is a {base.__name__}"
        if dataclasses.is_dataclass(exported):
            yield from (f"export {name}.{field.name}" for field in dataclasses.fields(exported))
        for member, value in inspect.getmembers(exported):
            if member in _PROTOCOL or not member.startswith("_"):
                yield f"export {name}.{member}"
                if inspect.isfunction(value) or inspect.ismethod(value):
                    yield from _signature(f"{name}.{member}", value)


def _signature(name, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    kind = "async" if inspect.iscoroutinefunction(function) else "plain"
    required = [each.name for each in named if each.default is each.empty]
    yield f"export {name} is {kind}, and requires {required}"
    for position, each in enumerate(parameters):
        is_positional = each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
        place = f" at {position}" if is_positional else ""
        yield f"export {name} takes {each.replace(annotation=each.empty)}{place}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(*surface(build_model(Path(folder))), sep="\n")
