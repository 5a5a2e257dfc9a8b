"""The default loss and advantage, as plain functions to start from. See docs/own-algorithms.md."""

from statistics import fmean, stdev


def loss(logprobs, sampler_logprobs, advantages, cap=4.0):
    """Each argument has a value for every trained token of one rollout, and so has the result."""
    ratios = (logprobs.detach() - sampler_logprobs).exp()
    return -ratios.clamp(max=cap) * advantages * logprobs, {"capped": ratios > cap}


def advantage(rewards):
    """Gets the rewards of one group. A rollout whose advantage is exactly 0 is not computed."""
    if len(set(rewards)) == 1:
        return [0.0] * len(rewards)
    mean, spread = fmean(rewards), stdev(rewards) + 1e-4
    return [(reward - mean) / spread for reward in rewards]
