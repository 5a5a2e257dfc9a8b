"""Products and norms that take one call each, whatever the number of rows."""

import copy
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from triton import cdiv, next_power_of_2

from ..forward.layers import Linear, LowRank, is_norm, make_invariant
from . import kernels
from .rotary import use_rotary_kernel

_MANY_ROWS = 256
_NORM_ELEMENTS = 2048  # A program of the norm takes as many rows as make this many.


class KernelLinear(Linear):
    output_dtype: torch.dtype | None = None
    """The weight's, if None."""

    def _prepare(self, weight: Tensor) -> Iterator[Tensor]:
        yield weight

    def multiply(self, inputs: Tensor, low_rank: LowRank | None) -> Tensor:
        second = low_rank and (low_rank[0], low_rank[1]._parts[0])
        return multiply(inputs, self._parts[0], self.bias, second, self.output_dtype)


def multiply(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    low_rank: tuple[Tensor, Tensor] | None,
    dtype: torch.dtype | None,
) -> Tensor:
    """A linear layer. `low_rank` has the inputs and weight of a second product, to add before rounding."""
    outputs, width = weight.shape
    count = inputs.numel() // width
    output = inputs.new_empty(*inputs.shape[:-1], outputs, dtype=dtype or weight.dtype)
    low_inputs, low_weight = low_rank or (None, None)
    tile = tile_for(count, weight.dtype)
    kernels.product[cdiv(count, tile["ROWS"]), cdiv(outputs, tile["COLUMNS"])](
        output, inputs.contiguous(), weight, bias, low_inputs, low_weight, count,
        OUTPUTS=outputs, INPUTS=width, RANK=0 if low_weight is None else low_weight.shape[1],
        **tile, **kernels.OPTIONS,
    )  # fmt: skip
    return output


def tile_for(count: int, dtype: torch.dtype) -> dict[str, int]:
    """Only the step could change the order of a sum. Few rows need narrow tiles, to keep the GPU busy."""
    if dtype == torch.float32:
        return {"ROWS": 32, "COLUMNS": 64, "STEP": 32, "num_warps": 4, "num_stages": 3}
    if count < _MANY_ROWS:
        return {"ROWS": 64, "COLUMNS": 32, "STEP": 64, "num_warps": 4, "num_stages": 6}
    return {"ROWS": 128, "COLUMNS": 128, "STEP": 64, "num_warps": 8, "num_stages": 3}


@dataclass(frozen=True)
class _Formula:
    centred: bool
    offset: int
    epsilon: float

    def __call__(self, states: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if self.centred:
            states = states - states.mean(-1, keepdim=True)
        states = states * (states.square().mean(-1, keepdim=True) + self.epsilon).rsqrt()
        return states * (1 if weight is None else weight + self.offset) + (0 if bias is None else bias)


def use_kernels(model: nn.Module) -> dict[str, Linear]:
    """As `make_invariant`. A norm of a kind that the kernel lacks runs in tiles, which takes more calls."""
    formulas = {module: _find_formula(module) for module in model.modules() if is_norm(module)}
    linears = make_invariant(model, KernelLinear)
    use_rotary_kernel(model)
    for norm, formula in formulas.items():
        if formula is not None:
            norm.forward = partial(_normalize, norm, formula)
    return linears


def _find_formula(norm: nn.Module) -> _Formula | None:
    """Each family has a class of its own, so a copy with random weights shows what it computes."""
    trial, generator = copy.deepcopy(norm).to_empty(device="cpu"), torch.Generator().manual_seed(0)
    parameters = dict(trial.named_parameters())
    if parameters.keys() - {"weight", "bias"} or any(each.ndim != 1 for each in parameters.values()):
        return None
    for parameter in parameters.values():
        parameter.data = torch.randn(parameter.shape, generator=generator)
    weight, bias = parameters.get("weight"), parameters.get("bias")
    width = getattr(trial, "normalized_shape", (64,))[-1] if weight is None else len(weight)
    # In the small row, epsilon counts.
    states = (torch.randn(1, 2, width, generator=generator) + 1) * torch.tensor([[1], [1e-3]])
    expected = trial(states)
    epsilon = getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None) or 1e-5
    for centred, offset in itertools.product((False, True), (0, 1)):
        formula = _Formula(centred, offset, epsilon)
        if torch.allclose(formula(states, weight, bias), expected, rtol=1e-4, atol=1e-5):
            return formula
    return None


def _normalize(norm: nn.Module, formula: _Formula, states: Tensor) -> Tensor:
    width = states.shape[-1]
    count, columns = states.numel() // width, next_power_of_2(width)
    rows, output = max(1, _NORM_ELEMENTS // columns), states.new_empty(states.shape)
    weight, bias = getattr(norm, "weight", None), getattr(norm, "bias", None)
    kernels.norm[(cdiv(count, rows),)](
        output, states.contiguous(), weight, bias, count, formula.epsilon,
        WIDTH=width, CENTRED=formula.centred, OFFSET=formula.offset, ROWS=rows, COLUMNS=columns,
        num_warps=4 if columns <= _NORM_ELEMENTS else 8, **kernels.OPTIONS,
    )  # fmt: skip
    return output
