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

from ..tree import Tree

BLOCK_NODES = {"cpu": 128, "cuda": 1024}
"""A tree up to this size is one block, and takes an ordinary mask."""


@dataclass(frozen=True)
class _NodeBlock:
    nodes: slice
    seen: Tensor
    """The ancestors of its first node, then its own nodes."""


class BlockwiseMask(Tensor):
    """Goes through a model as its 4-D mask, and takes over each attention call that it reaches.

    It has no memory behind it. A model that reads it in any other way gets NaN, which the probe notices.
    """

    _blocks: list[_NodeBlock]
    _depths: Tensor
    _ends: Tensor
    _window: int | None
    _biases: list[Tensor]
    _rooted: "BlockwiseMask | None" = None

    @classmethod
    def of(cls, tree: Tree, block_nodes: int, device: torch.device, window: int | None) -> "BlockwiseMask":
        size = len(tree.depths)
        mask = cls._blank(size, device, window)
        mask._depths, mask._ends = tree.depths.to(device), tree.subtree_ends.to(device)
        for start in range(0, size, block_nodes):
            stop = min(start + block_nodes, size)
            above = tree.subtree_ends[:start] > start
            if window is not None:
                above &= tree.depths[:start] > tree.depths[start:stop].min() - window
            seen = torch.cat([above.nonzero()[:, 0], torch.arange(start, stop)])
            mask._blocks.append(_NodeBlock(slice(start, stop), seen.to(device)))
        return mask

    def with_root(self) -> "BlockwiseMask":
        """With one more node in front, which all others see, whatever the window."""
        if self._rooted is None:
            size, root = len(self._depths) + 1, self._depths.new_zeros(1)
            mask = self._rooted = self._blank(size, self._depths.device, self._window)
            mask._depths = torch.cat([root + size, self._depths])
            mask._ends = torch.cat([root + size, self._ends + 1])
            for block in self._blocks:
                nodes = slice(block.nodes.start and block.nodes.start + 1, block.nodes.stop + 1)
                mask._blocks.append(_NodeBlock(nodes, torch.cat([root, block.seen + 1])))
        return self._rooted

    @classmethod
    def _blank(cls, size: int, device: torch.device, window: int | None) -> "BlockwiseMask":
        mask = torch.full((), math.nan, device=device).expand(1, 1, size, size).as_subclass(cls)
        mask._window, mask._blocks, mask._biases = window, [], []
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
            result = func(*args, **options)
            # Gemma 4 slices its masks, also where that leaves them whole.
            return args[0] if func is Tensor.__getitem__ and result.shape == args[0].shape else result

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, options: Mapping[str, Any]) -> Tensor:
        if _suits_cpu_kernel(query, key, value, options):
            if not self._biases:
                self._biases = [torch.where(self._visible(block), 0.0, -math.inf) for block in self._blocks]
            # Always in float32, in which the kernel's backward pass takes half the time.
            arguments = (
                query.float(),
                key.float(),
                value.float(),
                self._blocks,
                self._biases,
                options.get("scale"),
            )
            output: Tensor = _CpuAttention.apply(*arguments)  # type: ignore[no-untyped-call]
            return output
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
        self, block: _NodeBlock, options: Mapping[str, Any], query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        keys, values = key.index_select(2, block.seen), value.index_select(2, block.seen)
        return scaled_dot_product_attention(query, keys, values, attn_mask=self._visible(block), **options)

    def _visible(self, block: _NodeBlock) -> Tensor:
        seen = block.seen
        nodes = seen[block.nodes.start - block.nodes.stop :, None]
        visible = (seen <= nodes) & (nodes < self._ends[seen])
        if self._window is not None:
            visible &= self._depths[seen] > self._depths[nodes] - self._window
        return visible[None, None]


def _suits_cpu_kernel(query: Tensor, key: Tensor, value: Tensor, options: Mapping[str, Any]) -> bool:
    return (
        query.is_cpu
        and query.shape == key.shape == value.shape
        and all(each.stride(-1) == 1 for each in (query, key, value))
        and not any(setting for name, setting in options.items() if name != "scale")
    )


class _CpuAttention(torch.autograd.Function):
    """Calls the kernel's own backward pass, so that no block is computed again, nor its keys kept."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        blocks: Sequence[_NodeBlock],
        biases: Sequence[Tensor],
        scale: float | None,
    ) -> Tensor:
        # With the heads of a node side by side, as the model's next layer wants them.
        output = torch.empty_like(query.transpose(1, 2), memory_format=torch.contiguous_format).transpose(
            1, 2
        )
        normalisers = []
        for block, bias in zip(blocks, biases, strict=True):
            output[:, :, block.nodes], normaliser = (
                torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                    *_inputs_of(block, query, key, value), attn_mask=bias, scale=scale
                )
            )
            normalisers.append(normaliser)
        ctx.save_for_backward(query, key, value, output, *normalisers)
        ctx.blocks, ctx.biases, ctx.scale = blocks, biases, scale
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, *normalisers = ctx.saved_tensors
        grad_query, grad_key, grad_value = (
            each.new_zeros(each.transpose(1, 2).shape) for each in (query, key, value)
        )
        for block, bias, normaliser in zip(ctx.blocks, ctx.biases, normalisers, strict=True):
            parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                grad_output[:, :, block.nodes],
                *_inputs_of(block, query, key, value),
                output[:, :, block.nodes],
                normaliser,
                dropout_p=0.0,
                is_causal=False,
                attn_mask=bias,
                scale=ctx.scale,
            )
            grad_query[:, block.nodes] = parts[0].transpose(1, 2)
            grad_key.index_add_(1, block.seen, parts[1].transpose(1, 2))
            grad_value.index_add_(1, block.seen, parts[2].transpose(1, 2))
        return *(each.transpose(1, 2) for each in (grad_query, grad_key, grad_value)), None, None, None


def _inputs_of(block: _NodeBlock, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if len(block.seen) == block.nodes.stop:  # It sees all that comes before it, as in a shared prompt.
        return query[:, :, block.nodes], key[:, :, : block.nodes.stop], value[:, :, : block.nodes.stop]
    return query[:, :, block.nodes], key.index_select(2, block.seen), value.index_select(2, block.seen)
