"""Pickling a function with all that it holds, and a digest that is the same in the next kernel if they are.

A pickle's own bytes are not: they hold the cell's file name, line numbers, addresses, and sets in the order
of this process's hashes.
"""

import ast
import dis
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import xxhash

_NOT_THE_USERS = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[2]))
_CACHED = type(cache(len))


def object_digest(value: Any) -> str:
    state = xxhash.xxh3_128()
    _Digester(SimpleNamespace(write=state.update)).dump(value)
    return state.hexdigest()


def captured(function: FunctionType) -> dict[str, Any]:
    """The globals that a function reads, and the variables of its closure."""
    code, scope = function.__code__, function.__globals__
    found = {name: scope[name] for name in sorted(set(_global_names(code))) if name in scope}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is not assigned yet.
            found[name] = cell.cell_contents
    return found


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (op.argval for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


class FunctionPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # cloudpickle would send only the name of a cached function, which the run could not import.
        if isinstance(value, _CACHED) and super().reducer_override(value.__wrapped__) is not NotImplemented:
            return _with_cache, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _with_cache(function: FunctionType, parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


class _Digester(FunctionPickler):
    """What it writes is never loaded, so it may describe an object in any way."""

    def __init__(self, file: Any) -> None:
        self._own_source = cache(_own_source)
        super().__init__(file)

    def persistent_id(self, value: Any) -> Any:
        if type(value) is str:  # A copy, since a pickle shows which equal strings are one object.
            return value.encode(errors="surrogatepass")
        if isinstance(value, set | frozenset):
            return sorted(map(_set_member, value))
        if isinstance(value, CodeType):
            names = (value.co_names, value.co_varnames, value.co_argcount, value.co_kwonlyargcount)
            return [value.co_code, value.co_exceptiontable, repr(names), *value.co_consts]
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            flat = value.detach().to_dense().cpu().contiguous().view(-1)
            return [str(value.dtype), *value.shape, xxhash.xxh3_128_digest(flat.view(torch.uint8).numpy())]
        return None

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if isinstance(value, ModuleType) and (source := self._own_source(value.__name__)):
            return list, (), [source]
        if not isinstance(value, FunctionType | type):
            return reduced
        # Each is described as the state of a list, so that a function or class may refer to itself.
        if reduced is NotImplemented:
            source = self._own_source(value.__module__)
            return reduced if source is None else (list, (), [value.__qualname__, source])
        if isinstance(value, FunctionType):
            held = [value.__defaults__, value.__kwdefaults__, captured(value), vars(value)]
            return list, (), [value.__code__, *held]
        members = {
            name: member
            for name, member in vars(value).items()
            if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
        }
        return list, (), [value.__name__, *value.__bases__, members]


def _set_member(value: Any) -> str:
    if isinstance(value, tuple | frozenset):
        return object_digest(value)
    # Any other object may lead back to the set, and its text may hold its address.
    return re.sub(r" at 0x[0-9a-f]+>", ">", repr(value))


def _own_source(module: str) -> str | None:
    """Of a module that is not installed. As for a plug-in's file, comments and layout do not count."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    if file.endswith(".py") and not file.startswith(_NOT_THE_USERS) and "-packages/" not in file:
        with suppress(OSError, SyntaxError, ValueError):
            return ast.unparse(ast.parse(Path(file).read_bytes()))
    return None
