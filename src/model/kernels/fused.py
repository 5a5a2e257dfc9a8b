"""The norm and the gated MLP that most families share, keeping less for the backward pass."""

import inspect
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from .linear import input_gradient, project, weight_gradient

_WHAT_CODE_DOES = ("co_code", "co_names", "co_consts")


def fuse_layers(model: nn.Module) -> None:
    """For a model on a CPU."""
    for module in model.modules():
        if computes_as(module, LlamaRMSNorm):
            vars(module)["forward"] = partial(_normalize, module)
        elif is_swiglu(module) and _is_plain_matrix(module.down_proj):
            vars(module)["forward"] = partial(_swiglu, module)


def is_swiglu(module: nn.Module) -> bool:
    return computes_as(module, LlamaMLP) and type(module.act_fn) in (nn.SiLU, SiLUActivation)


def computes_as(module: nn.Module, known: type[nn.Module]) -> bool:
    """transformers copies these classes into each family, and some copies differ by a clamp or a constant."""
    theirs, ours = _code_of(module.forward), _code_of(known.forward)
    if ours.co_filename != inspect.getfile(known):
        return False  # Someone has patched the class, so what it computes is no longer known.
    return all(getattr(theirs, part, None) == getattr(ours, part) for part in _WHAT_CODE_DOES)


def _code_of(function: Any) -> Any:
    """Under the decorators that transformers itself puts on a method."""
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    if package in ("transformers", "kernels") and hasattr(function, "__wrapped__"):
        return _code_of(function.__wrapped__)
    return getattr(function, "__code__", None)


def _is_plain_matrix(layer: Any) -> bool:
    return type(layer) is nn.Linear and layer.bias is None


def _normalize(norm: Any, states: Tensor) -> Any:
    normal = _RootMeanSquare.apply(states, norm.weight, norm.variance_epsilon)  # type: ignore[no-untyped-call]
    # Rounded once, where autocast would round and keep it for each layer that reads it.
    return normal.bfloat16() if torch.is_autocast_enabled("cpu") else normal


def _swiglu(mlp: Any, states: Tensor) -> Any:
    gate, up = mlp.gate_proj(states), mlp.up_proj(states)
    return _GatedProduct.apply(gate, up, mlp.down_proj.weight.to(gate.dtype))  # type: ignore[no-untyped-call]


class _RootMeanSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(states, weight)
        states = states.to(weight.dtype)
        scales = ctx.scales = states.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
        return (states * scales).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (states, weight), scales = ctx.saved_tensors, ctx.scales
        normal = states * scales
        products = grad_output * normal
        grad_weight = products.sum_to_size(weight.shape).clone() if ctx.needs_input_grad[1] else None
        along = products.mul_(weight).mean(-1, keepdim=True)
        grad_states = normal.mul_(-along).addcmul_(grad_output, weight).mul_(scales)
        return grad_states, grad_weight, None


class _GatedProduct(torch.autograd.Function):
    """`(silu(gate) * up) @ weight.T`. The two wide tensors on the way are cheap to compute again."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return project(F.silu(gate).mul_(up), weight)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        gate, up, weight = ctx.saved_tensors
        opened = F.silu(gate)
        grad_weight = weight_gradient(grad_output, opened * up, weight) if ctx.needs_input_grad[2] else None
        grad_gated = input_gradient(grad_output, weight)
        grad_up = opened.mul_(grad_gated)
        return torch.ops.aten.silu_backward(grad_gated.mul_(up), gate), grad_up, grad_weight
