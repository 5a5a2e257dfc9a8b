"""Calling a loss on whole rollouts, or whole pairs, however their segments fall into passes and ranks."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..batching.packing import MicroBatch
from ..batching.passes import Passes
from ..batching.segments import Segment
from ..errors import LossFailed
from .base import TokenLosses

Columns = Mapping[str, Tensor]
Place = tuple[int, int]


def place_of(segment: Segment) -> Place:
    return segment.rollout, segment.first_action


class Wholes:
    """The segments of one update that have the same `key` make a whole.

    A whole that no single pass holds is read once beforehand, without a gradient. Each of its passes then
    calls the loss on all of it, with the other passes' tokens as constants. By the chain rule, the gradients
    of those calls add up to the whole's.
    """

    def __init__(
        self,
        passes: Passes,
        segments: Sequence[Segment],
        key: Callable[[Segment], Hashable],
        read: Callable[[MicroBatch], Columns],
        names: Sequence[str],
    ) -> None:
        """`read` gives the columns of a pass, of which the loss gets `names`."""
        self._key, self._names = key, names
        self._places: defaultdict[Hashable, list[Place]] = defaultdict(list)
        for segment in segments:
            self._places[key(segment)].append(place_of(segment))
        apart = self._apart(passes, segments) if len(self._places) < len(segments) else []
        rows = passes.collect(apart, lambda batch: self._table(read(batch))) if apart else []
        self._constants = {place_of(segment): own for segment, own in zip(apart, rows, strict=True)}

    def losses(
        self, batch: MicroBatch, tokens: Columns, loss: Callable[[Columns], TokenLosses]
    ) -> TokenLosses:
        """Those of the pass's own tokens. A whole's metrics come with its first segment."""
        if batch.is_filler:
            return TokenLosses(tokens["logprobs"], {})
        lengths = [len(segment.positions) for segment in batch.segments]
        parts = zip(*(tokens[name].split(lengths) for name in self._names), strict=True)
        here = dict(zip(map(place_of, batch.segments), parts, strict=True))
        losses: dict[Place, Tensor] = {}
        metrics: defaultdict[str, list[Tensor]] = defaultdict(list)
        for key in dict.fromkeys(map(self._key, batch.segments)):
            places, device = self._places[key], tokens["logprobs"].device
            pieces = [here.get(at) or self._constants[at].to(device).unbind(1) for at in places]
            columns = zip(self._names, zip(*pieces, strict=True), strict=True)
            try:
                result = loss({name: torch.cat(own) if len(own) > 1 else own[0] for name, own in columns})
            except LossFailed as error:
                return TokenLosses(tokens["logprobs"], {}, fault=str(error))
            found = dict(zip(places, result.losses.split([len(each[0]) for each in pieces]), strict=True))
            if elsewhere := [found.pop(at) for at in places if at not in here]:
                # Their value counts in their own pass, but they may depend on this one's tokens too.
                rest, first = torch.cat(elsewhere).sum(), next(iter(found))
                found[first] = found[first] + (rest - rest.detach()) / len(found[first])
            losses |= found
            for name, values in result.metrics.items() if places[0] in here else ():
                metrics[name].append(values)
        return TokenLosses(
            torch.cat([losses[at] for at in here]), {name: torch.cat(own) for name, own in metrics.items()}
        )

    def _apart(self, passes: Passes, segments: Sequence[Segment]) -> list[Segment]:
        together = []
        # A copy, so that these passes, which are only planned, do not count as computed.
        for batch in replace(passes).over(segments):
            counts = Counter(() if batch.is_filler else map(self._key, batch.segments))
            together += [
                self._places[key][0] for key, count in counts.items() if count == len(self._places[key])
            ]
        firsts = {tuple(place) for own in passes.communicator.all_gather(together) for place in own}
        return [segment for segment in segments if self._places[self._key(segment)][0] not in firsts]

    def _table(self, tokens: Columns) -> Tensor:
        return torch.stack([tokens[name] for name in self._names], dim=1)
