"""Recurrent layers over a prefix tree, or over plain rows, which are a tree without forks.

The tree is cut into strands at its forks. Each starts from the last state of the one above it, so autograd
adds up the gradients of a fork's branches.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from ..recurrent import Convolution, Scan, Terms
from ..tree import Layout, Tree
from .chunked_scan import CHUNK_TOKENS, scan_in_chunks

STRAND_NODES = 32
"""A shorter stretch between forks is scanned again for each branch, which costs less than a state."""
_NO_NODE = -1


@dataclass(frozen=True, eq=False)
class _Strand:
    nodes: list[int]
    above: "_Strand | None"
    level: int


@dataclass(frozen=True)
class _Fork:
    subtree_end: int
    strand: _Strand | None
    """The last whole one on the way here."""
    since: list[int]
    """The nodes after that strand."""


@dataclass(frozen=True)
class _Gathering:
    """Another order of the nodes, in which some come twice and there may be gaps."""

    nodes: Tensor
    is_node: Tensor
    places: Tensor
    """Where to read each node's result."""

    @classmethod
    def of(cls, order: list[int], device: torch.device) -> "_Gathering":
        first = {node: place for place, node in reversed(list(enumerate(order))) if node != _NO_NODE}
        nodes = torch.tensor(order, device=device)
        places = torch.tensor([first[node] for node in range(len(first))], device=device)
        return cls(nodes.clamp(min=0), nodes[:, None] != _NO_NODE, places)


class TreeRoute:
    """It plans at its first use, so it costs nothing in a model without recurrent layers."""

    def __init__(self, layout: Layout, device: torch.device, strand_nodes: int) -> None:
        self._device, self._strand_nodes = device, strand_nodes
        if isinstance(layout, Tree):
            self._depths, self._ends = layout.depths, layout.subtree_ends
        else:
            nodes, width = torch.arange(layout.input_ids.numel()), layout.input_ids.shape[1]
            self._depths, self._ends = nodes % width, nodes - nodes % width + width
        self._with_ancestors: dict[int, _Gathering] = {}

    def convolve(self, convolution: Convolution) -> Tensor:
        reach = convolution.weight.shape[1] - 1
        if reach not in self._with_ancestors:
            self._with_ancestors[reach] = _Gathering.of(list(self._lead_in(reach)), self._device)
        order = self._with_ancestors[reach]
        inputs = convolution.inputs.contiguous().index_select(0, order.nodes) * order.is_node
        return convolution.stock(inputs).contiguous().index_select(0, order.places)

    def scan(self, scan: Scan) -> Tensor:
        order = self._padded
        gathered = [term.flatten(0, 1).index_select(0, order.nodes) for term in scan.terms]
        gathered[3:] = [numbers * order.is_node for numbers in gathered[3:]]
        sizes = [len(call) * self._width(call) for call in self._calls]
        states: dict[_Strand | None, Tensor] = {}
        outputs, run = [], scan.kernel or partial(scan_in_chunks, is_delta=scan.is_delta)
        for call, *parts in zip(self._calls, *(term.split(sizes) for term in gathered), strict=True):
            first = torch.stack([states[strand.above] for strand in call]) if call[0].level else None
            with torch.autocast(self._device.type, enabled=False):  # States add up in float32.
                output, last = run(Terms(*(part.unflatten(0, (len(call), -1)) for part in parts)), first)
            states.update(zip(call, last.unbind(), strict=True))
            outputs.append(output.flatten(0, 1))
        return torch.cat(outputs).index_select(0, order.places)

    def _lead_in(self, reach: int) -> Iterator[int]:
        """Every node, and before each branch the `reach` nodes above it."""
        path: list[int] = []
        for node, depth in enumerate(self._depths.tolist()):
            if depth < len(path):
                del path[depth:]
                yield from [_NO_NODE] * (reach - depth) + path[max(depth - reach, 0) :]
            path.append(node)
            yield node

    @cached_property
    def _calls(self) -> list[list[_Strand]]:
        """Strands that are scanned side by side, the longest first. Padding at most doubles one."""
        calls: list[list[_Strand]] = []
        strands = sorted(self._strands(), key=lambda strand: (strand.level, -len(strand.nodes)))
        for _, (longest, *others) in groupby(strands, lambda strand: strand.level):
            calls.append([longest])
            for strand in others:
                if len(calls[-1][0].nodes) > 2 * max(len(strand.nodes), self._strand_nodes):
                    calls.append([])
                calls[-1].append(strand)
        return calls

    def _width(self, call: list[_Strand]) -> int:
        longest, chunk = len(call[0].nodes), CHUNK_TOKENS[self._device.type]
        return longest if longest < chunk else longest + -longest % chunk

    @cached_property
    def _padded(self) -> _Gathering:
        order = []
        for call in self._calls:
            for strand in call:
                order += strand.nodes + [_NO_NODE] * (self._width(call) - len(strand.nodes))
        return _Gathering.of(order, self._device)

    def _strands(self) -> Iterator[_Strand]:
        ends = self._ends
        # An only child comes right after its parent, and their subtrees end together.
        starts = F.pad(ends, (1, 1)).diff().nonzero()[:, 0].tolist()
        forks = [_Fork(len(ends), None, [])]
        for start, stop in pairwise(starts):
            while forks[-1].subtree_end <= start:
                forks.pop()
            above, nodes, end = forks[-1].strand, [*forks[-1].since, *range(start, stop)], int(ends[start])
            if end == stop or len(nodes) >= self._strand_nodes:
                above, nodes = _Strand(nodes, above, above.level + 1 if above else 0), []
                yield above
            forks.append(_Fork(end, above, nodes))
