"""Cutting a step's traces into forward passes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from transformers import PreTrainedModel

from policy.scorer import rope_length
from policy.tree import Layout, build_rows, build_tree, shared_length
from trainer.pieces import Piece

# What a pass costs beyond its tokens, in tokens: reading the weights, adding to the gradient, launches.
_PASS_OVERHEAD = {"cpu": 48, "cuda": 2048}


@dataclass(frozen=True, slots=True)
class MicroBatch:
    pieces: Sequence[Piece]
    layout: Layout


@dataclass(frozen=True)
class Packer:
    max_tokens: int
    max_pieces: int | None
    largest_tree: int
    """0 for a model that needs plain rows."""
    alone_from: int | None
    """From this length, a sequence's results would depend on the others in its pass."""
    pass_overhead: float
    attention_parity: float
    """The size of tree at which its attention costs as much as the rest of the model."""

    @classmethod
    def for_model(
        cls, model: PreTrainedModel, *, max_tokens: int, max_pieces: int | None, largest_tree: int
    ) -> "Packer":
        config = model.config.get_text_config()
        attention_width = getattr(config, "hidden_size", 1) * getattr(config, "num_hidden_layers", 1)
        parity = model.num_parameters(exclude_embeddings=True) / (2 * attention_width)
        overhead = _PASS_OVERHEAD[model.device.type]
        return cls(max_tokens, max_pieces, largest_tree, rope_length(config), overhead, parity)

    def pack(self, pieces: Sequence[Piece]) -> Iterator[MicroBatch]:
        """Every piece once, in passes that depend on nothing but the pieces."""
        tree_size = min(self.largest_tree, self.max_tokens)
        short = sorted((p for p in pieces if len(p.inputs) <= tree_size), key=lambda p: p.inputs)
        long = sorted(
            (p for p in pieces if len(p.inputs) > tree_size), key=lambda p: (len(p.inputs), p.inputs)
        )
        for members in self._cut_trees(short, tree_size):
            # A lone sequence needs no mask, which lets attention skip half its work.
            build = build_rows if members[0].inputs == members[-1].inputs else build_tree
            yield MicroBatch(members, build([piece.inputs for piece in members]))
        for members in self._cut_rows(long):
            yield MicroBatch(members, build_rows([piece.inputs for piece in members]))

    def _cut_trees(self, pieces: list[Piece], tree_size: int) -> list[list[Piece]]:
        """A cut computes a shared prefix again, and no cut pays for attention over a larger square."""
        inputs = [(), *(piece.inputs for piece in pieces)]
        added = [len(tokens) - shared_length(before, tokens) for before, tokens in pairwise(inputs)]
        totals = list(accumulate(added, initial=0))

        def cost(start: int, stop: int) -> float | None:
            nodes = len(pieces[start].inputs) + totals[stop] - totals[start + 1]
            return nodes * (1 + nodes / self.attention_parity) if nodes <= tree_size else None

        return self._cheapest_cuts(pieces, cost)

    def _cut_rows(self, pieces: list[Piece]) -> list[list[Piece]]:
        """No cut pays for padding every row to the longest."""

        def cost(start: int, stop: int) -> float | None:
            rows, width = stop - start, len(pieces[stop - 1].inputs)
            alone = self.alone_from is not None and width >= self.alone_from
            return rows * width if rows == 1 or (rows * width <= self.max_tokens and not alone) else None

        return self._cheapest_cuts(pieces, cost)

    def _cheapest_cuts(
        self, pieces: list[Piece], cost: Callable[[int, int], float | None]
    ) -> list[list[Piece]]:
        """Split `pieces` into runs of the least total cost. `cost` is None for a run that is too large."""
        best = [(0.0, 0)]  # For the first n pieces: their least cost, and where its last run starts.
        for stop in range(1, len(pieces) + 1):
            options = []
            for start in reversed(range(max(stop - (self.max_pieces or stop), 0), stop)):
                if (run_cost := cost(start, stop)) is None:
                    break
                options.append((best[start][0] + run_cost + self.pass_overhead, start))
            best.append(min(options))
        runs, stop = [], len(pieces)
        while stop:
            start = best[stop][1]
            runs.append(pieces[start:stop])
            stop = start
        return runs[::-1]
