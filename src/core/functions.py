"""A loss or an advantage: a plain function that is called with the keywords that it names."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from .errors import UserError, suggest
from .plugins import load_plugin


class BadResult(Exception):
    """What a function returned cannot be used. The message goes on from the function's name."""


@dataclass(frozen=True)
class KeywordFunction:
    label: str
    """How a message names it, such as `The loss my.py:fn`."""
    names: tuple[str, ...]
    """The offered keywords that it takes."""
    function: Callable[..., Any]

    @classmethod
    def of(
        cls,
        function: Any,
        label: str,
        offered: Sequence[str],
        *,
        on_request: Collection[str] = (),
        options: Mapping[str, Any] | None = None,
    ) -> Self:
        """`**kwargs` gets all that is `offered`, except what is only given `on_request`."""
        if not callable(function) or isinstance(function, type) or inspect.iscoroutinefunction(function):
            raise UserError(f"{label} is not a plain function.")
        parameters, given = inspect.signature(function).parameters.values(), options or {}
        if any(each.kind is each.POSITIONAL_ONLY for each in parameters):
            raise UserError(f"{label} is called with keywords, so its arguments cannot be positional-only.")
        named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        for name in given:
            if name in offered or not (takes_any or name in named):
                own = [each for each in named if each not in offered]
                raise UserError(
                    f"{label} has no option {name!r}.{suggest(name, own)} It has: {', '.join(own) or 'none'}."
                )
        for name, parameter in named.items():
            if parameter.default is parameter.empty and name not in (*offered, *given):
                also = "" if options is None else ", and the keys of its args table"
                raise UserError(
                    f"{label} takes {name!r}, but can only be given {', '.join(offered)}{also}."
                    + suggest(name, offered)
                )
        names = (name for name in offered if name in named or (takes_any and name not in on_request))
        return cls(label, tuple(names), partial(function, **given))

    def __call__(self, offer: Mapping[str, Any]) -> tuple[Any, Mapping[str, Any]]:
        """Its result, and the metrics that it returned beside that."""
        result = self.function(**{name: offer[name] for name in self.names})
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            return result, {}
        for name in result[1]:
            if not (isinstance(name, str) and name and name.isprintable()):
                raise BadResult(f"returned a metric called {name!r:.60}, which is not a name")
        return result[0], result[1]


def load_function(spec: str) -> Any:
    return load_plugin(spec, group="rl.functions")


def built_in_or_own(name: object, built_in: Sequence[str]) -> object:
    """For a config's validator, so that a slip in a built-in name is not taken for a module."""
    if name is None or name in built_in or re.fullmatch(r".+:[^\W\d]\w*", str(name)):
        return name
    choices = f"it must be one of {', '.join(built_in)}, or your own as my_file.py:function"
    raise ValueError(f"{choices}.{suggest(str(name), built_in)}".rstrip("?"))
