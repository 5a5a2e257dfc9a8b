"""PPO: several epochs of clipped updates over a store of the step's experience."""

import json
import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...core.records import Sample, Trace
from ...core.seeds import derive_seed
from ...core.stateful import Slot, Snapshot, Stateful, json_snapshot, read_json_snapshot
from ...model.heads import ValueHead
from ..batching.packing import MicroBatch
from ..batching.passes import Passes, read_batch
from ..batching.segments import Piece
from ..config import ClipLossConfig, PPOConfig
from ..trlx import PPORLBatch, PPORolloutStorage
from .base import Gradient, GradientReport, Objective
from .experience import Experience, make_experience
from .losses import LossInputs, TokenLosses, token_losses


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
    def __init__(
        self, config: PPOConfig, passes: Passes, head: ValueHead, *, entropy_coef: float, seed: int
    ) -> None:
        self._config, self._passes, self._head, self._seed = config, passes, head, seed
        self._clip = ClipLossConfig(
            epsilon_low=config.epsilon, epsilon_high=config.epsilon, entropy_coef=entropy_coef
        )
        self._kl = KLControl(config)
        self._store = PPORolloutStorage(pad_token_id=0)

    def parts(self) -> dict[str, Stateful]:
        return {"kl": self._kl, "store": self._store}

    def gradients(
        self, samples: Sequence[Sample], step: int, cancelled: threading.Event
    ) -> Iterator[Gradient]:
        config = self._config
        experience = make_experience(
            config, self._kl.coefficient, self._passes, self._head, samples, cancelled
        )
        # A store of its own until the step is sure to finish.
        store = PPORolloutStorage(pad_token_id=0)
        store.push(experience.elements)
        if not len(store):
            yield lambda cancelled: GradientReport(0)
        for epoch in range(config.epochs if len(store) else 0):
            size, seed = (
                math.ceil(len(store) / config.minibatches),
                derive_seed(self._seed, "ppo", step, epoch),
            )
            for index, minibatch in enumerate(store.create_loader(size, shuffle=True, seed=seed)):
                yield partial(self._accumulate, minibatch, experience if epoch == index == 0 else None)
        self._store.clear_history()
        self._store.push(experience.elements)
        self._kl.adapt(experience.metrics.get("kl/rollout", math.nan), len(samples))

    def _accumulate(
        self, minibatch: PPORLBatch, to_report: Experience | None, cancelled: threading.Event
    ) -> GradientReport:
        pieces = _pieces(minibatch)
        report = GradientReport(sum(len(piece.positions) for piece in pieces))
        if to_report is not None:
            report.metrics, report.computed_tokens = to_report.metrics, to_report.computed_tokens
        for batch in self._passes.over(pieces, cancelled):
            result = self._losses(minibatch, batch)
            report.add(batch, result.losses / report.trainable_tokens, result.metrics)
        return report

    def _losses(self, minibatch: PPORLBatch, batch: MicroBatch) -> TokenLosses:
        def stored(column: Tensor | None) -> Tensor:
            assert column is not None
            return self._passes.gather(batch, lambda row: column[row][minibatch.action_mask[row]])

        reading = read_batch(self._passes.policy, batch)
        scores = self._passes.policy.head.score(reading.states, reading.targets)
        inputs = LossInputs(
            scores.logprobs, scores.entropies, stored(minibatch.logprobs), stored(minibatch.advantages)
        )
        policy, values = token_losses(self._clip, inputs), reading.by_token(self._head(reading.states))
        critic = value_losses(
            values, stored(minibatch.values), stored(minibatch.returns), self._config.value_clip
        )
        metrics = {**policy.metrics, "loss/policy": policy.losses, "loss/value": critic, "value": values}
        # Here the ratio is to the step's first weights, not to the sampler's.
        metrics["update_kl"] = metrics.pop("mismatch_kl")
        return TokenLosses(policy.losses + self._config.value_coef * critic, metrics)


def _pieces(minibatch: PPORLBatch) -> list[Piece]:
    """The rows without their padding, so that they can share prefixes again."""
    token_ids = torch.cat([minibatch.query_tensors, minibatch.response_tensors], dim=1)
    trainable = torch.cat([torch.zeros_like(minibatch.query_tensors).bool(), minibatch.action_mask], dim=1)
    pieces = []
    for row, real in enumerate(minibatch.attention_mask):
        ids, mask = tuple(token_ids[row][real].tolist()), trainable[row][real]
        positions = tuple(mask.nonzero()[:, 0].tolist())
        trace = Trace(ids, tuple(mask.tolist()), (0.0,) * len(ids))
        pieces.append(Piece(row, trace, positions, ids[: positions[-1]], 0, minibatch.temperatures[row]))
    return pieces
