"""Attention over cached blocks, in which a token's result depends on its own keys alone.

Both products are weighted sums of rows of the cache, which `embedding_bag` adds up one after another
without copying them. The softmax runs over a length that the token's position fixes. So a token gets
the same bits in a prompt or as a sampled token, whatever shares its pass.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from .prefixes import BLOCK_SIZE, Fork, Node
from .states import ZERO_SLOT

IMPLEMENTATION = "rl_blocks"


@dataclass(frozen=True)
class LayerStore:
    keys: Tensor  # [block, head, feature, position]
    values: Tensor  # [block, head, position, feature]


class BlockStore:
    """Every layer's keys and values in blocks, or its recurrent states in slots.

    On a CPU, either takes memory only once it is written.
    """

    def __init__(self, blocks: int, slots: int = 0) -> None:
        self.blocks, self.slots = blocks, slots
        self._layers: list[LayerStore] = []
        self._states: list[Tensor] = []

    @property
    def bytes_per_slot(self) -> int:
        return sum(states[0].nbytes for states in self._states)

    def states(self, index: int, device: torch.device, *shape: int) -> Tensor:
        """[slot, *shape] in float32, for the pass's convolution or scan of that number."""
        if index == len(self._states):
            self._states.append(torch.empty(self.slots, *shape, dtype=torch.float32, device=device))
            self._states[index][ZERO_SLOT].zero_()
        return self._states[index]

    @property
    def bytes_per_block(self) -> int:
        return sum(layer.keys[0].nbytes + layer.values[0].nbytes for layer in self._layers)

    def layer(self, index: int, key: Tensor, value: Tensor) -> LayerStore:
        if index == len(self._layers):
            self._layers.append(self._allocate(key, value))
        return self._layers[index]

    def _allocate(self, key: Tensor, value: Tensor) -> LayerStore:
        keys = key.new_empty(self.blocks, key.shape[1], key.shape[2], BLOCK_SIZE)
        values = value.new_empty(self.blocks, value.shape[1], BLOCK_SIZE, value.shape[2])
        return LayerStore(keys, values)


@dataclass(frozen=True)
class _LayerShape:
    window: int | None
    heads: int
    key_heads: int
    features: int


@dataclass(frozen=True)
class _Bucket:
    """Tokens that see the same number of blocks, and where their keys and values lie."""

    rows: Tensor
    key_rows: Tensor  # [token * head * block, feature]
    value_rows: Tensor  # [token * head, position]
    unseen: Tensor  # [token, 1, position]


