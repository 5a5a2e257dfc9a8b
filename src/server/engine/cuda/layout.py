"""What differs between two passes of one size, as integers at fixed places in one buffer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..forward.prefixes import BLOCK_SIZE, Fork, Node
from ..forward.states import ZERO_SLOT, Strand

_COLUMNS = 11
_UNTOUCHED = -1


@dataclass(frozen=True)
class PassLayout:
    """Views of the buffer. A run is a stretch of rows that hold consecutive tokens of one block."""

    tokens: Tensor
    positions: Tensor
    places: Tensor
    """Where each row lies among the slots of its table. Negative for padding, which so sees no key."""
    before: Tensor
    """How many rows of its run come before each row."""
    remaining: Tensor
    """How many are left, with itself."""
    table_starts: Tensor
    """Where each row's table begins in `tables`."""
    wanted: Tensor
    """The rows after which logits are computed."""
    blocks: Tensor
    """The blocks that the pass writes to, and then -1."""
    strand_lengths: Tensor
    """At the first row of each strand, and 0 at the others. A row that is in none is one by itself."""
    sources: Tensor
    """At those rows too, the slot of the state that the strand starts from."""
    targets: Tensor
    """The slot that takes the state after each row, or -1."""
    origins: Tensor
    """For each slot of those: a row of the pass, -1 to leave it as it is, or -2 - s to copy slot s."""
    tables: Tensor

    @staticmethod
    def size(rows: int, table_entries: int) -> int:
        return rows * (_COLUMNS + BLOCK_SIZE) + table_entries

    @classmethod
    def over(cls, buffer: Tensor, rows: int) -> Self:
        return cls(*buffer.split([*[rows] * _COLUMNS, rows * BLOCK_SIZE, len(buffer) - cls.size(rows, 0)]))


def pack(
    nodes: Sequence[Node],
    forks: Sequence[Fork],
    wanted: Sequence[int],
    rows: int,
    strands: Sequence[Strand] = (),
) -> Tensor:
    """The start of the buffer, on the host, for a pass that is padded to `rows`."""
    starts: dict[int, int] = {}
    tables: list[int] = []
    for node in nodes:
        if node.block.table[-1] not in starts:
            starts[node.block.table[-1]] = len(tables)
            tables += node.block.table
    indices = {block: index for index, block in enumerate(starts)}

    count, row = len(nodes), np.arange(rows)
    columns = np.zeros((_COLUMNS, rows), np.int64)
    tokens, positions, places, before, remaining, table_starts, wanted_rows, blocks = columns[:-3]
    tokens[:count] = [node.token for node in nodes]
    positions[:count] = [node.position for node in nodes]
    table_starts[:count] = [starts[node.block.table[-1]] for node in nodes]
    offsets = positions[:count] % BLOCK_SIZE
    places[:] = row - rows
    places[:count] = offsets + [(len(node.block.table) - 1) * BLOCK_SIZE for node in nodes]
    begins = np.append(True, (np.diff(table_starts) != 0) | (np.diff(places) != 1))
    begins[count : count + 1] = True
    edges, run = np.append(begins.nonzero()[0], rows), begins.cumsum() - 1
    before[:], remaining[:] = row - edges[run], edges[run + 1] - row
    wanted_rows[: len(wanted)] = wanted
    blocks[:] = -1
    blocks[: len(indices)] = list(indices)

    lengths, sources, targets = columns[-3:]
    lengths[sum(strand.length for strand in strands) :], sources[:], targets[:] = 1, ZERO_SLOT, -1
    for strand in strands:
        lengths[strand.start], sources[strand.start] = strand.length, strand.source
        for place, slot in strand.saves.items():
            targets[strand.start + place] = slot

    origins = np.full((rows, BLOCK_SIZE), _UNTOUCHED, np.int64)
    origins[np.array([indices[node.block.table[-1]] for node in nodes], np.int64), offsets] = row[:count]
    for fork in forks:
        # What this pass writes to the source is taken from where it comes, so no copy waits for another.
        copied = -2 - (fork.source * BLOCK_SIZE + np.arange(fork.length))
        if fork.source in indices:
            written = origins[indices[fork.source], : fork.length]
            copied = np.where(written == _UNTOUCHED, copied, written)
        origins[indices[fork.target], : fork.length] = copied
    return torch.from_numpy(np.concatenate([columns.ravel(), origins.ravel(), np.array(tables, np.int64)]))
