"""GRPO and RLOO: one gradient of a policy loss, on advantages that each rollout brings with it."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...core.records import Sample
from ..batching.packing import MicroBatch
from ..batching.passes import Passes, by_piece, results_by_piece, score_batch
from ..batching.segments import Piece
from ..config import LossConfig
from .base import Gradient, GradientReport, Objective
from .losses import LossInputs, divisor, token_losses


@dataclass(frozen=True)
class PolicyGradient(Objective):
    config: LossConfig
    passes: Passes

    def gradients(
        self, samples: Sequence[Sample], step: int, cancelled: threading.Event
    ) -> Iterator[Gradient]:
        yield partial(self._accumulate, samples)

    def _accumulate(self, samples: Sequence[Sample], cancelled: threading.Event) -> GradientReport:
        pieces = self.passes.pieces(samples)
        lengths: Counter[int] = Counter()
        for piece in pieces:
            lengths[piece.rollout] += len(piece.positions)
        trainable = lengths.total()
        divisors = {
            rollout: divisor(self.config, own_tokens=own, step_tokens=trainable, step_rollouts=len(lengths))
            for rollout, own in lengths.items()
        }
        if not (self.config.kl_coef or self.config.entropy_coef):
            pieces = [piece for piece in pieces if samples[piece.rollout].advantage != 0]
        split_ratios = self._split_log_ratios(pieces, lengths, cancelled)

        report = GradientReport(trainable)
        for batch in self.passes.over(pieces, cancelled):
            result = token_losses(self.config, self._loss_inputs(batch, samples, split_ratios))
            shares = result.losses / self._by_token(batch, [divisors[p.rollout] for p in batch.pieces])
            report.add(batch, shares, result.metrics)
        return report

    def _loss_inputs(
        self, batch: MicroBatch, samples: Sequence[Sample], split_ratios: Mapping[int, float]
    ) -> LossInputs:
        reference_logprobs, rollout_log_ratios = self.passes.reference_logprobs(batch), None
        scores, sampler_logprobs = score_batch(self.passes.policy, batch), self.passes.sampler_logprobs(batch)
        if self.config.type == "gspo":
            sums = _sums_by_piece(batch, scores.logprobs.detach() - sampler_logprobs)
            means = [split_ratios.get(piece.rollout, total / len(piece.positions)) for piece, total in sums]
            rollout_log_ratios = self._by_token(batch, means)
        return LossInputs(
            logprobs=scores.logprobs,
            entropies=scores.entropies,
            sampler_logprobs=sampler_logprobs,
            advantages=self._by_token(batch, [samples[piece.rollout].advantage for piece in batch.pieces]),
            rollout_log_ratios=rollout_log_ratios,
            reference_logprobs=reference_logprobs,
        )

    @torch.no_grad()
    def _split_log_ratios(
        self, pieces: Sequence[Piece], lengths: Mapping[int, int], cancelled: threading.Event
    ) -> dict[int, float]:
        """For gspo, the mean log-ratio of each rollout with several pieces, which may span passes."""
        if self.config.type != "gspo":
            return {}
        split = [piece for piece in pieces if len(piece.positions) < lengths[piece.rollout]]
        sums: list[tuple[int, float]] = []
        for batch in self.passes.over(split, cancelled):
            log_ratios = score_batch(self.passes.policy, batch).logprobs - self.passes.sampler_logprobs(batch)
            sums += [
                (piece.rollout, part.sum().item()) for piece, part in results_by_piece(batch, log_ratios)
            ]
        means: defaultdict[int, float] = defaultdict(float)
        for rollout, total in self.passes.pooled(sums):
            means[rollout] += total / lengths[rollout]
        return dict(means)

    def _by_token(self, batch: MicroBatch, of_pieces: Sequence[float]) -> Tensor:
        counts = torch.tensor([len(piece.positions) for piece in batch.pieces])
        values = torch.tensor(of_pieces, dtype=torch.float32).repeat_interleave(counts)
        return values.to(self.passes.policy.model.device)


def _sums_by_piece(batch: MicroBatch, by_token: Tensor) -> list[tuple[Piece, float]]:
    return [(piece, part.sum().item()) for piece, part in by_piece(batch, by_token.cpu())]
