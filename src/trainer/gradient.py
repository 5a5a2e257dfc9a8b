"""From a step's samples to the gradient of its loss."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from policy.logprobs import Scores, Targets
from policy.scorer import Scorer
from rlcore.records import Sample
from trainer.config import LossConfig
from trainer.errors import StepCancelled
from trainer.losses import LossInputs, divisor, token_losses
from trainer.packing import MicroBatch, Packer, Piece, pieces_of


@dataclass(frozen=True)
class GradientReport:
    loss: float
    token_means: dict[str, float]
    """Over the trained tokens, so empty if there are none."""
    trainable_tokens: int
    trained_tokens: int
    """The trainable tokens of the rollouts that add to the gradient."""
    computed_tokens: int
    """What went through the model, prompts and padding included."""


@dataclass(frozen=True)
class PolicyGradient:
    config: LossConfig
    policy: Scorer
    reference: Scorer | None
    packer: Packer

    def accumulate(self, samples: Sequence[Sample], cancelled: threading.Event) -> GradientReport:
        """Add the gradient to the parameters' `.grad`."""
        pieces = pieces_of(samples)
        lengths: Counter[int] = Counter()
        for piece in pieces:
            lengths[piece.rollout] += len(piece.positions)
        trainable = lengths.total()
        divisors = {
            rollout: divisor(self.config, own_tokens=own, step_tokens=trainable, step_rollouts=len(lengths))
            for rollout, own in lengths.items()
        }
        if not (self.config.kl_coef or self.config.entropy_coef):
            pieces = [piece for piece in pieces if piece.sample.advantage != 0]
        split_ratios = self._split_log_ratios(pieces, lengths, cancelled)

        loss, computed = 0.0, 0
        sums: defaultdict[str, float] = defaultdict(float)
        for batch in self._passes(pieces, cancelled):
            result = token_losses(self.config, self._loss_inputs(batch, split_ratios))
            share = result.losses / self._by_token(batch, [divisors[p.rollout] for p in batch.pieces])
            share.sum().backward()
            loss += share.sum().item()
            computed += batch.layout.input_ids.numel()
            for name, values in result.metrics.items():
                sums[name] += values.sum().item()
        trained = sum(len(piece.positions) for piece in pieces)
        means = {name: total / trained for name, total in sums.items()}
        return GradientReport(loss, means, trainable, trained, computed)

    def _passes(self, pieces: Sequence[Piece], cancelled: threading.Event) -> Iterator[MicroBatch]:
        for batch in self.packer.pack(pieces):
            if cancelled.is_set():
                raise StepCancelled
            yield batch

    def _loss_inputs(self, batch: MicroBatch, split_ratios: Mapping[int, float]) -> LossInputs:
        reference_logprobs = rollout_log_ratios = None
        if self.reference is not None:
            with torch.no_grad():
                reference_logprobs = score_batch(self.reference, batch).logprobs
        scores, sampler_logprobs = score_batch(self.policy, batch), self._sampler_logprobs(batch)
        if self.config.type == "gspo":
            sums = _sums_by_piece(batch, scores.logprobs.detach() - sampler_logprobs)
            means = [split_ratios.get(piece.rollout, total / len(piece.positions)) for piece, total in sums]
            rollout_log_ratios = self._by_token(batch, means)
        return LossInputs(
            logprobs=scores.logprobs,
            entropies=scores.entropies,
            sampler_logprobs=sampler_logprobs,
            advantages=self._by_token(batch, [piece.sample.advantage for piece in batch.pieces]),
            rollout_log_ratios=rollout_log_ratios,
            reference_logprobs=reference_logprobs,
        )

    @torch.no_grad()
    def _split_log_ratios(
        self, pieces: Sequence[Piece], lengths: Mapping[int, int], cancelled: threading.Event
    ) -> dict[int, float]:
        """For gspo, the mean log-ratio of each rollout with several traces, which may span passes."""
        if self.config.type != "gspo":
            return {}
        split = [piece for piece in pieces if len(piece.positions) < lengths[piece.rollout]]
        means: defaultdict[int, float] = defaultdict(float)
        for batch in self._passes(split, cancelled):
            log_ratios = score_batch(self.policy, batch).logprobs - self._sampler_logprobs(batch)
            for piece, total in _sums_by_piece(batch, log_ratios):
                means[piece.rollout] += total / lengths[piece.rollout]
        return dict(means)

    def _sampler_logprobs(self, batch: MicroBatch) -> Tensor:
        values = [piece.trace.logprobs[at] for piece in batch.pieces for at in piece.positions]
        return torch.tensor(values, dtype=torch.float32, device=self.policy.model.device)

    def _by_token(self, batch: MicroBatch, by_piece: Sequence[float]) -> Tensor:
        counts = torch.tensor([len(piece.positions) for piece in batch.pieces])
        values = torch.tensor(by_piece, dtype=torch.float32).repeat_interleave(counts)
        return values.to(self.policy.model.device)


def score_batch(scorer: Scorer, batch: MicroBatch) -> Scores:
    """The scores of the trainable tokens, piece after piece."""
    index_of: dict[tuple[int, float], int] = {}
    targets = []
    for piece, path in zip(batch.pieces, batch.layout.paths, strict=True):
        # Greedy sampling has no distribution of its own, so its tokens are scored untempered.
        temperature = piece.sample.rollout.temperature or 1.0
        for at in piece.positions:
            distribution = index_of.setdefault((path[at - 1], temperature), len(index_of))
            targets.append((distribution, piece.trace.token_ids[at]))
    device = scorer.model.device
    nodes = torch.tensor([node for node, _ in index_of], device=device)
    temperatures = torch.tensor([value for _, value in index_of], dtype=torch.float32, device=device)
    distributions, token_ids = torch.tensor(targets, device=device).T
    return scorer.score(batch.layout, nodes, Targets(temperatures, distributions, token_ids))


def _sums_by_piece(batch: MicroBatch, by_token: Tensor) -> list[tuple[Piece, float]]:
    parts = by_token.cpu().split([len(piece.positions) for piece in batch.pieces])
    return [(piece, part.sum().item()) for piece, part in zip(batch.pieces, parts, strict=True)]
