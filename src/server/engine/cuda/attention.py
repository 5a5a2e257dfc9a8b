"""A layer's attention in two calls: one writes to the paged cache, and one reads it."""

import torch
from torch import Tensor
from triton import next_power_of_2

from ..forward.attention import BlockStore, LayerStore, Pass
from ..forward.prefixes import BLOCK_SIZE, Block, Fork, Node
from . import kernels
from .layout import PassLayout, pack

_NARROWEST = 16  # What `tl.dot` takes at the least, in each dimension.
_STEP_BYTES = 16384  # Of keys, and again of values. Two steps fit in the shared memory of any recent GPU.


class PagedStore(BlockStore):
    """Keys and values alike are [block, head, position, feature], so that a token's features lie together."""

    def _allocate(self, key: Tensor, value: Tensor) -> LayerStore:
        heads = key.shape[1]
        return LayerStore(
            *(value.new_empty(self.blocks, heads, BLOCK_SIZE, t.shape[2]) for t in (key, value))
        )


class PagedPass:
    """One run of the model. It reads nothing of `layout` on the host, so a graph can replay it."""

    def __init__(self, store: BlockStore, layout: PassLayout) -> None:
        self._store, self._layout = store, layout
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
        layer, layout = self._store.layer(self._layers_done, key, value), self._layout
        self._layers_done += 1
        query, key, value = (
            each if each.stride(2) == 1 else each.contiguous() for each in (query, key, value)
        )
        rows, key_heads, key_width = key.shape
        key_columns, value_columns = (max(_NARROWEST, next_power_of_2(t.shape[2])) for t in (key, value))
        sizes = {
            "KEY_HEADS": key_heads,
            "KEY_WIDTH": key_width,
            "KEY_COLUMNS": key_columns,
            "VALUE_WIDTH": value.shape[2],
            "VALUE_COLUMNS": value_columns,
            "BLOCK": BLOCK_SIZE,
        }
        columns = max(key_columns, value_columns)
        warps = 4 if columns <= 128 else 8
        kernels.write_cache[rows, key_heads](
            layer.keys, layer.values, key, value, layout.blocks, layout.origins,
            *key.stride()[:2], *value.stride()[:2], **sizes, num_warps=warps, **kernels.OPTIONS,
        )  # fmt: skip
        group = query.shape[1] // key_heads
        # Tensor cores take 64 rows at a time. Without them, a row that a sampled token leaves empty costs.
        tile = max(_NARROWEST if value.dtype == torch.float32 else 64, next_power_of_2(group))
        step = min(BLOCK_SIZE, max(_NARROWEST, _STEP_BYTES // (columns * value.element_size())))
        output = value.new_empty(rows, query.shape[1], value.shape[2])
        kernels.attention[rows, key_heads](
            output, query, layer.keys, layer.values, sinks,
            layout.places, layout.before, layout.remaining, layout.table_starts, layout.tables,
            *query.stride()[:2], float(scale),
            WINDOW=window or 0, CAP=float(cap or 0), GROUP=group, ROWS=tile, STEP=step, **sizes,
            num_warps=warps, num_stages=2, **kernels.OPTIONS,
        )  # fmt: skip
        return output


class AttentionTrial:
    """In the place of a pass, it tries the kernels on each kind of layer, past the end of a block."""

    def __init__(self) -> None:
        self._tried: set[object] = set()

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
        if (
            kind := (query.shape, key.shape, value.shape, window, scale, cap, sinks is None)
        ) not in self._tried:
            self._tried.add(kind)
            self._compare([query, key, value], window, scale, cap, sinks)
        return value.new_zeros(*query.shape[:2], value.shape[2])

    def _compare(
        self,
        examples: list[Tensor],
        window: int | None,
        scale: float,
        cap: float | None,
        sinks: Tensor | None,
    ) -> None:
        rows, device, generator = BLOCK_SIZE + 16, examples[0].device, torch.Generator().manual_seed(0)
        nodes = [Node(0, place, Block((2,) if place < BLOCK_SIZE else (2, 0))) for place in range(rows - 8)]
        nodes.append(Node(0, BLOCK_SIZE + 3, Block((2, 1))))
        forks = [Fork(0, 1, 3)]
        query, key, value = (
            torch.randn(rows, *each.shape[1:], generator=generator).to(examples[2]) for each in examples
        )
        layout = PassLayout.over(pack(nodes, forks, [], rows).to(device), rows)
        found = PagedPass(PagedStore(3), layout).attend(query, key, value, window, scale, cap, sinks)
        query, key, wide = (each[: len(nodes)].float() for each in (query, key, value))
        expected = Pass(BlockStore(3), nodes, forks, device).attend(
            query, key, wide, window, scale, cap, sinks
        )
        if not (found[: len(nodes)] - expected).abs().max() < max(1e-3, 8 * torch.finfo(value.dtype).eps):
            raise NotImplementedError("the attention kernel differs from plain attention")
