"""The type hints of the user's functions."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, get_type_hints


def type_hint(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """One hint at a time, since another parameter's may name a class that only type checkers import."""
    if parameter.annotation is parameter.empty:
        return Any
    defined = function.__init__ if isinstance(function, type) else inspect.unwrap(function)  # type: ignore[misc]
    holder = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    return get_type_hints(holder, getattr(defined, "__globals__", {}), include_extras=True)["hint"]
