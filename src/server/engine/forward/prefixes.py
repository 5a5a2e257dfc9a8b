"""Which token sequences the cache holds, and in which blocks. No tensors live here."""

from dataclasses import dataclass, field

BLOCK_SIZE = 64


@dataclass(eq=False, slots=True)
class Block:
    """Room for the keys and values of `BLOCK_SIZE` consecutive positions of one sequence."""

    table: tuple[int, ...]
    """The number of each block from the start of the sequence up to and including this one."""
    stem: "Node | None" = None
    first_token: int = -1
    """With `stem`, the edge of the tree that leads into this block."""
    filled: int = 0
    users: int = 0
    """Sequences whose tip is here, and blocks whose stem is."""


@dataclass(eq=False, slots=True)
class Node:
    """One token after one exact prefix."""

    token: int
    position: int
    block: Block
    children: dict[int, "Node"] = field(default_factory=dict)


@dataclass(frozen=True)
class Fork:
    """A new block that starts as a copy of the first `length` positions of another."""

    source: int
    target: int
    length: int


class PrefixTree:
    """A tree of tokens over a fixed number of blocks. Unused leaves are evicted, oldest first."""

    def __init__(self, blocks: int) -> None:
        self._capacity = blocks
        self._next_number = 0
        self._unused: dict[Block, None] = {}
        self._forks: list[Fork] = []
        self.root = Node(-1, -1, Block((), users=1))

    def hold(self, node: Node) -> None:
        node.block.users += 1
        self._unused.pop(node.block, None)

    def release(self, node: Node) -> None:
        node.block.users -= 1
        if node.block.users == 0:
            self._unused[node.block] = None

    def grow(self, tip: Node, token: int) -> Node | None:
        """Add a child to a held `tip`, and move the hold to it. None if every block is in use."""
        offset = (tip.position + 1) % BLOCK_SIZE
        block = tip.block
        if offset == 0 or block.filled > offset:
            number = self._take_number()
            if number is None:
                return None
            if offset:
                self._forks.append(Fork(block.table[-1], number, offset))
            earlier = block.table[:-1] if offset else block.table
            # The caller's hold on the old block becomes the new block's hold on its stem.
            block = Block((*earlier, number), tip, token, users=1)
        block.filled = offset + 1
        child = tip.children[token] = Node(token, tip.position + 1, block)
        return child

    def take_forks(self) -> list[Fork]:
        """The copies that `grow` has called for since the last time, in the order to make them."""
        forks, self._forks = self._forks, []
        return forks

    def _take_number(self) -> int | None:
        if self._next_number < self._capacity:
            self._next_number += 1
            return self._next_number - 1
        block = next(iter(self._unused), None)
        if block is None or block.stem is None:
            return None
        del self._unused[block]
        del block.stem.children[block.first_token]
        self.release(block.stem)
        return block.table[-1]
