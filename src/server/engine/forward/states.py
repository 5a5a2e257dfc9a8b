"""After which tokens the cache holds the state of the recurrent layers, and in which slots. No tensors."""

import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from .prefixes import Node

ZERO_SLOT = 0
"""It holds the state before the first token, and is never written."""
FEWEST_SLOTS = 3
"""That one, and two with which a lone sequence can always go on."""


def slots_for(sequences: int) -> int:
    """One for each sequence, and as many again for prompts, and for turns that wait for a tool."""
    return 2 * sequences + FEWEST_SLOTS


@dataclass
class Strand:
    """Consecutive rows of a pass that hold consecutive tokens of a sequence.

    A slot that one strand writes is read by no other strand of the pass, so they may run in any order.
    """

    start: int
    length: int
    source: int
    """The slot with the state before its first token."""
    saves: dict[int, int] = field(default_factory=dict)
    """The slot that takes the state after a token, by the token's place in the strand."""


class StateSlots:
    def __init__(self, slots: int) -> None:
        self._free = list(range(slots - 1, ZERO_SLOT, -1))
        self._slots: OrderedDict[Node, int] = OrderedDict()  # The least recently used is first.
        self._lasting: set[Node] = set()
        self._in_pass: set[int] = set()
        self._replaced: list[int] = []

    def __contains__(self, node: Node) -> bool:
        return node.position < 0 or node in self._slots

    def read(self, node: Node) -> int:
        if node.position < 0:
            return ZERO_SLOT
        self._slots.move_to_end(node)
        self._in_pass.add(self._slots[node])
        return self._slots[node]

    def may_overwrite(self, node: Node) -> bool:
        return node in self._slots and node not in self._lasting and self._slots[node] not in self._in_pass

    def take(self, node: Node) -> int:
        """The node's slot, which it gives up."""
        self._lasting.discard(node)
        self._in_pass.add(self._slots[node])
        return self._slots.pop(node)

    def has_room(self, ranks: Mapping[Node, int], rank: float = math.inf) -> bool:
        """Whether `take_any` can spare the states that the sequences before `rank` wait on."""
        return bool(self._free) or any(ranks.get(node, math.inf) >= rank for node in self._idle())

    def take_any(self, ranks: Mapping[Node, int]) -> int:
        """A free slot, else the oldest that no sequence waits on, else that of the last one in line."""
        if not self._free:
            return self.take(max(self._idle(), key=lambda node: ranks.get(node, math.inf)))
        self._in_pass.add(self._free[-1])
        return self._free.pop()

    def put(self, node: Node, slot: int) -> None:
        if node in self._slots:
            self._replaced.append(self._slots.pop(node))
        self._slots[node] = slot

    def keep(self, node: Node) -> None:
        """Others are likely to start from it, so it stays until room is needed."""
        if node in self._slots:
            self._lasting.add(node)

    def end_pass(self) -> None:
        self._free += self._replaced
        self._in_pass, self._replaced = set(), []

    def drop_unless_kept(self, node: Node) -> None:
        """Between passes."""
        if self.may_overwrite(node):
            self._free.append(self._slots.pop(node))

    def _idle(self) -> Iterator[Node]:
        return (node for node, slot in self._slots.items() if slot not in self._in_pass)
