"""The process that runs a row's tests. It calls the program's process, and only its exit status is a pass.

The program never has the tests, so it can neither read what they expect nor skip them.
"""

import builtins
import os
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from .program import seed_random
from .wire import MUTABLE, Wire

PASSED, FAILED, BROKEN = 80, 81, 82
"""Broken tests could pass no program, or any."""


class Tests(NamedTuple):
    helpers: str
    """Code of the dataset's that runs first."""
    names: list[str]
    """What the tests take from the program."""
    source: str


def judge(tests: Tests) -> int:
    program = _Program()
    names = _ProgramsNames(program, tests.names)
    scope: dict[str, Any] = {"__name__": "tests", "__builtins__": names}
    seed_random(tests.helpers + tests.source)
    try:
        exec(compile(tests.helpers, "tests.py", "exec"), scope)
        for name in tests.names:
            if getattr(scope.get(name), "__module__", None) == "tests":  # The prompt's empty function.
                del scope[name]
        exec(compile(tests.source, "tests.py", "exec"), scope)
    except (ImportError, SystemExit) as error:
        _end(FAILED if error in program.raised else BROKEN, repr(error))
    except BaseException as error:
        _end(FAILED, type(error).__name__)
    _end(*((PASSED, "") if names.were_used else (BROKEN, "they never call the program")))


class _ProgramsNames(dict[str, Any]):
    """The tests' built-ins, in which Python also looks for any global that they do not define."""

    def __init__(self, program: "_Program", names: list[str]) -> None:
        super().__init__({name: value for name, value in vars(builtins).items() if name not in names})
        self._program, self._names, self.were_used = program, names, False

    def __missing__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        self.were_used = True
        if isinstance(value := self._program.ask("look up", name), _Remote):
            self[name] = value
        return value


def _end(status: int, reason: str) -> NoReturn:
    """At once, so that no `except` in the tests can turn a program's end into a pass."""
    os.write(2, reason[:500].encode(errors="replace"))
    os._exit(status)


class _Program(Wire):
    def __init__(self) -> None:
        super().__init__()
        self.raised: list[Exception] = []
        self._remotes: dict[int, _Remote] = {}
        self._callbacks: list[Callable[..., Any]] = []

    def ask(self, action: str, /, *arguments: Any, **keywords: Any) -> Any:
        try:
            self.send(action, arguments, keywords)
            while (reply := self.receive())[0] == "callback":
                self.send("returned", self._callbacks[reply[1]](*reply[2]))
            if reply[0] == "result":
                for argument, now in zip([*arguments, *keywords.values()], reply[2], strict=True):
                    _update(argument, now)
                return reply[1]
            error = _exception(reply[1], str(reply[2]))
        except BaseException:
            _end(FAILED, "the program ended, or did not answer in form")
        self.raised.append(error)
        raise error

    def _encode_other(self, value: Any) -> list[Any]:
        if isinstance(value, _Remote):
            return ["remote", value._rl_number]
        if callable(value):
            self._callbacks.append(value)
            return ["callback", len(self._callbacks) - 1]
        if hasattr(value, "__next__") or not hasattr(value, "__dict__"):
            return ["list", *map(self._encode, value)]
        return ["instance", type(value).__name__, self._encode(vars(value))]

    def _decode_other(self, kind: str, *fields: Any) -> Any:
        if kind != "remote":
            raise ValueError(kind)
        return self._remotes.setdefault(int(fields[0]), _Remote(self, int(fields[0])))


def _update(argument: Any, now: Any) -> None:
    if type(argument) in MUTABLE and type(now) is type(argument) and now != argument:
        argument.clear()
        (argument.extend if isinstance(argument, list) else argument.update)(now)


def _exception(name: str, message: str) -> Exception:
    kind = getattr(builtins, name)
    if not issubclass(kind, Exception):
        raise ValueError(name)
    # By the base's constructor, since some kinds want further arguments.
    return kind.__new__(kind, message)  # type: ignore[no-any-return]


def _forward(action: str) -> Callable[..., Any]:
    return lambda self, /, *arguments, **keywords: self._rl_program.ask(action, self, *arguments, **keywords)


def _between_remotes(action: str) -> Callable[..., Any]:
    """The program is not asked about a value of the tests': it could answer whatever passes."""
    ask = _forward(action)
    return lambda self, other: ask(self, other) if isinstance(other, _Remote) else NotImplemented


class _Remote:
    """An object that stays with the program, such as a function or an instance of its class."""

    _rl_program: _Program
    _rl_number: int

    def __init__(self, program: _Program, number: int) -> None:
        vars(self).update(_rl_program=program, _rl_number=number)

    def __getattr__(self, name: str) -> Any:
        # Libraries probe for special names, by which the program could take over a comparison.
        if name.startswith("__") and name != "__name__":
            raise AttributeError(name)
        return self._rl_program.ask("getattr", self, name)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, _Remote) and bool(self._rl_program.ask("isinstance", instance, self))

    def __hash__(self) -> int:
        return 0


for _name in "call setattr getitem setitem delitem len iter next bool str repr int float neg abs".split():  # noqa: SIM905
    setattr(_Remote, f"__{_name}__", _forward(_name))
for _name in "eq ne lt le gt ge add sub mul truediv matmul".split():  # noqa: SIM905
    setattr(_Remote, f"__{_name}__", _between_remotes(_name))
