"""Cutting a step's traces into forward passes."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, islice, pairwise

from transformers import PreTrainedModel

from ...model.scorer import rope_length
from ...model.tree import Layout, build_rows, build_tree, shared_length
from .segments import Segment

# What a pass costs beyond its tokens, in tokens: reading the weights, adding to the gradient, launches.
_PASS_OVERHEAD = {"cpu": 48, "cuda": 2048}
# A CPU runs no faster on a tree above this size, so each further node is charged for the memory it takes.
_AMPLE_NODES = {"cpu": 384, "cuda": math.inf}
# In bfloat16 a CPU's tokens are cheaper and smaller, and each pass also rounds the weights.
_ROUNDED_OVERHEAD, _ROUNDED_AMPLE = 160, 1280
_MEMORY_CHARGE = 0.5
_BROKEN_TIE = 1e9


def ample_nodes(kind: str, *, is_rounded: bool) -> float:
    return _ROUNDED_AMPLE if is_rounded and kind == "cpu" else _AMPLE_NODES[kind]


@dataclass(frozen=True, slots=True)
class MicroBatch:
    segments: Sequence[Segment]
    layout: Layout
    is_filler: bool = False
    """Keeps a rank in step with others that have more passes. Its results count for nothing."""


@dataclass(frozen=True)
class Packer:
    max_tokens: int
    max_segments: int | None
    largest_tree: int
    """0 for a model that needs plain rows."""
    alone_from: int | None
    """From this length, a sequence's results would depend on the others in its pass."""
    pass_overhead: float
    attention_parity: float
    """The size of tree at which its attention costs as much as the rest of the model."""
    block_nodes: int | None = None
    """If set, a node attends to one path and one block at most, however large its tree."""
    ample_nodes: float = math.inf

    @classmethod
    def for_model(
        cls,
        model: PreTrainedModel,
        *,
        max_tokens: int,
        max_segments: int | None,
        largest_tree: int,
        block_nodes: int | None = None,
        is_rounded: bool = False,
    ) -> "Packer":
        config = model.config.get_text_config()
        attention_width = getattr(config, "hidden_size", 1) * getattr(config, "num_hidden_layers", 1)
        parity = model.num_parameters(exclude_embeddings=True) / (2 * attention_width)
        kind = model.device.type
        overhead = _ROUNDED_OVERHEAD if is_rounded and kind == "cpu" else _PASS_OVERHEAD[kind]
        ample = ample_nodes(kind, is_rounded=is_rounded)
        return cls(
            max_tokens, max_segments, largest_tree, rope_length(config), overhead, parity, block_nodes, ample
        )

    def pack(self, segments: Sequence[Segment]) -> Iterator[MicroBatch]:
        """Every segment once, in passes that depend on nothing but the segments."""
        tree_size = min(self.largest_tree, self.max_tokens)
        short = sorted((p for p in segments if len(p.inputs) <= tree_size), key=lambda p: p.inputs)
        long = sorted(
            (p for p in segments if len(p.inputs) > tree_size), key=lambda p: (len(p.inputs), p.inputs)
        )
        for members in self._cut_trees(list(chain(*_tied(short))), tree_size):
            # A lone sequence needs no mask, which lets attention skip half its work.
            build = build_rows if all(each.inputs == members[0].inputs for each in members) else build_tree
            yield MicroBatch(members, build([segment.inputs for segment in members]))
        for members in self._cut_rows(list(chain(*_tied(long)))):
            yield MicroBatch(members, build_rows([segment.inputs for segment in members]))

    def split(self, segments: Sequence[Segment], ranks: int) -> list[list[Segment]]:
        """A share for each rank, with the largest as few tokens as can be. Shared prefixes stay together."""
        bundles = _tied(sorted(segments, key=lambda segment: segment.inputs))
        ordered = list(chain(*bundles))
        tree_size = min(self.largest_tree, self.max_tokens)
        added = []
        for before, tokens in pairwise([(), *(segment.inputs for segment in ordered)]):
            may_share = before == tokens or max(len(before), len(tokens)) <= tree_size
            added.append(len(tokens) - (shared_length(before, tokens) if may_share else 0))
        remaining = iter(added)
        growths = [list(islice(remaining, len(bundle))) for bundle in bundles]
        alone = [len(bundle[0].inputs) + sum(more[1:]) for bundle, more in zip(bundles, growths, strict=True)]

        def fill(limit: int) -> list[list[Segment]]:
            shares: list[list[Segment]] = []
            load = 0
            for bundle, more, size in zip(bundles, map(sum, growths), alone, strict=True):
                if shares and load + more <= limit:
                    shares[-1] += bundle
                    load += more
                else:
                    shares.append(list(bundle))
                    load = size
            return shares

        limits = range(sum(alone) + 1)
        shares = fill(bisect_left(limits, True, max(alone, default=0), key=lambda n: len(fill(n)) <= ranks))
        return shares + [[] for _ in range(ranks - len(shares))]

    def _cut_trees(self, segments: list[Segment], tree_size: int) -> list[list[Segment]]:
        """A cut computes a shared prefix again, and no cut pays for attention over a larger square."""
        inputs = [(), *(segment.inputs for segment in segments)]
        added = [len(tokens) - shared_length(before, tokens) for before, tokens in pairwise(inputs)]
        totals = list(accumulate(added, initial=0))

        def cost(start: int, stop: int) -> float | None:
            nodes = len(segments[start].inputs) + totals[stop] - totals[start + 1]
            keys = (
                min(nodes, self.block_nodes + len(segments[stop - 1].inputs)) if self.block_nodes else nodes
            )
            memory = _MEMORY_CHARGE * max(nodes - self.ample_nodes, 0)
            return nodes * (1 + keys / self.attention_parity) + memory if nodes <= tree_size else None

        return self._cheapest_cuts(segments, cost)

    def _cut_rows(self, segments: list[Segment]) -> list[list[Segment]]:
        """No cut pays for padding every row to the longest."""
        lengths = [len(segment.inputs) for segment in segments]

        def cost(start: int, stop: int) -> float | None:
            rows, width = stop - start, max(lengths[start:stop])
            alone = self.alone_from is not None and width >= self.alone_from
            return rows * width if rows == 1 or (rows * width <= self.max_tokens and not alone) else None

        return self._cheapest_cuts(segments, cost)

    def _cheapest_cuts(
        self, segments: list[Segment], cost: Callable[[int, int], float | None]
    ) -> list[list[Segment]]:
        """Split `segments` into runs of the least total cost. `cost` is None for a run that is too large."""
        best = [(0.0, 0)]  # For the first n segments: their least cost, and where its last run starts.
        for stop in range(1, len(segments) + 1):
            options = []
            for start in reversed(range(max(stop - (self.max_segments or stop), 0), stop)):
                if (run_cost := cost(start, stop)) is None:
                    break
                tie = segments[start].tie
                broken = _BROKEN_TIE if start and tie is not None and tie == segments[start - 1].tie else 0
                options.append((best[start][0] + run_cost + self.pass_overhead + broken, start))
            best.append(min(options))
        runs, stop = [], len(segments)
        while stop:
            start = best[stop][1]
            runs.append(segments[start:stop])
            stop = start
        return runs[::-1]


def _tied(segments: Sequence[Segment]) -> list[list[Segment]]:
    """In their order, except that those which are tied join the first of them."""
    bundles: dict[object, list[Segment]] = {}
    for segment in segments:
        bundles.setdefault(object() if segment.tie is None else segment.tie, []).append(segment)
    return list(bundles.values())
