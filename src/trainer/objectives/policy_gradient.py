"""GRPO and RLOO: one update by a policy loss, on advantages that each rollout brings with it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..batching.packing import MicroBatch
from ..batching.passes import Passes, by_segment, score_batch
from ..batching.segments import Segment, TrainBatch
from ..config import LossConfig, TrainerConfig
from .base import Objective, TokenLosses

# Far beyond any clip, and small enough that a clipped token's gradient is 0, not 0 times infinity.
MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class LossInputs:
    """One value for each trainable token of a pass."""

    logprobs: Tensor
    entropies: Tensor
    sampler_logprobs: Tensor
    advantages: Tensor
    rollout_log_ratios: Tensor | None = None
    """The mean of log(trainer / sampler) over the token's whole rollout, for gspo."""
    reference_logprobs: Tensor | None = None


def token_losses(config: LossConfig, tokens: LossInputs) -> TokenLosses:
    losses, clipped = _policy_losses(config, tokens)
    log_ratios = tokens.logprobs.detach() - tokens.sampler_logprobs
    metrics = {
        "entropy": tokens.entropies.detach(),
        "mismatch_kl": kl_estimate(log_ratios.clamp(max=MAX_LOG_RATIO)),
        "clip_share": clipped.float(),
    }
    if tokens.reference_logprobs is not None:
        kl = kl_estimate(tokens.reference_logprobs - tokens.logprobs)
        losses = losses + config.kl_coef * kl
        metrics["kl"] = kl.detach()
    if config.entropy_coef:
        losses = losses - config.entropy_coef * tokens.entropies
    return TokenLosses(losses, metrics)


def divisor(config: LossConfig, *, own_tokens: int, step_tokens: int, step_rollouts: int) -> int:
    """What a rollout's summed token losses are divided by, so that the step's loss is a plain sum."""
    if config.norm_type in (None, "token"):
        return step_tokens
    return step_rollouts * (config.norm_length or own_tokens)


def _policy_losses(config: LossConfig, tokens: LossInputs) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether the cap or the clip changed it."""
    log_ratios = tokens.logprobs - tokens.sampler_logprobs
    if config.type == "gspo":
        assert tokens.rollout_log_ratios is not None
        # The rollout's ratio in value, the token's own in gradient. Summed over a rollout, that is the
        # gradient of the rollout's ratio, even if its tokens lie in several passes.
        log_ratios = tokens.rollout_log_ratios + (tokens.logprobs - tokens.logprobs.detach())
    ratios = log_ratios.clamp(max=MAX_LOG_RATIO).exp()
    if config.type == "ratio":
        weights = ratios.detach().clamp(max=config.clip_ratio)
        return -weights * tokens.advantages * tokens.logprobs, ratios > config.clip_ratio
    free = ratios * tokens.advantages
    bounded = ratios.clamp(1 - config.epsilon_low, 1 + config.epsilon_high) * tokens.advantages
    clipped = bounded < free
    return -torch.where(clipped, bounded, free), clipped


def kl_estimate(log_ratios: Tensor) -> Tensor:
    return torch.expm1(log_ratios) - log_ratios


class PolicyGradient(Objective):
    def __init__(self, config: TrainerConfig, passes: Passes, seed: int) -> None:
        super().__init__(config, passes, seed)
        self._config = config.loss

    def minibatches(self, batch: TrainBatch, step: int) -> Iterator[TrainBatch]:
        config, segments = self._config, batch.segments
        lengths: Counter[int] = Counter()
        for segment in segments:
            lengths[segment.rollout] += len(segment.positions)
        if not (config.kl_coef or config.entropy_coef):
            segments = [segment for segment in segments if any(segment.columns["advantages"])]
        if config.type == "gspo":
            segments = self._with_split_log_ratios(segments, lengths)
        divisors = {
            rollout: divisor(
                config, own_tokens=own, step_tokens=batch.trainable_tokens, step_rollouts=len(lengths)
            )
            for rollout, own in lengths.items()
        }
        yield replace(
            batch, segments=[each.with_columns(divisors=divisors[each.rollout]) for each in segments]
        )

    def losses(self, batch: MicroBatch) -> TokenLosses:
        passes = self._passes
        reference_logprobs = passes.reference_logprobs(batch)
        scores, sampler_logprobs = score_batch(passes.policy, batch), passes.column(batch, "sampler_logprobs")
        tokens = LossInputs(
            scores.logprobs,
            scores.entropies,
            sampler_logprobs,
            passes.column(batch, "advantages"),
            reference_logprobs=reference_logprobs,
        )
        if self._config.type == "gspo":
            log_ratios = _rollout_log_ratios(batch, scores.logprobs.detach() - sampler_logprobs)
            tokens = replace(tokens, rollout_log_ratios=log_ratios)
        return token_losses(self._config, tokens)

    def divisors(self, batch: MicroBatch, whole: TrainBatch) -> Tensor:
        return self._passes.column(batch, "divisors")

    def _with_split_log_ratios(
        self, segments: Sequence[Segment], lengths: Mapping[int, int]
    ) -> list[Segment]:
        """The mean log-ratio of a rollout with several segments, which may lie in several passes."""

        def log_ratios(batch: MicroBatch) -> Tensor:
            logprobs = score_batch(self._passes.policy, batch).logprobs
            return logprobs - self._passes.column(batch, "sampler_logprobs")

        split = [segment for segment in segments if len(segment.positions) < lengths[segment.rollout]]
        means: defaultdict[int, float] = defaultdict(float)
        for segment, part in zip(split, self._passes.collect(split, log_ratios), strict=True):
            means[segment.rollout] += part.sum().item() / lengths[segment.rollout]
        return [
            each.with_columns(rollout_log_ratios=means[each.rollout]) if each.rollout in means else each
            for each in segments
        ]


def _rollout_log_ratios(batch: MicroBatch, log_ratios: Tensor) -> Tensor:
    values: list[float] = []
    for segment, own in by_segment(batch, log_ratios.cpu()):
        values += segment.columns.get("rollout_log_ratios") or [own.sum().item() / len(own)] * len(own)
    return torch.tensor(values, dtype=torch.float32, device=log_ratios.device)
