"""Attention over a large prefix tree, a block of nodes at a time, with no mask of the tree's size.

In depth-first order, whatever a block sees before its start is an ancestor of its first node. So a block
attends to that one path and to itself, whatever else the tree holds.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from policy.tree import Tree

BLOCK_NODES = {"cpu": 2048, "cuda": 1024}
"""A tree up to this size is one block, and takes an ordinary mask."""


@dataclass(frozen=True)
class _Block:
    nodes: slice
    seen: Tensor
    """The ancestors of its first node, then its own nodes."""


class BlockwiseMask(Tensor):
    """Goes through a model as its 4-D mask, and takes over each attention call that it reaches.

    It has no memory behind it. A model that reads it in any other way gets NaN, which the probe notices.
    """

    _blocks: list[_Block]
    _depths: Tensor
    _ends: Tensor
    _window: int | None

    @classmethod
    def of(cls, tree: Tree, block_nodes: int, device: torch.device, window: int | None) -> "BlockwiseMask":
        size = len(tree.depths)
        mask = torch.full((), math.nan, device=device).expand(1, 1, size, size).as_subclass(cls)
        mask._depths, mask._ends, mask._window = tree.depths.to(device), tree.subtree_ends.to(device), window
        mask._blocks = []
        for start in range(0, size, block_nodes):
            stop = min(start + block_nodes, size)
            above = tree.subtree_ends[:start] > start
            if window is not None:
                above &= tree.depths[:start] > tree.depths[start:stop].min() - window
            seen = torch.cat([above.nonzero()[:, 0], torch.arange(start, stop)])
            mask._blocks.append(_Block(slice(start, stop), seen.to(device)))
        return mask

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        options = dict(kwargs or {})
        if func is scaled_dot_product_attention and len(args) == 3:
            return options.pop("attn_mask")._attend(*args, options)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **options)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, options: Mapping[str, Any]) -> Tensor:
        outputs = []
        queries = query.split([block.nodes.stop - block.nodes.start for block in self._blocks], dim=2)
        for block, own in zip(self._blocks, queries, strict=True):
            attend = partial(self._attend_block, block, options)
            # Computed again in the backward pass, so that no block's mask or keys are kept until then.
            if torch.is_grad_enabled():
                attend = partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False)
            outputs.append(attend(own, key, value))
        return torch.cat(outputs, dim=2)

    def _attend_block(
        self, block: _Block, options: Mapping[str, Any], query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        seen = block.seen
        nodes = seen[-query.shape[2] :, None]
        visible = (seen <= nodes) & (nodes < self._ends[seen])
        if self._window is not None:
            visible &= self._depths[seen] > self._depths[nodes] - self._window
        keys, values = key.index_select(2, seen), value.index_select(2, seen)
        return scaled_dot_product_attention(query, keys, values, attn_mask=visible[None, None], **options)
