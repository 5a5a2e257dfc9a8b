"""Supervised fine-tuning: the cross-entropy of the answers' tokens."""

from ..batching.packing import MicroBatch
from ..batching.passes import score_batch
from .base import Objective, TokenLosses


class SFT(Objective):
    def losses(self, batch: MicroBatch) -> TokenLosses:
        scores = score_batch(self._passes.policy, batch)
        return TokenLosses(-scores.logprobs, {"entropy": scores.entropies})
