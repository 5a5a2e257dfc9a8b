"""Attention with sinks, as in gpt-oss, by torch's fused kernels. transformers keeps every score in memory.

A sink is a key that every token sees, whose score is learned and whose value is zero. So it is put before
the first token, with a further feature that only it and the queries have.
"""

from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from .kernels.tree_attention import BlockwiseMask
from .scorer import Scorer, agree
from .tree import build_rows

_IMPLEMENTATION = "rl_sinks"
_MORE_FEATURES = 8  # A GPU's kernels want a multiple of this.


@torch.no_grad()
def fuse_sinks(scorer: Scorer) -> None:
    """A model stays as it is unless it has sinks, and then gives the same results with this attention."""
    model, rows = scorer.model, build_rows([(3, 4, 5, 6, 7)])
    if not any(name.endswith(".sinks") for name, _ in model.named_parameters()):
        return
    stock, expected = model.config._attn_implementation, scorer.states(rows)
    model.set_attn_implementation(_IMPLEMENTATION)
    with suppress(RuntimeError, TypeError):
        if agree(scorer.states(rows), expected):
            return
    model.set_attn_implementation(stock)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float,
    s_aux: Tensor,
    **_: Any,
) -> tuple[Tensor, None]:
    group = query.shape[1] // key.shape[1]
    query, key, value = (
        F.pad(each.to(value.dtype), (0, _MORE_FEATURES, 1, 0))
        for each in (query, key.repeat_interleave(group, 1), value.repeat_interleave(group, 1))
    )
    query[..., -1], key[:, :, 0, -1] = 1, s_aux / scaling
    mask = None if attention_mask is None else _with_sink(attention_mask)
    output = F.scaled_dot_product_attention(
        query, key, value, attn_mask=mask, is_causal=mask is None, scale=scaling
    )
    return output[:, :, 1:, :-_MORE_FEATURES].transpose(1, 2), None


def _with_sink(mask: Tensor) -> Tensor:
    if isinstance(mask, BlockwiseMask):
        return mask.with_root()
    return F.pad(mask, (1, 0, 1, 0), value=mask.dtype == torch.bool)


AttentionInterface.register(_IMPLEMENTATION, _attention)
AttentionMaskInterface.register(_IMPLEMENTATION, sdpa_mask)
