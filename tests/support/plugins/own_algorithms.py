"""Losses and advantages as users write them, mistakes included."""

import torch


def softest(logprobs, entropies, reference_logprobs, advantages, scale):
    """Each token's loss depends on all the others of its rollout, and on their order."""
    weights = torch.softmax((logprobs - reference_logprobs).cumsum(0) + entropies, 0)
    metrics = {"length": len(logprobs), "weight": weights}
    return -scale * weights * (advantages + 0.5) * logprobs, metrics


def in_place(logprobs, sampler_logprobs, advantages):
    sampler_logprobs -= logprobs.detach()
    return -advantages * logprobs if advantages[0] > 0 else torch.zeros_like(logprobs)


def beyond_a_bound(logprobs, sampler_logprobs, advantages):
    return -advantages * logprobs + ((logprobs - sampler_logprobs).abs() - 2).relu()


def by_position(logprobs, advantages):
    """For at most 16 tokens, and with nothing to learn from the first 4."""
    weights = torch.tensor([0.0] * 4 + [1.0] * 12)
    return -advantages * logprobs * weights[: len(logprobs)]


def breaks_on_four_tokens(logprobs, advantages):
    return -advantages * logprobs / (len(logprobs) - 4)


def averaged(logprobs, advantages):
    return -(advantages * logprobs).mean()


def detached(logprobs, advantages):
    return -advantages * logprobs.detach()


def standardised(logprobs, advantages):
    return -advantages * logprobs / logprobs.detach().std()


def steep(logprobs, sampler_logprobs):
    return (logprobs - sampler_logprobs).square().sqrt()


def misspelt(log_probs):
    return log_probs


def chatty(logprobs):
    return logprobs, {"remark": "fine"}


def shortest_first(rewards, rollouts):
    lengths = [rollout.sampled_tokens for rollout in rollouts]
    values = [
        reward - max(rewards) / 2 - length / 100 for reward, length in zip(rewards, lengths, strict=True)
    ]
    return torch.tensor(values), {"longest": max(lengths)}


def one_number(rewards):
    return max(rewards)


def z_scores(rewards):
    values = torch.tensor(rewards)
    return (values - values.mean()) / values.std()


def taught(logprobs, sampler_logprobs, teacher_logprobs, advantages):
    ratios = (logprobs.detach() - sampler_logprobs).exp().clamp(max=4)
    return -ratios * (advantages + teacher_logprobs - logprobs.detach()) * logprobs


def late_term(logprobs, advantages):
    """Only a long rollout learns without an advantage."""
    return -logprobs * (advantages - 0.1 * (torch.arange(len(logprobs)) > 4000))
