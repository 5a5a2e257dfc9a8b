"""Token sequences laid out for one forward pass: merged into a prefix tree, or as plain rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class PaddedRows:
    """Sequences side by side, padded on the right, where a causal model never looks."""

    input_ids: Tensor
    paths: tuple[Tokens, ...]
    """For each sequence given, where each of its tokens lies in the flattened `input_ids`."""


@dataclass(frozen=True)
class Tree:
    """Sequences in one row, with each distinct prefix once, in depth-first order."""

    input_ids: Tensor
    paths: tuple[Tokens, ...]
    """For each sequence given, where each of its tokens lies in the flattened `input_ids`."""
    depths: Tensor
    subtree_ends: Tensor
    """A node's descendants are the nodes after it and before this index."""

    def attention_mask(self, device: torch.device, window: int | None = None) -> Tensor:
        """An additive mask by which a node sees itself and its ancestors, the nearest `window` at most."""
        depths, ends = self.depths.to(device), self.subtree_ends.to(device)
        nodes = torch.arange(len(depths), device=device)
        visible = (nodes <= nodes[:, None]) & (nodes[:, None] < ends)
        if window is not None:
            visible &= depths > depths[:, None] - window
        # Additive, because eager attention would add a boolean mask to its scores as 0 and 1.
        return torch.where(visible, 0.0, torch.finfo(torch.float32).min)[None, None]


Layout = PaddedRows | Tree


def shared_length(first: Tokens, second: Tokens) -> int:
    """The length of the common prefix."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))


def build_rows(sequences: Sequence[Tokens]) -> PaddedRows:
    row_of = {tokens: row for row, tokens in enumerate(dict.fromkeys(sequences))}
    width = max(map(len, sequences))
    padded = [tokens + tokens[-1:] * (width - len(tokens)) for tokens in row_of]
    paths = (range(row_of[tokens] * width, row_of[tokens] * width + len(tokens)) for tokens in sequences)
    return PaddedRows(torch.tensor(padded), tuple(map(tuple, paths)))


def build_tree(sequences: Sequence[Tokens]) -> Tree:
    # In sorted order, a sequence shares no more with any earlier one than with the one just before it.
    node_tokens: list[int] = []
    path_of: dict[Tokens, Tokens] = {(): ()}
    previous: Tokens = ()
    for tokens in sorted(set(sequences)):
        shared, first_new = shared_length(previous, tokens), len(node_tokens)
        node_tokens.extend(tokens[shared:])
        path_of[tokens] = (*path_of[previous][:shared], *range(first_new, len(node_tokens)))
        previous = tokens

    depths = torch.empty(len(node_tokens), dtype=torch.long)
    subtree_ends = torch.empty_like(depths)
    for path in filter(None, path_of.values()):
        nodes = torch.tensor(path)
        depths[nodes] = torch.arange(len(path))
        subtree_ends[nodes] = path[-1] + 1
    return Tree(
        torch.tensor([node_tokens]), tuple(path_of[tokens] for tokens in sequences), depths, subtree_ends
    )
