"""How much better than its group each rollout did."""

from collections.abc import Callable, Sequence
from statistics import fmean, stdev
from typing import Literal

from rlcore.records import Rollout

AdvantageType = Literal["grpo", "drgrpo", "drgrpo-negclipped", "rloo", "opo"]


def advantage_function(kind: AdvantageType, group: Sequence[Rollout]) -> Callable[[float], float]:
    """Maps a reward in `group` to its advantage. Rollouts without a reward stay out of the baseline."""
    scored = [(rollout.reward, rollout.sampled_tokens) for rollout in group if rollout.reward is not None]
    rewards = [reward for reward, _ in scored]
    # Exactly zero: rounding in a mean would make the trainer compute a gradient of nothing.
    if len(set(rewards)) < 2:
        return lambda reward: 0.0
    mean = fmean(rewards)
    match kind:
        case "grpo":
            spread = stdev(rewards) + 1e-4
            return lambda reward: (reward - mean) / spread
        case "drgrpo":
            return lambda reward: reward - mean
        case "drgrpo-negclipped":
            return lambda reward: max(reward - mean, 0.0)
        case "rloo":
            return lambda reward: (reward - mean) * len(rewards) / (len(rewards) - 1)
        case "opo":
            tokens = sum(length for _, length in scored)
            baseline = sum(reward * length for reward, length in scored) / tokens if tokens else mean
            return lambda reward: reward - baseline
