"""Reading what a `score` method returned."""

import math
import reprlib
from collections.abc import Mapping

from orchestrator.environments.base import Score


class NoReward(Exception):
    """A verdict that is not a finite number."""


def read_verdict(verdict: object) -> Score:
    if isinstance(verdict, Exception):
        raise verdict
    if isinstance(verdict, Score):
        return Score(_number(verdict.reward, "The reward"), _logged(verdict.parts))
    if not isinstance(verdict, Mapping) or not verdict:
        return Score(_number(verdict, "The reward"))
    if "reward" in verdict:
        parts = {name: value for name, value in verdict.items() if name != "reward"}
        return Score(_number(verdict["reward"], "The reward"), _logged(parts))
    parts = {str(name): _number(value, f"The score {name!r}") for name, value in verdict.items()}
    return Score(_number(sum(parts.values()), "The sum of the scores"), parts)


def _logged(parts: Mapping[str, object]) -> dict[str, float]:
    """Parts that are only logged may be missing from a rollout without costing it its reward."""
    numbers = {str(name): _as_float(value) for name, value in parts.items()}
    return {name: number for name, number in numbers.items() if math.isfinite(number)}


def _number(value: object, what: str) -> float:
    number = _as_float(value)
    if not math.isfinite(number):
        raise NoReward(f"{what} is {reprlib.repr(value)}, not a finite number.")
    return number


def _as_float(value: object) -> float:
    try:
        return float(value) if hasattr(value, "__float__") and not isinstance(value, str) else math.nan
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return math.nan
