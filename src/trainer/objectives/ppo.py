"""PPO: advantages by GAE from a value head, and then several epochs of clipped updates."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from ...core.seeds import derive_seed
from ...core.stateful import Slot, Snapshot, Stateful, json_snapshot, read_json_snapshot
from ...model.heads import ValueHead
from ..batching.packing import MicroBatch
from ..batching.passes import Passes, read_batch
from ..batching.segments import Segment, TrainBatch
from ..config import ClipLossConfig, PPOConfig, TrainerConfig
from .base import Objective, TokenLosses
from .loss_function import LossFunction
from .losses import MAX_LOG_RATIO
from .policy_gradient import kl_estimate, with_penalties

_MAX_IMPORTANCE = 4.0


def generalised_advantages(rewards: Tensor, values: Tensor, *, gamma: float, lam: float) -> Tensor:
    """GAE over one episode's actions. Nothing follows the last."""
    next_values = torch.cat([values[1:], values.new_zeros(1)])
    advantages, later = [], 0.0
    for surprise in reversed((rewards + gamma * next_values - values).tolist()):
        later = surprise + gamma * lam * later
        advantages.append(later)
    return torch.tensor(advantages[::-1], dtype=values.dtype)


def whiten(values: Tensor) -> Tensor:
    variance = values.var() if len(values) > 1 else values.new_zeros(())
    return (values - values.mean()) * torch.rsqrt(variance + 1e-8)


def value_losses(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    bounded = values.clamp(old_values - clip, old_values + clip)
    return 0.5 * torch.maximum((values - returns).square(), (bounded - returns).square())


@dataclass
class KLControl:
    """The weight of the KL penalty. Only its factor is state, so that a new `kl_coef` takes effect."""

    config: PPOConfig
    factor: float = 1.0

    @property
    def coefficient(self) -> float:
        return self.config.kl_coef * (1.0 if self.config.kl_target is None else self.factor)

    def adapt(self, kl: float, rollouts: int) -> None:
        if self.config.kl_target is not None and math.isfinite(kl):
            error = min(max(kl / self.config.kl_target - 1, -0.2), 0.2)
            self.factor *= 1 + error * min(rollouts / self.config.kl_horizon, 1)

    def snapshot(self) -> Snapshot:
        return json_snapshot(json.dumps({"factor": self.factor}))

    def restore(self, slot: Slot) -> None:
        self.factor = json.loads(read_json_snapshot(slot))["factor"]


class PPO(Objective):
    heads: ValueHead

    def __init__(self, config: TrainerConfig, passes: Passes, seed: int) -> None:
        super().__init__(config, passes, seed)
        self._config, self._seed = config.ppo or PPOConfig(), seed
        self.heads = ValueHead(self._head_sizes()[0]).to(passes.policy.model.device)
        epsilon, entropy_coef = self._config.epsilon, config.loss.entropy_coef
        self._clip = ClipLossConfig(epsilon_low=epsilon, epsilon_high=epsilon, entropy_coef=entropy_coef)
        self._loss = LossFunction(self._clip)
        self._kl = KLControl(self._config)
        self._metrics: dict[str, float] = {}
        self._rollouts = 0

    def minibatches(self, batch: TrainBatch, step: int) -> Iterator[TrainBatch]:
        self._metrics = {}
        if not batch.segments:
            yield batch
            return
        segments = self._with_advantages(batch.segments)
        for epoch in range(self._config.epochs):
            generator = torch.Generator().manual_seed(derive_seed(self._seed, "ppo", step, epoch))
            order = torch.randperm(len(segments), generator=generator)
            for part in order.tensor_split(min(self._config.minibatches, len(segments))):
                yield TrainBatch.of([segments[index] for index in part.tolist()])

    def losses(self, batch: MicroBatch) -> TokenLosses:
        old_logprobs, old_values, advantages, returns = (
            self._passes.column(batch, name)
            for name in ("old_logprobs", "old_values", "advantages", "returns")
        )
        reading = read_batch(self._passes.policy, batch)
        scores = self._passes.policy.head.score(reading.states, reading.targets)
        tokens = {
            "logprobs": scores.logprobs,
            "entropies": scores.entropies,
            "sampler_logprobs": old_logprobs,
            "advantages": advantages,
        }
        policy = with_penalties(self._clip, self._loss(tokens), tokens)
        values = reading.by_token(self.heads(reading.states))
        critic = value_losses(values, old_values, returns, self._config.value_clip)
        metrics = {**policy.metrics, "loss/policy": policy.losses, "loss/value": critic, "value": values}
        # Here the ratio is to the step's first weights, not to the sampler's.
        metrics["update_kl"] = metrics.pop("mismatch_kl")
        return TokenLosses(policy.losses + self._config.value_coef * critic, metrics)

    def after_update(self, step: int) -> None:
        self._kl.adapt(self._metrics.get("kl/rollout", math.nan), self._rollouts)

    def metrics(self) -> dict[str, float]:
        return self._metrics

    def parts(self) -> dict[str, Stateful]:
        return {"kl": self._kl}

    def _with_advantages(self, segments: Sequence[Segment]) -> list[Segment]:
        """By the weights at the step's start, and over whole rollouts, however they are cut."""
        config, kl_coef = self._config, self._kl.coefficient
        assessed = torch.cat(self._passes.collect(segments, self._assess))
        logprobs, values, over_reference, over_sampler, rewards = assessed.T.contiguous()
        lengths = [
            sum(len(segment.positions) for segment in own)
            for _, own in groupby(segments, lambda segment: segment.rollout)
        ]
        by_rollout = zip(
            (rewards - kl_coef * over_reference).split(lengths), values.split(lengths), strict=True
        )
        advantages = torch.cat(
            [generalised_advantages(*own, gamma=config.gamma, lam=config.lam) for own in by_rollout]
        )
        over_sampler = over_sampler.clamp(max=MAX_LOG_RATIO)
        self._rollouts, self._metrics = len(lengths), {"mismatch_kl": kl_estimate(over_sampler).mean().item()}
        if self._passes.reference is not None:
            kl = kl_estimate((-over_reference).clamp(max=MAX_LOG_RATIO))
            self._metrics |= {
                "kl": kl.mean().item(),
                "kl/rollout": kl.sum().item() / len(lengths),
                "kl/coef": kl_coef,
            }
        columns = {
            "old_logprobs": logprobs,
            "old_values": values,
            # The clip is around the step's first weights. This corrects for a sampler that had older ones,
            # or that saw more than a window.
            "advantages": whiten(advantages) * over_sampler.exp().clamp(max=_MAX_IMPORTANCE),
            "returns": advantages + values,
        }
        parts = torch.stack(list(columns.values())).split([len(each.positions) for each in segments], dim=1)
        return [
            segment.with_columns(**dict(zip(columns, part.tolist(), strict=True)))
            for segment, part in zip(segments, parts, strict=True)
        ]

    def _assess(self, batch: MicroBatch) -> Tensor:
        passes = self._passes
        reference = passes.reference_logprobs(batch)
        reading = read_batch(passes.policy, batch)
        logprobs = passes.policy.head.score(reading.states, reading.targets).logprobs
        columns = [
            logprobs,
            reading.by_token(self.heads(reading.states)),
            logprobs - (logprobs if reference is None else reference),
            logprobs - passes.column(batch, "sampler_logprobs"),
            passes.column(batch, "rewards"),
        ]
        return torch.stack(columns, dim=1)