class Pass:
    """One run of the model over `nodes`, each of whose ancestors is in the store or among them."""

    def __init__(
        self, store: BlockStore, nodes: Sequence[Node], forks: Sequence[Fork], device: torch.device
    ) -> None:
        self._store, self._nodes, self._device = store, nodes, device
        self._copies = _group_forks(forks, device)
        self._blocks = torch.tensor([node.block.table[-1] for node in nodes], device=device)
        self._offsets = torch.tensor([node.position % BLOCK_SIZE for node in nodes], device=device)
        self._buckets: dict[_LayerShape, list[_Bucket]] = {}
        self._layers_done = 0

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        scale: float,
        cap: float | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """The next layer's attention. `sinks` is [head], and the other tensors [token, head, feature]."""
        layer = self._store.layer(self._layers_done, key, value)
        self._layers_done += 1
        self._write(layer, key, value)
        shape = _LayerShape(window, query.shape[1], key.shape[1], key.shape[2])
        if shape not in self._buckets:
            self._buckets[shape] = self._sort_into_buckets(shape)
        query = query * scale
        if len(self._buckets[shape]) == 1:
            return _attend(query, layer, self._buckets[shape][0], cap, sinks)
        output = query.new_empty(*query.shape[:2], value.shape[2])
        for bucket in self._buckets[shape]:
            output[bucket.rows] = _attend(query[bucket.rows], layer, bucket, cap, sinks)
        return output

    def _write(self, layer: LayerStore, key: Tensor, value: Tensor) -> None:
        layer.keys[self._blocks, :, :, self._offsets] = key
        layer.values[self._blocks, :, self._offsets] = value
        for length, sources, targets in self._copies:  # After the writes, which a fork may copy.
            for store in (layer.keys[:, :, :, :length], layer.values[:, :, :length]):
                store.index_copy_(0, targets, store.index_select(0, sources))

    def _sort_into_buckets(self, shape: _LayerShape) -> list[_Bucket]:
        by_width = defaultdict(list)
        for row, node in enumerate(self._nodes):
            width = len(node.block.table)
            if shape.window:
                width = min(width, 1 - (node.position % BLOCK_SIZE + 1 - shape.window) // BLOCK_SIZE)
            by_width[width].append(row)
        return [self._bucket(rows, width, shape) for width, rows in by_width.items()]

    def _bucket(self, rows: list[int], width: int, shape: _LayerShape) -> _Bucket:
        def count(end: int) -> Tensor:
            return torch.arange(end, dtype=torch.int32, device=self._device)

        tables = [self._nodes[row].block.table[-width:] for row in rows]
        table = torch.tensor(tables, dtype=torch.int32, device=self._device)
        key_head = count(shape.heads) // (shape.heads // shape.key_heads)
        pages = (table[:, None, :] * shape.key_heads + key_head[:, None])[..., None]
        own = (self._offsets[rows] + (width - 1) * BLOCK_SIZE)[:, None, None]
        distance = own - count(width * BLOCK_SIZE)
        unseen = (distance < 0) | (distance >= (shape.window or width * BLOCK_SIZE))
        value_rows = (pages * BLOCK_SIZE + count(BLOCK_SIZE)).flatten(2)
        # Unseen rows may hold anything, and zero times NaN is not zero: read the token's own instead.
        value_rows = torch.where(unseen, value_rows.gather(2, own.expand(-1, shape.heads, 1)), value_rows)
        key_rows = pages * shape.features + count(shape.features)
        return _Bucket(
            torch.tensor(rows, device=self._device), key_rows.flatten(0, 2), value_rows.flatten(0, 1), unseen
        )


def _group_forks(forks: Sequence[Fork], device: torch.device) -> list[tuple[int, Tensor, Tensor]]:
    """Lengths, sources and targets of the forks that one copy can make, in the order to make them."""
    groups: dict[tuple[int, int], list[Fork]] = defaultdict(list)
    last_round: dict[int, int] = {}  # In which each block was written.
    last_read: dict[int, int] = {}
    for fork in forks:
        after = (
            last_round.get(fork.source, -1),
            last_round.get(fork.target, -1),
            last_read.get(fork.target, -1),
        )
        turn = last_round[fork.target] = max(after) + 1
        last_read[fork.source] = max(turn, last_read.get(fork.source, 0))
        groups[turn, fork.length].append(fork)
    copies = []
    for (_, length), group in sorted(groups.items()):
        pairs = torch.tensor([(fork.source, fork.target) for fork in group], device=device)
        copies.append((length, pairs[:, 0], pairs[:, 1]))
    return copies


def _attend(
    query: Tensor, layer: LayerStore, bucket: _Bucket, cap: float | None, sinks: Tensor | None
) -> Tensor:
    tokens, heads, features = query.shape
    width = bucket.unseen.shape[2] // BLOCK_SIZE
    per_block = query[:, :, None].expand(-1, -1, width, -1).reshape(-1, features)
    scores = _weighted_sums(layer.keys, bucket.key_rows, per_block).view(tokens, heads, -1)
    if cap:
        scores = torch.tanh(scores / cap) * cap
    scores.masked_fill_(bucket.unseen, -torch.inf)
    if sinks is None:
        shares = scores.softmax(-1)
    else:  # A key that every token sees, whose value is zero.
        shares = torch.cat([scores, sinks.to(scores.dtype).expand(tokens, -1)[..., None]], -1)
        shares = shares.softmax(-1)[..., :-1]
    return _weighted_sums(layer.values, bucket.value_rows, shares.flatten(0, 1)).view(tokens, heads, -1)


def _weighted_sums(store: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    starts = _starts(*rows.shape, rows.device)
    return torch.embedding_bag(
        store.flatten(0, 2), rows.view(-1), starts, False, 0, False, weights.reshape(-1)
    )[0]


@lru_cache(16)
def _starts(sums: int, terms: int, device: torch.device) -> Tensor:
    return torch.arange(0, sums * terms, terms, dtype=torch.int32, device=device)


class Attention(Protocol):
    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        scale: float,
        cap: float | None,
        sinks: Tensor | None = None,
    ) -> Tensor: ...


current_pass: ContextVar[Attention] = ContextVar("current_pass")


@dataclass(frozen=True)
class _Reach:
    """Takes the place of the mask on its way from the model to each layer."""

    window: int | None


def _reach(*, mask_function: Callable[..., Any], local_size: int | None = None, **_: Any) -> _Reach:
    """The window comes from the mask, since not every model tells it to the attention function."""

    def sees(query: int, key: int) -> bool:
        return bool(mask_function(*torch.tensor([0, 0, query, key])))

    if local_size and (sees(local_size, 0) or not sees(local_size, 1)):
        raise NotImplementedError("its local attention is not a sliding window")
    return _Reach(local_size)


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Reach,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    scale = query.shape[2] ** -0.5 if scaling is None else scaling
    output = current_pass.get().attend(query, key, value, attention_mask.window, scale, softcap, s_aux)
    return output[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _reach)
