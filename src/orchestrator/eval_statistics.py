"""The figures of an evaluation. The problem is the unit: rollouts of one problem are not independent."""

import math
from collections.abc import Collection, Sequence
from statistics import NormalDist, fmean, stdev

from ..core.records import Group

_Z = NormalDist().inv_cdf(0.975)


def measure(groups: Sequence[Group], pass_threshold: float) -> dict[str, float]:
    """A rollout without a reward is counted, and enters no other figure."""
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    scored = [rollout for rollout in rollouts if rollout.reward is not None]
    means = [mean for group in groups if (mean := group.mean_reward) is not None]
    figures: dict[str, float] = {
        "problems": len(means),
        "rollouts": len(rollouts),
        "failed": len(rollouts) - len(scored),
    }
    if not means:
        return figures
    figures["reward/mean"] = fmean(means)
    if len(means) > 1:
        low, high = confidence_interval(means)
        floor, ceiling = reward_scale([reward for group in groups for reward in group.rewards])
        figures["reward/ci_low"], figures["reward/ci_high"] = max(low, floor), min(high, ceiling)
    for k in _sizes(max(len(group.rewards) for group in groups)):
        figures[f"pass@{k}"] = fmean(
            pass_at_k(len(group.rewards), sum(reward >= pass_threshold for reward in group.rewards), k)
            for group in groups
            if len(group.rewards) >= k
        )
    figures["truncated"] = fmean(rollout.finish_reason == "length" for rollout in scored)
    for name in sorted({name for rollout in scored for name in rollout.scores}):
        figures[f"scores/{name}"] = fmean(
            rollout.scores[name] for rollout in scored if name in rollout.scores
        )
    return figures


def part_labels(scores: Collection[str]) -> dict[str, str]:
    """The scores that are parts of a reward, each with its label. A lone grader's own score is the whole."""
    if len({name.partition("/")[0] for name in scores}) > 1:
        return {name: name for name in scores}
    return {name: name.partition("/")[2] for name in scores if "/" in name}


def pass_at_k(tries: int, passes: int, k: int) -> float:
    """The chance that k of the tries, drawn without replacement, hold a pass: an unbiased estimate."""
    return 1 - math.comb(tries - passes, k) / math.comb(tries, k)


def reward_scale(rewards: Sequence[float]) -> tuple[float, float]:
    """The lowest and highest reward: 0 and 1, unless some lie beyond. Penalties alone end at 0."""
    lowest, highest = min(rewards), max(rewards)
    return min(lowest, 0.0), 0.0 if lowest < 0 and highest <= 0 else max(highest, 1.0)


def confidence_interval(values: Sequence[float]) -> tuple[float, float]:
    """A 95% interval for the mean: Wilson's for zeros and ones, where Student's can collapse to a point."""
    count, mean = len(values), fmean(values)
    if all(value in (0, 1) for value in values):
        shrink = 1 + _Z**2 / count
        centre = (mean + _Z**2 / (2 * count)) / shrink
        half = _Z * math.sqrt(mean * (1 - mean) / count + _Z**2 / (4 * count**2)) / shrink
        return max(0.0, min(centre - half, mean)), min(1.0, max(centre + half, mean))
    half = _student_quantile(count - 1) * stdev(values) / math.sqrt(count)
    return mean - half, mean + half


def _student_quantile(freedom: int) -> float:
    """The 97.5% point of Student's t. The series is good to 0.001 from 5 degrees of freedom on."""
    if freedom < 5:
        return (12.706, 4.303, 3.182, 2.776)[freedom - 1]
    terms = (
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
        (79 * _Z**9 + 776 * _Z**7 + 1482 * _Z**5 - 1920 * _Z**3 - 945 * _Z) / 92160,
    )
    return _Z + math.fsum(term / freedom**power for power, term in enumerate(terms, 1))


def _sizes(most: int) -> list[int]:
    """The k of each pass@k: the powers of two, and `most`."""
    return sorted({most, *(2**power for power in range(most.bit_length()))})
