"""Running the model over a batch's segments, as every objective does."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...model.kernels.logprobs import Scores, Targets
from ...model.scorer import Scorer
from ..communicator import Communicator
from .packing import MicroBatch, Packer
from .segments import Segment


@dataclass(frozen=True)
class Reading:
    """What the model made of a pass. Tokens that follow the same prefix share a row of `states`."""

    states: Tensor
    targets: Targets

    def by_token(self, by_state: Tensor) -> Tensor:
        return by_state.index_select(0, self.targets.distributions)


@dataclass
class Passes:
    policy: Scorer
    reference: Callable[[], AbstractContextManager[Scorer]] | None
    """Lends the starting model, in a run that has a KL penalty."""
    packer: Packer
    communicator: Communicator
    before_pass: Callable[[], None]
    """May raise, to end the step."""
    computed_tokens: int = 0
    """Adds up what this rank puts through the model, prompts and padding included."""

    def over(self, segments: Sequence[Segment]) -> Iterator[MicroBatch]:
        """This rank's passes over its share of `segments`. Every rank gets as many."""
        is_alone = self.communicator.world_size == 1
        for batch in self.packer.pack(segments) if is_alone else self._own_passes(segments):
            self.before_pass()
            self.computed_tokens += 0 if batch.is_filler else batch.layout.input_ids.numel()
            yield batch

    @torch.no_grad()
    def collect(self, segments: Sequence[Segment], read: Callable[[MicroBatch], Tensor]) -> list[Tensor]:
        """Each segment's rows of what `read` gives for the tokens of a pass, on every rank's CPU."""
        index_of, own = {id(segment): index for index, segment in enumerate(segments)}, []
        for batch in self.over(segments):
            parts = by_segment(batch, read(batch).cpu())
            own += [] if batch.is_filler else [(index_of[id(each)], part.tolist()) for each, part in parts]
        found = dict(item for items in self.communicator.all_gather(own) for item in items)
        return [torch.tensor(found[index], dtype=torch.float32) for index in range(len(segments))]

    def column(self, batch: MicroBatch, name: str) -> Tensor:
        values = [value for segment in batch.segments for value in segment.columns[name]]
        return torch.tensor(values, dtype=torch.float32, device=self.policy.model.device)

    @torch.no_grad()
    def reference_logprobs(self, batch: MicroBatch) -> Tensor | None:
        """Ask before the policy's own pass, whose activations would otherwise be in memory meanwhile."""
        if self.reference is None:
            return None
        with self.reference() as reference:
            return score_batch(reference, batch).logprobs

    def _own_passes(self, segments: Sequence[Segment]) -> list[MicroBatch]:
        share = self.packer.split(segments, self.communicator.world_size)[self.communicator.rank]
        # Each round lasts as long as its largest pass, so the ranks' large ones go together.
        own = sorted(self.packer.pack(share), key=lambda batch: -batch.layout.input_ids.numel())
        if missing := max(self.communicator.all_gather(len(own))) - len(own):
            [filler] = self.packer.pack([min(segments, key=lambda segment: len(segment.inputs))])
            own += [replace(filler, is_filler=True)] * missing
        return own


def read_batch(scorer: Scorer, batch: MicroBatch) -> Reading:
    """The states before the trainable tokens, segment after segment."""
    index_of: dict[tuple[int, float], int] = {}
    targets = []
    for segment, path in zip(batch.segments, batch.layout.paths, strict=True):
        for at in segment.positions:
            distribution = index_of.setdefault((path[at - 1], segment.temperature), len(index_of))
            targets.append((distribution, segment.token_ids[at]))
    device = scorer.model.device
    nodes = torch.tensor([node for node, _ in index_of], device=device)
    temperatures = torch.tensor([value for _, value in index_of], dtype=torch.float32, device=device)
    distributions, token_ids = torch.tensor(targets, device=device).T
    states = scorer.states(batch.layout).index_select(0, nodes)
    return Reading(states, Targets(temperatures, distributions, token_ids))


def score_batch(scorer: Scorer, batch: MicroBatch) -> Scores:
    """The scores of the trainable tokens, segment after segment."""
    reading = read_batch(scorer, batch)
    return scorer.head.score(reading.states, reading.targets)


def by_segment(batch: MicroBatch, by_token: Tensor) -> list[tuple[Segment, Tensor]]:
    parts = by_token.split([len(segment.positions) for segment in batch.segments])
    return list(zip(batch.segments, parts, strict=True))
