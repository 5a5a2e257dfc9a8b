"""Routed experts in four kernels, whose shapes depend on the size of the pass and not on the routing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.glm4_moe.modeling_glm4_moe import Glm4MoeTopkRouter
from triton import cdiv, next_power_of_2

from ....model.experts import Experts, find_experts
from ....model.kernels.fused import computes_as
from ..forward.experts import redirect_routers
from . import kernels
from .layers import multiply, tile_for

_GROUPING_STEP = 1024
_ROUTED_ROWS = 8
_MIXED_ELEMENTS = 2048  # A program of the weighted sum takes as many rows as make this many.


def use_expert_kernels(model: nn.Module) -> None:
    """The matrices stay where they are, in the stock layout."""
    for experts in find_experts(model):
        scores = partial(_router_scores, experts.matrices(experts.names[0]).dtype)
        for router in experts.routers:
            if computes_as(router, Glm4MoeTopkRouter) and router.num_group == 1:
                vars(router)["forward"] = partial(_route_in_one_group, router, scores)
        redirect_routers(experts, scores)
        vars(experts.module)["forward"] = partial(mix, experts)


def _router_scores(dtype: torch.dtype, states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return multiply(states, weight.to(dtype), bias, None, torch.float32)


def _route_in_one_group(router: Any, scores: Callable[..., Tensor], states: Tensor) -> tuple[Tensor, ...]:
    """GLM's and Nemotron's router, whose own code takes twenty calls."""
    logits = scores(states.flatten(0, -2), router.weight)
    (tokens, count), choices = logits.shape, router.top_k
    shares, chosen = logits.new_empty(tokens, choices), logits.new_empty(tokens, choices, dtype=torch.int64)
    kernels.route[(cdiv(tokens, _ROUTED_ROWS),)](
        chosen, shares, logits, router.e_score_correction_bias, tokens, float(router.routed_scaling_factor),
        EXPERTS=count, CHOICES=choices, NORMALISED=bool(router.norm_topk_prob),
        ROWS=_ROUTED_ROWS, COLUMNS=next_power_of_2(count), **kernels.OPTIONS,
    )  # fmt: skip
    return logits, shares, chosen


def mix(experts: Experts, states: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    (tokens, choices), count = chosen.shape, experts.module.num_experts
    pairs = tokens * choices
    order, counts = (chosen.new_empty(size, dtype=torch.int32) for size in (pairs, count))
    kernels.group_pairs[(count,)](
        order, counts, chosen.contiguous(), pairs, STEP=_GROUPING_STEP, **kernels.OPTIONS
    )

    def product(inputs: Tensor, name: str) -> Tensor:
        matrices = experts.matrices(name)
        _, outputs, width = matrices.shape
        output, tile = matrices.new_empty(pairs, outputs), tile_for(pairs // count, matrices.dtype)
        # Each expert leaves one tile unfilled at most.
        grid = min(pairs, pairs // tile["ROWS"] + count), cdiv(outputs, tile["COLUMNS"])
        kernels.expert_product[grid](
            output, inputs.contiguous(), matrices, experts.biases(name), order, counts, pairs,
            OUTPUTS=outputs, INPUTS=width, TRANSPOSED=experts.module.is_transposed,
            PAIRS_A_ROW=pairs // len(inputs), EXPERTS=count, EXPERT_COLUMNS=next_power_of_2(count),
            **tile, **kernels.OPTIONS,
        )  # fmt: skip
        return output

    first, second = experts.names
    by_pair = product(experts.activate(product(states, first)), second)
    width = by_pair.shape[1]
    output, columns = states.new_empty(tokens, width), next_power_of_2(width)
    rows = max(1, _MIXED_ELEMENTS // columns)
    kernels.mix_pairs[(cdiv(tokens, rows),)](
        output, by_pair, shares.contiguous(), tokens,
        WIDTH=width, CHOICES=choices, ROWS=rows, COLUMNS=columns,
        num_warps=4 if columns <= _MIXED_ELEMENTS else 8, **kernels.OPTIONS,
    )  # fmt: skip
    return output
