"""Supervised fine-tuning: the cross-entropy of the answers' tokens."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from ...core.records import Sample
from ..batching.passes import Passes, score_batch
from .base import Gradient, GradientReport, Objective


@dataclass(frozen=True)
class SFT(Objective):
    passes: Passes

    def gradients(
        self, samples: Sequence[Sample], step: int, cancelled: threading.Event
    ) -> Iterator[Gradient]:
        yield partial(self._accumulate, samples)

    def _accumulate(self, samples: Sequence[Sample], cancelled: threading.Event) -> GradientReport:
        pieces = self.passes.pieces(samples)
        report = GradientReport(sum(len(piece.positions) for piece in pieces))
        for batch in self.passes.over(pieces, cancelled):
            scores = score_batch(self.passes.policy, batch)
            report.add(batch, -scores.logprobs / report.trainable_tokens, {"entropy": scores.entropies})
        return report
