"""Direct preference optimisation: the chosen answer of a pair gains on the rejected one."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor
from torch.nn.functional import logsigmoid

from ..batching.packing import MicroBatch
from ..batching.passes import Passes, score_batch
from ..batching.segments import Segment, TrainBatch
from ..config import DPOConfig, TrainerConfig
from .base import Objective, TokenLosses
from .wholes import Columns, Wholes


class DPO(Objective):
    """A pair is the two rollouts of a draw whose advantages are 1, for the chosen, and -1."""

    _wholes: Wholes
    _pairs: int

    def __init__(self, config: TrainerConfig, passes: Passes, seed: int) -> None:
        super().__init__(config, passes, seed)
        self._beta = (config.dpo or DPOConfig()).beta

    def minibatches(self, batch: TrainBatch, step: int) -> Iterator[TrainBatch]:
        sides: defaultdict[int, set[float]] = defaultdict(set)
        for segment in batch.segments:
            sides[_draw(segment)].add(segment.columns["advantages"][0])
        pairs = {draw for draw, own in sides.items() if own >= {1, -1}}
        segments = [
            replace(each, tie=_draw(each))
            for each in batch.segments
            if _draw(each) in pairs and each.columns["advantages"][0]
        ]
        self._pairs = len(pairs)
        self._wholes = Wholes(self._passes, segments, _draw, self._read, ("logprobs", "gains", "advantages"))
        yield replace(batch, segments=segments)

    def losses(self, batch: MicroBatch) -> TokenLosses:
        tokens = self._read(batch)
        result = self._wholes.losses(batch, tokens, self._pair_loss)
        return replace(result, metrics={**result.metrics, "entropy": tokens["entropies"].detach()})

    def divisors(self, batch: MicroBatch, whole: TrainBatch) -> int:
        return self._pairs

    def _pair_loss(self, pair: Columns) -> TokenLosses:
        gains, sides = pair["gains"], pair["advantages"]
        chosen, rejected = (self._beta * (gains * (sides == side)).sum() for side in (1, -1))
        margin = chosen - rejected
        metrics = {"chosen": chosen, "rejected": rejected, "margin": margin, "accuracy": margin > 0}
        return TokenLosses(
            (-logsigmoid(margin) / len(gains)).expand(len(gains)),
            {f"pairs/{name}": value.detach()[None] for name, value in metrics.items()},
        )

    def _read(self, batch: MicroBatch) -> dict[str, Tensor]:
        reference_logprobs = self._passes.reference_logprobs(batch)
        assert reference_logprobs is not None
        scores = score_batch(self._passes.policy, batch)
        return {
            "logprobs": scores.logprobs,
            "entropies": scores.entropies,
            "gains": scores.logprobs - reference_logprobs,
            "advantages": self._passes.column(batch, "advantages"),
        }


def _draw(segment: Segment) -> int:
    return int(segment.columns["draws"][0])
