"""Computing in bfloat16, with float32 kept for what trains and for the sum that runs through the layers."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from .experts import is_experts, redirect
from .files.adapter_files import Factors

# Recurrent layers read these in float32. Rounded, they would be off by the same amount at every token.
_DECAYS = ("A_log", "dt_bias")


def round_vectors(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """For a model that runs without autocast, whose every layer must then give `dtype`."""
    exact = (*(getattr(model, "_keep_in_fp32_modules_strict", None) or ()), *_DECAYS)
    for name, weight in model.named_parameters():
        if not any(part in name for part in exact):
            weight.data = weight.data.to(dtype)


def round_embeddings(model: nn.Module, dtype: torch.dtype) -> None:
    """So that master weights and their frozen copy start the same float32 sum."""
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.register_forward_hook(partial(_rounded, dtype))
            # Gemma multiplies the rows by a scale, and takes both in the precision of the weight.
            if isinstance(scale := getattr(module, "embed_scale", None), Tensor):
                scale.copy_(scale.to(dtype))
            if type(module) is not nn.Embedding:
                redirect(module, {nn.functional.embedding: partial(_look_up, dtype)})


def _look_up(dtype: torch.dtype, *args: Any, **kwargs: Any) -> Tensor:
    return nn.functional.embedding(*args, **kwargs).to(dtype)


def _rounded(dtype: torch.dtype, module: nn.Module, inputs: object, rows: Tensor) -> Tensor:
    return rows.to(dtype).float()


def dither(model: nn.Module) -> None:
    """Move master weights that came from bfloat16 to random places among the values that round to them.

    Otherwise each starts half a rounding step from any change, and the rounded model ignores the first
    updates. After this, an update carries weights over an edge in proportion to its size.
    """
    layers = [m for m in model.modules() if isinstance(m, nn.Linear | nn.Embedding | Conv1D) or is_experts(m)]
    for weight in {each for layer in layers for each in layer.parameters(recurse=False)}:
        if weight.requires_grad and weight.ndim > 1:
            own = (weight.to_local() if isinstance(weight, DTensor) else weight).detach().view(torch.int32)
            for matrix in own if own.ndim > 2 else [own]:
                for bits in matrix.split(256 if own.is_cpu else 4096):
                    bits += _offsets(bits)


def _offsets(bits: Tensor) -> Tensor:
    """A hash of each weight, its neighbour and its column, so that sharding the rows changes nothing."""
    columns = torch.arange(bits.shape[-1], dtype=torch.int32, device=bits.device)
    key = (bits ^ (bits.roll(1, -1) >> 16)) + columns * 0x3C6EF35F
    for _ in range(2):
        key = (key ^ (key >> 15)) * 0x2C1B3C6D
    # An offset of half a step would be a tie. Zeros stay, as in a layer that starts switched off.
    return (key >> 16).clamp_(min=-0x7FFF) * ((bits & 0xFFFF == 0) & (bits & 0x7FFFFFFF != 0))


def adapted(layer: nn.Linear | Conv1D, factors: Factors, scale: float, inputs: Tensor) -> Tensor:
    """A layer's output plus its adapter's, rounded once. Added to a rounded one, a small one would vanish."""
    weight = layer.weight if isinstance(layer, Conv1D) else layer.weight.T
    inputs = inputs.to(weight.dtype)
    change = nn.functional.linear(nn.functional.linear(inputs, factors.down) * scale, factors.up)
    output = torch.addmm(change.flatten(0, -2), inputs.flatten(0, -2), weight).view(change.shape)
    return output if layer.bias is None else output + layer.bias.to(output.dtype)


def widened(dtype: torch.dtype) -> AbstractContextManager[object]:
    """Inside, a model that is held in `dtype` computes in float32, so that a probe can be strict."""
    return nullcontext() if dtype == torch.float32 else _Widened()


class _Widened(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is nn.functional.embedding:
            return func(*args, **(kwargs or {})).float()
        if getattr(func, "__name__", "") == "__get__":  # A property, which needs no copy.
            return torch.float32 if (found := func(*args)) is torch.bfloat16 else found
        return func(*tree_map(_widen, args), **tree_map(_widen, kwargs or {}))


def _widen(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype == torch.bfloat16:
        return value.float()
    return torch.float32 if value is torch.bfloat16 else value
