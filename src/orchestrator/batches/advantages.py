"""From a group's rewards to its advantages. The built-in ones are written as a user's own would be."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from ...core.errors import RunError, UserError
from ...core.functions import BadResult, KeywordFunction, load_function
from ...core.plugins import describe_error
from ...core.records import LARGEST_REWARD, Rollout


def grpo(rewards: list[float]) -> list[float]:
    mean, spread = fmean(rewards), stdev(rewards) + 1e-4
    return [(reward - mean) / spread for reward in rewards]


def drgrpo(rewards: list[float]) -> list[float]:
    mean = fmean(rewards)
    return [reward - mean for reward in rewards]


def drgrpo_negclipped(rewards: list[float]) -> list[float]:
    return [max(advantage, 0.0) for advantage in drgrpo(rewards)]


def rloo(rewards: list[float]) -> list[float]:
    return [advantage * len(rewards) / (len(rewards) - 1) for advantage in drgrpo(rewards)]


def opo(rewards: list[float], rollouts: list[Rollout]) -> list[float]:
    lengths = [rollout.sampled_tokens for rollout in rollouts]
    weighted = sum(reward * length for reward, length in zip(rewards, lengths, strict=True))
    baseline = weighted / sum(lengths) if any(lengths) else fmean(rewards)
    return [reward - baseline for reward in rewards]


def maxrl(rewards: list[float]) -> list[float]:
    if min(rewards) < 0:
        raise BadResult("divides by the mean reward, so no reward may be negative")
    mean = fmean(rewards)
    return [(reward - mean) / mean if mean else 0.0 for reward in rewards]


def pair(rewards: list[float]) -> list[float]:
    """DPO's: 1 for the first of the best, and -1 for the first of the worst."""
    sides = {rewards.index(max(rewards)): 1.0, rewards.index(min(rewards)): -1.0}
    return [sides.get(index, 0.0) for index in range(len(rewards))]


_BUILT_IN: Mapping[str, Callable[..., list[float]]] = {
    each.__name__.replace("_", "-"): each
    for each in (grpo, drgrpo, drgrpo_negclipped, rloo, opo, maxrl, pair)
}


class AdvantageFailed(RunError):
    """The batch's groups are kept, and a resume asks for their advantages again."""


class AdvantageFunction:
    def __init__(self, name: str) -> None:
        self._is_own = name not in _BUILT_IN
        function = load_function(name) if self._is_own else _BUILT_IN[name]
        self._function = KeywordFunction.of(function, f"The advantage {name}", ("rewards", "rollouts"))

    def __call__(
        self, rewards: Sequence[float], rollouts: Sequence[Rollout], *, group_size: int
    ) -> tuple[list[float], dict[str, float]]:
        """The advantages of those of a group's rollouts that have a reward, and the function's metrics."""
        # Exactly zero: rounding in a mean would make the trainer compute a gradient of nothing.
        is_level = not self._is_own and len(set(rewards)) < 2
        # A function that compares rollouts would end the run when all but one of them have failed.
        if is_level or len(rewards) < min(group_size, 2):
            return [0.0] * len(rewards), {}
        label, where = self._function.label, f"on the rewards {list(rewards)!r:.200}"
        try:
            advantages, metrics = self._function({"rewards": list(rewards), "rollouts": list(rollouts)})
            named = {f"custom/{name}": _as_metric(name, value) for name, value in metrics.items()}
            return _as_advantages(advantages, len(rewards)), named
        except BadResult as error:
            raise AdvantageFailed(f"{label} {error}. It was called {where}.") from None
        except (Exception, SystemExit) as error:
            raise AdvantageFailed(f"{label} failed {where}: {describe_error(error)}") from error

    def check(self, group_size: int) -> None:
        """Try it on made-up rewards. Rollouts cannot be made up, since it may read any of their scores."""
        if "rollouts" in self._function.names:
            return
        try:
            for rewards in ([1.0] + [0.5] * (group_size - 1), [1.0] * group_size):
                self(rewards, (), group_size=group_size)
        except AdvantageFailed as error:
            raise UserError(f"{error}\nThose were made up, to try the advantage before the run.") from error


def _as_advantages(result: Any, count: int) -> list[float]:
    values = result.tolist() if hasattr(result, "tolist") else result
    is_list = isinstance(values, list | tuple) and all(hasattr(value, "__float__") for value in values)
    if not is_list or len(values) != count:
        raise BadResult(f"must return a list of {count} numbers, but returned {result!r:.80}")
    advantages = [float(value) for value in values]
    for value in advantages:
        if math.isnan(value) or abs(value) > 2 * LARGEST_REWARD:
            raise BadResult(f"returned {value}, which is not a finite number within ±{LARGEST_REWARD:g}")
    return advantages


def _as_metric(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise BadResult(f"returned {value!r:.60} as the metric {name}, which is not a number") from None
