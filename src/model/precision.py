"""Computing in bfloat16, with float32 kept for what trains and for the sum that runs through the layers."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from .adapter_files import Factors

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


def _rounded(dtype: torch.dtype, module: nn.Module, inputs: object, rows: Tensor) -> Tensor:
    return rows.to(dtype).float()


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
