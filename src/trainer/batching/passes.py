"""Running the model over a step's pieces, as every algorithm does."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from ...core.records import Sample
from ...model.kernels.logprobs import Scores, Targets
from ...model.scorer import Scorer
from ..communicator import Communicator
from ..errors import StepCancelled
from .packing import MicroBatch, Packer
from .segments import Piece, Windows, pieces_of

T = TypeVar("T")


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
    team: Communicator

    def pieces(self, samples: Sequence[Sample]) -> list[Piece]:
        return pieces_of(samples, self.windows)

    def over(self, pieces: Sequence[Piece], cancelled: threading.Event) -> Iterator[MicroBatch]:
        """This rank's passes over its share of `pieces`. Every rank gets as many."""
        for batch in self.packer.pack(pieces) if self.team.size == 1 else self._own_passes(pieces):
            if cancelled.is_set():
                raise StepCancelled
            yield batch

    def pooled(self, own: list[T]) -> list[T]:
        """What all the ranks found in their passes."""
        return [item for items in self.team.gather(own) for item in items]

    def _own_passes(self, pieces: Sequence[Piece]) -> list[MicroBatch]:
        share = self.packer.split(pieces, self.team.size)[self.team.rank]
        # Each round lasts as long as its largest pass, so the ranks' large ones go together.
        own = sorted(self.packer.pack(share), key=lambda batch: -batch.layout.input_ids.numel())
        if missing := max(self.team.gather(len(own))) - len(own):
            [filler] = self.packer.pack([min(pieces, key=lambda piece: len(piece.inputs))])
            own += [replace(filler, is_filler=True)] * missing
        return own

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


def results_by_piece(batch: MicroBatch, by_token: Tensor) -> list[tuple[Piece, Tensor]]:
    """For `Passes.pooled`: a filler has none, because its piece is in another pass too."""
    return [] if batch.is_filler else by_piece(batch, by_token.cpu())


def by_piece(batch: MicroBatch, by_token: Tensor) -> list[tuple[Piece, Tensor]]:
    parts = by_token.split([len(piece.positions) for piece in batch.pieces])
    return list(zip(batch.pieces, parts, strict=True))
