"""Float32 products on a CPU by oneDNN, which uses vector units that torch's default leaves idle on AMD."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

SMALLEST_WEIGHT = 2**16
"""oneDNN compiles a kernel for each number of rows, which a smaller matrix does not repay."""
_SLAB_ROWS = 4096


def speed_up_linears(model: nn.Module, *, but: nn.Module | None) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and module is not but and _suits(module.weight):
            vars(module)["forward"] = partial(_forward, module)


def project_into(out: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs @ weight.T`, with no temporary of the result's size."""
    if not _suits(weight):
        return torch.mm(inputs, weight.T, out=out)
    for part, slab in zip(out.split(_SLAB_ROWS, dim=1), weight.split(_SLAB_ROWS), strict=True):
        part.copy_(_project(inputs, slab))
    return out


def project(inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs @ weight.T`, for use inside an autograd function."""
    # Detached, or autograd would take the result for a view, which models may not change in place.
    return (_project(inputs, weight) if _suits(weight) and inputs.numel() else inputs @ weight.T).detach()


def input_gradient(grad_output: Tensor, weight: Tensor) -> Tensor:
    return project(grad_output, weight.T)


def weight_gradient(grad_output: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    grad_rows, rows = grad_output.reshape(-1, weight.shape[0]), inputs.reshape(-1, weight.shape[1])
    if not _suits(weight) or not len(rows):
        return grad_rows.T @ rows
    # With a third dimension, torch transposes on all its threads.
    return _project(grad_rows.T[None].contiguous()[0], rows.contiguous().T)


def _suits(weight: Tensor) -> bool:
    is_float32 = weight.dtype == torch.float32  # torch's own bfloat16 products are oneDNN's.
    return weight.is_cpu and is_float32 and weight.numel() >= SMALLEST_WEIGHT and _has_kernels()


@cache
def _has_kernels() -> bool:
    """The operators are private, and not in every build."""
    square = torch.ones(2, 2)
    try:
        _project(square, square.T)
    except (AttributeError, RuntimeError):
        return False
    return torch.backends.cpu.get_cpu_capability().startswith("AVX")


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    if torch.is_autocast_enabled("cpu"):
        return nn.Linear.forward(layer, inputs)
    product: Tensor = _Product.apply(inputs, layer.weight)  # type: ignore[no-untyped-call]
    return product if layer.bias is None else product + layer.bias


def _project(inputs: Tensor, weight: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, None, "none", [], "")
    return product


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        # A frozen layer, as under an adapter, need not keep its inputs.
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return project(inputs, weight)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        return (
            input_gradient(grad_output, weight) if ctx.needs_input_grad[0] else None,
            weight_gradient(grad_output, inputs, weight) if ctx.needs_input_grad[1] else None,
        )
