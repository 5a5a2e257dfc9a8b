"""Running the model over a step's pieces, as every algorithm does."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor

from policy.logprobs import Scores, Targets
from policy.scorer import Scorer
from rlcore.records import Sample
from trainer.errors import StepCancelled
from trainer.packing import MicroBatch, Packer
from trainer.pieces import Piece, Windows, pieces_of


@dataclass(frozen=True)
class Reading:
    """What the model made of a pass. Tokens that follow the same prefix share a row of `states`."""

    states: Tensor
    targets: Targets

    def by_token(self, by_state: Tensor) -> Tensor:
        return by_state.index_select(0, self.targets.distributions)


@dataclass(frozen=True)
class Passes:
    policy: Scorer
    reference: Callable[[], AbstractContextManager[Scorer]] | None
    """Lends the starting model, in a run that has a KL penalty."""
    packer: Packer
    windows: Windows | None

    def pieces(self, samples: Sequence[Sample]) -> list[Piece]:
        return pieces_of(samples, self.windows)

    def over(self, pieces: Sequence[Piece], cancelled: threading.Event) -> Iterator[MicroBatch]:
        for batch in self.packer.pack(pieces):
            if cancelled.is_set():
                raise StepCancelled
            yield batch

    @torch.no_grad()
    def reference_logprobs(self, batch: MicroBatch) -> Tensor | None:
        if self.reference is None:
            return None
        with self.reference() as reference:
            return score_batch(reference, batch).logprobs

    def sampler_logprobs(self, batch: MicroBatch) -> Tensor:
        values = [piece.trace.logprobs[at] for piece in batch.pieces for at in piece.positions]
        return torch.tensor(values, dtype=torch.float32, device=self.policy.model.device)

    def gather(self, batch: MicroBatch, by_action: Callable[[int], Tensor]) -> Tensor:
        """A value for each token of the pass, given each rollout's values for its trainable tokens."""
        parts = [by_action(piece.rollout)[piece.actions] for piece in batch.pieces]
        return torch.cat(parts).to(self.policy.model.device)


def read_batch(scorer: Scorer, batch: MicroBatch) -> Reading:
    """The states before the trainable tokens, piece after piece."""
    index_of: dict[tuple[int, float], int] = {}
    targets = []
    for piece, path in zip(batch.pieces, batch.layout.paths, strict=True):
        for at in piece.positions:
            distribution = index_of.setdefault((path[at - 1], piece.temperature), len(index_of))
            targets.append((distribution, piece.trace.token_ids[at]))
    device = scorer.model.device
    nodes = torch.tensor([node for node, _ in index_of], device=device)
    temperatures = torch.tensor([value for _, value in index_of], dtype=torch.float32, device=device)
    distributions, token_ids = torch.tensor(targets, device=device).T
    states = scorer.states(batch.layout).index_select(0, nodes)
    return Reading(states, Targets(temperatures, distributions, token_ids))


def score_batch(scorer: Scorer, batch: MicroBatch) -> Scores:
    """The scores of the trainable tokens, piece after piece."""
    reading = read_batch(scorer, batch)
    return scorer.head.score(reading.states, reading.targets)


def by_piece(batch: MicroBatch, by_token: Tensor) -> list[tuple[Piece, Tensor]]:
    parts = by_token.split([len(piece.positions) for piece in batch.pieces])
    return list(zip(batch.pieces, parts, strict=True))
