"""Loading the user's own code: `file.py:name`, `package.module:name`, an entry point, or an object."""

import hashlib
import importlib
import importlib.metadata
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, get_type_hints

from .errors import UserError, suggest
from .objects import load_object, names_object


def load_plugin(spec: str, *, group: str, default_name: str | None = None) -> Any:
    """The object that `spec` names. A bare name is first looked up among the entry points of `group`."""
    source, name = split_spec(spec)
    try:
        if names_object(spec):
            return load_object(spec)
        if name is None and (entry_points := importlib.metadata.entry_points(group=group, name=source)):
            found = next(iter(entry_points)).load()
            if not isinstance(found, ModuleType):
                return found
        elif name is None and default_name is None:
            raise UserError(
                f"{spec!r} is not built in, and no installed package offers it under {group}. "
                "For your own code, write my_file.py:name."
            )
        else:
            found = _load_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"Cannot load {spec}: {describe_error(error)}") from error
    name = name or default_name or ""
    if not hasattr(found, name):
        public = [attribute for attribute in vars(found) if not attribute.startswith("_")]
        raise UserError(f"{source} defines no {name!r}.{suggest(name, public)}")
    return getattr(found, name)


def split_spec(spec: str) -> tuple[str, str | None]:
    """`a/b.py:fn` as ("a/b.py", "fn"), and `a/b.py` as ("a/b.py", None)."""
    source, colon, name = spec.rpartition(":")
    return (source, name) if colon and name.isidentifier() else (spec, None)


def plugin_file(spec: str) -> Path | None:
    """The file that holds a plug-in, be it named as a file or as a module."""
    source = split_spec(spec)[0]
    with suppress(Exception):
        found = None if source.endswith(".py") else importlib.util.find_spec(source)
        path = Path(found.origin or "") if found else Path(source).expanduser()
        return path if path.is_file() and (found or source.endswith(".py")) else None
    return None


def describe_error(error: BaseException) -> str:
    """An exception from the user's code in one line, with the place where it was raised."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if "importlib" not in frame.filename and frame.filename != __file__
    ]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


def _load_file(path: Path) -> ModuleType:
    if not path.expanduser().is_file():
        raise UserError(f"There is no file {path}.")
    path = path.expanduser().resolve()
    source = path.read_bytes()
    # Named by path and content: it clashes with no package, and an edited file is read again.
    name = f"rl_plugin_{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}"
    if name in sys.modules:
        return sys.modules[name]
    # Last on the path, so that the file can import its neighbours but they shadow nothing.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    try:
        exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def type_hint(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """One hint at a time, since another parameter's may name a class that only type checkers import."""
    if parameter.annotation is parameter.empty:
        return Any
    defined = function.__init__ if isinstance(function, type) else inspect.unwrap(function)  # type: ignore[misc]
    holder = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    return get_type_hints(holder, getattr(defined, "__globals__", {}), include_extras=True)["hint"]
