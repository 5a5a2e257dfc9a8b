"""Training a mixture of experts in the run's precision, which transformers' grouped product ignores."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..experts import Experts, find_experts, redirect
from .logprobs import gradient_of


def train_experts_in(model: nn.Module, dtype: torch.dtype) -> None:
    for experts in find_experts(model):
        vars(experts.module)["forward"] = partial(_mix, experts, dtype)
        for router in experts.routers if dtype != torch.float32 else ():
            redirect(router, {F.linear: partial(_router_scores, dtype)})


def _router_scores(dtype: torch.dtype, states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Left in float32, as in the sampler. Rounded scores tie, and the two would choose other experts."""
    with torch.autocast(states.device.type, enabled=False):
        scores = F.linear(states.to(dtype).float(), weight.to(dtype).float())
        return scores if bias is None else scores + bias.to(dtype)


def _mix(experts: Experts, dtype: torch.dtype, states: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    (tokens, choices), (first, second) = chosen.shape, experts.names
    owners, order = chosen.flatten().sort(stable=True)
    every_expert = torch.arange(experts.module.num_experts, device=chosen.device)
    ends = torch.searchsorted(owners, every_expert, right=True, out_int32=True)
    places = order.argsort()

    def multiply(rows: Tensor, name: str) -> Tensor:
        stack = getattr(experts.module, name)
        if _suits_grouped_kernel(rows, stack):
            product = torch._grouped_mm(rows, experts.matrices(name).to(dtype).mT, ends)
        else:
            product = _Products.apply(rows, stack, ends.tolist(), experts.module.is_transposed)  # type: ignore[no-untyped-call]
        if (biases := experts.biases(name)) is None:
            return product
        # Gathered in float32, since the gradient is a long sum.
        return product + F.embedding(owners, biases.to(dtype).float()).to(dtype)

    with torch.autocast(states.device.type, enabled=False):
        rows = _Permuted.apply(states.to(dtype).repeat_interleave(choices, 0), order, places)  # type: ignore[no-untyped-call]
        # Computed again, since an activation may keep several tensors of its size.
        rows = checkpoint(
            experts.activate, multiply(rows, first), use_reentrant=False, preserve_rng_state=False
        )
        rows = multiply(rows, second)
        rows = _Permuted.apply(rows, places, order).view(tokens, choices, -1)  # type: ignore[no-untyped-call]
        return torch.bmm(shares.to(dtype)[:, None], rows)[:, 0]


def _suits_grouped_kernel(rows: Tensor, stack: Tensor) -> bool:
    """It takes all experts in one call, and never waits for the device."""
    return rows.is_cuda and rows.dtype == torch.bfloat16 and not any(size % 8 for size in stack.shape[1:])


class _Permuted(torch.autograd.Function):
    """Its gradient is a permutation too, where that of indexing is a sum which must sort to be repeatable."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        return grad_output.index_select(0, *ctx.saved_tensors), None, None


class _Products(torch.autograd.Function):
    """Each expert's rows times its matrix. Only the experts that a pass meets are read, or rounded."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, stack: Tensor, ends: list[int], is_transposed: bool) -> Tensor:
        spans = enumerate(zip([0, *ends], ends, strict=False))
        ctx.spans = {expert: slice(start, end) for expert, (start, end) in spans if end > start}
        ctx.stack, ctx.is_transposed = stack, is_transposed
        ctx.save_for_backward(rows if stack.requires_grad else None)
        matrices = stack.mT if is_transposed else stack
        output = rows.new_empty(len(rows), matrices.shape[1])
        for expert, span in ctx.spans.items():
            torch.mm(rows[span], matrices[expert].to(rows.dtype).T, out=output[span])
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        (rows,), stack = ctx.saved_tensors, ctx.stack
        matrices, grad_output = stack.mT if ctx.is_transposed else stack, grad_output.contiguous()
        grad_rows = grad_output.new_empty(len(grad_output), matrices.shape[2])
        for expert, span in ctx.spans.items():
            torch.mm(grad_output[span], matrices[expert].to(grad_output.dtype), out=grad_rows[span])
        if rows is not None:
            # Added in place. A gradient of its own for each pass would cost more than the products.
            total = gradient_of(stack)
            for expert, span in ctx.spans.items():
                left, right = (rows, grad_output) if ctx.is_transposed else (grad_output, rows)
                if total.dtype == rows.dtype:
                    total[expert].addmm_(left[span].T, right[span])
                else:
                    total[expert].add_(left[span].T @ right[span])
        return grad_rows, None, None, None
