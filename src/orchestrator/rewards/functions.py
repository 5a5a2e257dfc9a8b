"""Calling a reward function with the keywords that it names, and reading what it returns."""

import asyncio
import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from ...core.errors import UserError
from ...core.records import LARGEST_REWARD, Message, Prompt
from .trl import Text, TrainerState

_KEYWORDS = ("prompt", "completion", "messages", "answer", "info", "task", "completion_ids")
_YIELDING_KEYWORDS = ("reasoning", "content", "truncated", "step")
"""A data column of the same name is given instead."""
_TRL_KEYWORDS = ("prompts", "completions", "trainer_state", "log_extra", "log_metric")
_VERL_KEYWORDS = {
    "data_source": "task",
    "solution_str": "completion",
    "ground_truth": "answer",
    "extra_info": "info",
}
"""Each with our name for it. verl's batch functions name them in the plural."""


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
    step: int = 0
    """How many steps precede the one that it is drawn for, or the step that is evaluated."""
    is_training: bool = False
    truncated: bool = False
    reasoning: str = ""
    content: str | None = None
    """The completion without its reasoning, if the model's chat format has read it."""

    def without_reasoning(self) -> "Attempt":
        return self if self.content is None else replace(self, completion=self.content)


@dataclass(frozen=True, slots=True)
class Signature:
    """How a function wants to be called. It crosses from the worker, which alone loads the function."""

    names: Sequence[str]
    required: Sequence[str]
    takes_any: bool
    is_async: bool
    module: str
    """For a file, a name that changes with its content."""
    batched: bool
    """Whether it is in TRL's style: lists in, a list out."""
    reads_ids: bool

    @property
    def is_verls(self) -> bool:
        return "solution_str" in self.names or "solution_strs" in self.names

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
        names = [each.name for each in named]
        constants = getattr(getattr(function, "__code__", None), "co_consts", ())
        signature = cls(
            names=names,
            required=[each.name for each in named if each.default is each.empty],
            takes_any=any(each.kind is each.VAR_KEYWORD for each in parameters),
            is_async=any(map(inspect.iscoroutinefunction, (function, type(function).__call__))),
            module=str(getattr(function, "__module__", "")),
            batched="completions" in names or "solution_strs" in names,
            reads_ids="completion_ids" in (*names, *constants),
        )
        return replace(signature, batched=True) if _proves_batched(function, signature) else signature

    def keywords(self, columns: Collection[str]) -> list[str]:
        """All that the function could be given."""
        verls = [name + "s" * self.batched for name in _VERL_KEYWORDS] * self.is_verls
        ours = [*_KEYWORDS, *_YIELDING_KEYWORDS, *_TRL_KEYWORDS * self.batched]
        return list(dict.fromkeys([*ours, *verls, *columns]))

    def arguments(self, attempts: Sequence[Attempt]) -> dict[str, Any]:
        """The keywords of one call, which is about one attempt unless the function is batched."""
        offers = [self._offer(attempt) for attempt in attempts]
        offered = _as_lists(offers, attempts) if self.batched else offers[0]
        return {name: value for name, value in offered.items() if self.takes_any or name in self.names}

    def _offer(self, attempt: Attempt) -> dict[str, Any]:
        verls = {
            name + "s" * self.batched: attempt.columns.get(name, getattr(attempt, ours))
            for name, ours in _VERL_KEYWORDS.items()
            if self.is_verls
        }
        yielding = {name: getattr(attempt, name) for name in _YIELDING_KEYWORDS}
        yielding["step"] += attempt.is_training
        return {
            **yielding,
            **verls,
            **attempt.columns,
            **{name: getattr(attempt, name) for name in _KEYWORDS},
        }


def _proves_batched(function: Callable[..., Any], signature: Signature) -> bool:
    """`f(completion_ids, **kwargs)` fits both styles. Only TRL's gives two completions two scores."""
    names = set(signature.names)
    if (
        signature.batched
        or not signature.takes_any
        or names & {"prompt", "completion", "messages", "solution_str"}
    ):
        return False
    if names & {"completion_ids", *_TRL_KEYWORDS}:
        batched = replace(signature, batched=True)
        columns = {name: "1" for name in signature.required if name not in _TRL_KEYWORDS}
        attempt = Attempt("1", "1", answer="1", completion_ids=[1], columns=columns)
        with suppress(Exception):
            result = call(function, batched, batched.arguments([attempt, attempt]))
            scores = as_json(asyncio.run(result) if inspect.iscoroutine(result) else result)
            return isinstance(scores, list) and len(scores) == 2
    return False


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
        "trainer_state": attempts[0].step,
    }


def call(function: Callable[..., Any], signature: Signature, arguments: dict[str, Any]) -> Any:
    """In the worker, where the arguments that JSON cannot carry are made."""
    if not signature.batched:
        return function(**arguments)
    for name in ("log_extra", "log_metric"):
        if signature.takes_any or name in signature.names:
            arguments[name] = lambda *_, **__: None
    for name, role in (("prompts", "user"), ("completions", "assistant")):
        if name in arguments:
            arguments[name] = [
                Text.of(role, each) if isinstance(each, str) else each for each in arguments[name]
            ]
    if "trainer_state" in arguments:
        arguments["trainer_state"] = TrainerState(arguments["trainer_state"])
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


def read_scores(result: Any, name: str, total_key: str) -> dict[str, float]:
    """The grader's score under `name`, and each of its named scores under `name/key`."""
    if not isinstance(result, dict) or not result:
        return {name: checked_score(result, name)}
    if total_key not in result:
        parts = {f"{name}/{key}": checked_score(value, f"{name}/{key}") for key, value in result.items()}
        return {name: checked_score(math.fsum(parts.values()), name)} | parts
    # The rest is only logged, and may be a remark such as verl's "pred".
    logged = {
        f"{name}/{key}": value for key, value in result.items() if key != total_key and _is_a_score(value)
    }
    return {name: checked_score(result[total_key], f"{name}/{total_key}")} | logged


def reason_in(result: Any) -> str:
    """The texts in a grader's dict: its `reason`, and any other after its key."""
    entries = result.items() if isinstance(result, Mapping) else ()
    texts = ((key, value) for key, value in entries if isinstance(value, str) and value)
    return "\n".join(value if key == "reason" else f"{key}: {value}" for key, value in texts)


def checked_score(value: Any, name: str) -> float:
    if not _is_a_score(value):
        raise GraderError(
            f"The reward {name} returned {value!r:.80}, "
            f"which is not a finite number within ±{LARGEST_REWARD:g}."
        )
    return float(value)


def summed_notice(who: str, keys: Collection[Any], total_key: str = "reward") -> str:
    return (
        f"{who} returned the scores {', '.join(map(repr, keys)):.200}, and their sum is the reward. "
        f"To choose the reward yourself, return it under {total_key!r}; the others are then only logged."
    )


def _is_a_score(value: Any) -> bool:
    return isinstance(value, float) and abs(value) <= LARGEST_REWARD
