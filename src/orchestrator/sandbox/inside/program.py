"""The process of a model's program. The program can replace all of this, so nothing here is trusted."""

import builtins
import operator
import os
import sys
from types import ModuleType
from typing import Any

from .wire import MUTABLE, Wire

_FILE = "program.py"


def run_script(source: str, as_console: bool) -> int:
    scope = _new_module("__main__", source)
    if not as_console:
        exec(compile(source, _FILE, "exec"), scope)
        return 0
    import ast

    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    try:
        tree = ast.parse(source, _FILE)
        last = [tree.body.pop()] if tree.body and isinstance(tree.body[-1], ast.Expr) else []
        exec(compile(tree, _FILE, "exec"), scope)
        exec(compile(ast.Interactive(last), _FILE, "single"), scope)
    except Exception as error:
        _print_traceback(error, source)
        return 1
    return 0


def serve_tests(parts: tuple[str, ...]) -> int:
    """Under another name than `__main__`, so that a demonstration at the program's end does not run."""
    scope = _new_module("solution", "".join(parts))
    for part in parts:
        exec(compile(part, _FILE, "exec"), scope)
    _Server(scope).serve()
    return 0


def seed_random(source: str) -> None:
    """So that a resumed run gives the same scores. Only on need, since the import takes a while."""
    if "random" in source:
        __import__("random").seed(0)


def _new_module(name: str, source: str) -> dict[str, Any]:
    seed_random(source)
    vars(builtins).update(exit=sys.exit, quit=sys.exit)
    sys.argv[:] = [_FILE]
    sys.path.append(os.environ["HOME"])
    sys.modules[name] = ModuleType(name)
    return vars(sys.modules[name])


def _print_traceback(error: Exception, source: str) -> None:
    import linecache
    import traceback

    linecache.cache[_FILE] = (len(source), None, source.splitlines(keepends=True), _FILE)
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != _FILE:
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)


class _Server(Wire):
    def __init__(self, scope: dict[str, Any]) -> None:
        super().__init__()
        self._scope = scope
        self._kept: dict[int, Any] = {}

    def serve(self) -> Any:
        """Answers the judge, until that returns from a callback."""
        while (message := self.receive())[0] != "returned":
            action, arguments, keywords = message
            try:
                result = self._do(action, arguments, keywords)
                given = [*arguments, *keywords.values()]
                self.send("result", result, [each if type(each) in MUTABLE else None for each in given])
            except Exception as error:
                names = [each.__name__ for each in type(error).__mro__ if each.__module__ == "builtins"]
                self.send("raised", names[0], str(error))
        return message[1]

    def _do(self, action: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        if action == "look up":
            return self._scope[arguments[0]]
        return (getattr(operator, action, None) or getattr(builtins, action))(*arguments, **keywords)

    def _encode_other(self, value: Any) -> list[Any]:
        self._kept[id(value)] = value
        return ["remote", id(value)]

    def _decode_other(self, kind: str, *fields: Any) -> Any:
        if kind == "remote":
            return self._kept[fields[0]]
        if kind == "callback":
            return lambda *arguments: self._call_back(fields[0], arguments)
        name, attributes = fields
        own = self._scope.get(name)
        instance: Any = object.__new__(own if isinstance(own, type) else type(name, (), {}))
        vars(instance).update(attributes)
        return instance

    def _call_back(self, number: int, arguments: tuple[Any, ...]) -> Any:
        self.send("callback", number, arguments)
        return self.serve()
