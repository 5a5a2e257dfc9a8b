"""GRPO, RLOO and distillation: one update by a policy loss, on advantages from rewards or a teacher."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter

import torch
from torch import Tensor

from ..batching.packing import MicroBatch
from ..batching.passes import Passes, score_batch
from ..batching.segments import TrainBatch
from ..config import LossConfig, TrainerConfig
from .base import Objective, TokenLosses
from .loss_function import LossFunction
from .losses import MAX_LOG_RATIO
from .wholes import Columns, Wholes, place_of


def with_penalties(config: LossConfig, policy: TokenLosses, tokens: Columns) -> TokenLosses:
    """Add the KL penalty and the entropy bonus, and the metrics that every policy loss has."""
    losses, log_ratios = policy.losses, tokens["logprobs"].detach() - tokens["sampler_logprobs"]
    metrics = {
        "entropy": tokens["entropies"].detach(),
        "mismatch_kl": kl_estimate(log_ratios.clamp(max=MAX_LOG_RATIO)),
        **policy.metrics,
    }
    if config.kl_coef:
        kl = kl_estimate(tokens["reference_logprobs"] - tokens["logprobs"])
        losses = losses + config.kl_coef * kl
        metrics["kl"] = kl.detach()
    if config.entropy_coef:
        losses = losses - config.entropy_coef * tokens["entropies"]
    return replace(policy, losses=losses, metrics=metrics)


def divisor(config: LossConfig, *, own_tokens: int, step_tokens: int, step_rollouts: int) -> int:
    """What a rollout's summed token losses are divided by, so that the step's loss is a plain sum."""
    if config.norm_type in (None, "token"):
        return step_tokens
    return step_rollouts * (config.norm_length or own_tokens)


def kl_estimate(log_ratios: Tensor) -> Tensor:
    return torch.expm1(log_ratios) - log_ratios


class PolicyGradient(Objective):
    _wholes: Wholes

    def __init__(self, config: TrainerConfig, passes: Passes, seed: int) -> None:
        super().__init__(config, passes, seed)
        self._config, self._loss, device = config.loss, LossFunction(config.loss), passes.policy.model.device
        self._loss.check(device)
        self._has_teacher, self._teacher_coef = bool(config.teacher), config.teacher and config.teacher.coef
        has_other_terms = config.loss.kl_coef or config.loss.entropy_coef or self._teacher_coef
        self._needs_advantage = not has_other_terms and self._loss.needs_advantage(device)

    def minibatches(self, batch: TrainBatch, step: int) -> Iterator[TrainBatch]:
        lengths: Counter[int] = Counter()
        for segment in batch.segments:
            lengths[segment.rollout] += len(segment.positions)
        divisors = {
            rollout: divisor(
                self._config, own_tokens=own, step_tokens=batch.trainable_tokens, step_rollouts=len(lengths)
            )
            for rollout, own in lengths.items()
        }
        segments = [
            each.with_columns(divisors=divisors[each.rollout])
            for each in batch.segments
            if not self._needs_advantage or any(each.columns["advantages"])
        ]
        key = place_of if self._loss.is_tokenwise else attrgetter("rollout")
        names = list(dict.fromkeys(("logprobs", "advantages", *self._loss.columns)))
        self._wholes = Wholes(self._passes, segments, key, self._read, names)
        yield replace(batch, segments=segments)

    def losses(self, batch: MicroBatch) -> TokenLosses:
        tokens = self._read(batch)
        result = with_penalties(self._config, self._wholes.losses(batch, tokens, self._loss), tokens)
        if self._has_teacher:
            result.metrics["teacher_kl"] = tokens["logprobs"].detach() - tokens["teacher_logprobs"]
        return result

    def divisors(self, batch: MicroBatch, whole: TrainBatch) -> Tensor:
        return self._passes.column(batch, "divisors")

    def _read(self, batch: MicroBatch) -> Columns:
        passes = self._passes
        tokens = {name: passes.column(batch, name) for name in ("sampler_logprobs", "advantages")}
        if (reference_logprobs := passes.reference_logprobs(batch)) is not None:
            tokens["reference_logprobs"] = reference_logprobs
        scores = score_batch(passes.policy, batch)
        if self._has_teacher:
            tokens["teacher_logprobs"] = passes.column(batch, "teacher_logprobs")
        if self._teacher_coef:
            tokens["advantages"] += self._teacher_coef * (
                tokens["teacher_logprobs"] - scores.logprobs.detach()
            )
        return {**tokens, "logprobs": scores.logprobs, "entropies": scores.entropies}
