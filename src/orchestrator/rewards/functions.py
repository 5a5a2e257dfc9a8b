"""Calling a reward function with the keywords that it names, and reading what it returns."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...core.errors import UserError
from ...core.records import Message, Prompt

KEYWORDS = ("prompt", "completion", "messages", "answer", "info", "task", "completion_ids")
BATCH_KEYWORDS = (*KEYWORDS, "prompts", "completions", "trainer_state", "log_extra", "log_metric")


class GraderError(Exception):
    """A grader gave no score."""


class GraderTimeout(GraderError, TimeoutError):
    """A grader ran out of time. On another day it might have given a score."""


@dataclass(frozen=True, slots=True)
class Attempt:
    """All that a grader may ask for about one rollout."""

    prompt: Prompt
    completion: str
    messages: list[Message] = field(default_factory=list)
    answer: Any = None
    info: Mapping[str, Any] = field(default_factory=dict)
    task: str = "default"
    completion_ids: Sequence[int] = ()
    columns: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Signature:
    """How a function wants to be called. It crosses from the worker, which alone loads the function."""

    names: Sequence[str]
    required: Sequence[str]
    takes_any: bool
    is_async: bool
    module: str
    """For a file, a name that changes with its content."""

    @property
    def batched(self) -> bool:
        """Whether it is in TRL's style: lists in, a list out."""
        return "completions" in self.names

    @classmethod
    def of(cls, function: Any, name: str) -> "Signature":
        if not callable(function) or isinstance(function, type):
            raise UserError(f"The reward {name} is not a function.")
        parameters = inspect.signature(function).parameters.values()
        if any(each.kind is each.POSITIONAL_ONLY for each in parameters):
            raise UserError(
                f"The reward {name} is called with keywords, so its arguments cannot be positional-only."
            )
        named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        return cls(
            names=[each.name for each in named],
            required=[each.name for each in named if each.default is each.empty],
            takes_any=any(each.kind is each.VAR_KEYWORD for each in parameters),
            is_async=any(map(inspect.iscoroutinefunction, (function, type(function).__call__))),
            module=str(getattr(function, "__module__", "")),
        )

    def arguments(self, attempts: Sequence[Attempt]) -> dict[str, Any]:
        """The keywords of one call, which is about one attempt unless the function is batched."""
        offers = [_offer(attempt) for attempt in attempts]
        offered = _as_lists(offers, attempts) if self.batched else offers[0]
        return {name: value for name, value in offered.items() if self.takes_any or name in self.names}


def _offer(attempt: Attempt) -> dict[str, Any]:
    return {**attempt.columns, **{name: getattr(attempt, name) for name in KEYWORDS}}


def _as_lists(offers: list[dict[str, Any]], attempts: Sequence[Attempt]) -> dict[str, Any]:
    return {
        **{name: [offer.get(name) for offer in offers] for name in offers[0]},
        "prompts": [attempt.prompt for attempt in attempts],
        # As in TRL, a completion has the form of its prompt.
        "completions": [
            each.completion
            if isinstance(each.prompt, str)
            else [{"role": "assistant", "content": each.completion}]
            for each in attempts
        ],
        "trainer_state": None,
    }


def call(function: Callable[..., Any], signature: Signature, arguments: dict[str, Any]) -> Any:
    for name in ("log_extra", "log_metric") if signature.batched else ():
        if signature.takes_any or name in signature.names:
            arguments[name] = lambda *_, **__: None
    return function(**arguments)


def as_json(result: Any) -> Any:
    """A function's result with NumPy's and torch's numbers made plain, and anything strange spelled out."""
    if hasattr(result, "tolist"):
        result = result.tolist()
    if isinstance(result, Mapping):
        return {str(name): as_json(value) for name, value in result.items()}
    if isinstance(result, list | tuple):
        return [as_json(value) for value in result]
    if hasattr(result, "__float__"):
        return float(result)
    return result if result is None or isinstance(result, str) else repr(result)


def read_scores(result: Any, name: str) -> dict[str, float]:
    """The grader's score under `name`, and each of its named scores under `name/key`."""
    if not isinstance(result, dict) or not result:
        return {name: _finite(result, name)}
    parts = {key: _finite(value, f"{name}/{key}") for key, value in result.items()}
    total = parts.pop("reward") if "reward" in parts else math.fsum(parts.values())
    return {name: total} | {f"{name}/{key}": value for key, value in parts.items()}


def _finite(value: Any, name: str) -> float:
    if not isinstance(value, float) or not math.isfinite(value):
        raise GraderError(f"The reward {name} returned {repr(value)[:80]}, which is not a finite number.")
    return value
