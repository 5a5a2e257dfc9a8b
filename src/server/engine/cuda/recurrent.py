"""A recurrent layer's convolution, scan and gated norm in one call each, for any kind of token."""

import copy
from dataclasses import dataclass
from functools import partial
from itertools import count

import torch
import torch.nn.functional as F
import triton
from torch import Tensor, nn

from ....model.recurrent import NORM_EPSILON, Convolution, Scan
from ..forward.attention import BlockStore
from . import recurrent_kernels as kernels
from .kernels import OPTIONS
from .layout import PassLayout

_CHANNELS = 256
_STATE_TILE = 4096  # The numbers of a state that one program holds in its registers.
_NORM_ELEMENTS = 2048


class KernelRoute:
    """The route through one run of the model. It reads nothing of `layout` on the host."""

    def __init__(self, store: BlockStore, layout: PassLayout) -> None:
        self._store, self._calls = store, count()
        self._strands = (layout.strand_lengths, layout.sources, layout.targets)

    def convolve(self, convolution: Convolution) -> Tensor:
        inputs, (channels, taps) = _whole_rows(convolution.inputs), convolution.weight.shape
        saved = self._store.states(next(self._calls), inputs.device, taps - 1, channels)
        output = inputs.new_empty(inputs.shape)
        kernels.convolution[len(inputs), triton.cdiv(channels, _CHANNELS)](
            output, inputs, convolution.weight.contiguous(), convolution.bias, saved, *self._strands,
            inputs.stride(0), WIDTH=channels, TAPS=taps, SILU=convolution.has_silu,
            ROWS=triton.next_power_of_2(taps), COLUMNS=_CHANNELS, **OPTIONS,
        )  # fmt: skip
        return output

    def scan(self, scan: Scan) -> Tensor:
        query, key, value = (_whole_rows(term[0]) for term in scan.terms[:3])
        (tokens, heads, value_width), key_width = value.shape, key.shape[2]
        saved = self._store.states(next(self._calls), value.device, heads, key_width, value_width)
        rows = triton.next_power_of_2(key_width)
        columns = min(triton.next_power_of_2(value_width), max(1, _STATE_TILE // rows))
        output = value.new_empty(value.shape, dtype=torch.float32)
        kernels.scan[tokens, heads, triton.cdiv(value_width, columns)](
            output, query, key, value, scan.terms.log_decay.contiguous(), scan.terms.rate.contiguous(),
            saved, *self._strands, query.stride(0), key.stride(0), value.stride(0), NORM_EPSILON,
            key_width**-0.5, IS_DELTA=scan.is_delta, HEADS=heads, GROUP=heads // key.shape[1],
            KEY_WIDTH=key_width, VALUE_WIDTH=value_width, ROWS=rows, COLUMNS=columns, **OPTIONS,
        )  # fmt: skip
        return output


def _whole_rows(tensor: Tensor) -> Tensor:
    """A slice of a wider projection needs no copy."""
    return tensor if tensor[0].is_contiguous() else tensor.contiguous()


def fuse_gated_norms(model: nn.Module) -> None:
    """One of a kind that the kernel lacks runs in tiles, which takes more calls."""
    for norm in model.modules():
        if type(norm).__name__.endswith("NormGated") and (formula := _find_formula(norm)):
            norm.forward = partial(_normalize, norm, formula)


@dataclass(frozen=True)
class _Formula:
    is_gate_first: bool
    width: int
    epsilon: float

    def __call__(self, states: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        gated = states * F.silu(gate)
        groups = (gated if self.is_gate_first else states).view(*states.shape[:-1], -1, self.width)
        squares = groups.square().mean(-1)
        return gated * (squares + self.epsilon).rsqrt().repeat_interleave(self.width, -1) * weight


def _find_formula(norm: nn.Module) -> _Formula | None:
    """A copy with random weights shows what the family's class computes."""
    trial, generator = copy.deepcopy(norm).to_empty(device="cpu"), torch.Generator().manual_seed(0)
    if [name for name, _ in trial.named_parameters()] != ["weight"]:
        return None
    weight = trial.get_parameter("weight")
    weight.data = torch.randn(weight.shape, generator=generator)
    # In the small row, epsilon counts.
    states, gate = torch.randn(2, 1, 2, len(weight), generator=generator)
    states = states * torch.tensor([[1], [1e-3]])
    width, epsilon = getattr(norm, "group_size", len(weight)), getattr(norm, "variance_epsilon", 1e-6)
    expected, formulas = trial(states, gate), (_Formula(first, width, epsilon) for first in (False, True))
    is_right = partial(torch.allclose, other=expected, rtol=1e-4, atol=1e-5)
    return next((each for each in formulas if is_right(each(states, gate, weight))), None)


def _normalize(norm: nn.Module, formula: _Formula, states: Tensor, gate: Tensor) -> Tensor:
    gate, output = _whole_rows(gate.flatten(0, -2)), states.new_empty(states.shape)
    row_count, columns = states.numel() // formula.width, triton.next_power_of_2(formula.width)
    rows = max(1, _NORM_ELEMENTS // columns)
    kernels.gated_norm[(triton.cdiv(row_count, rows),)](
        output, states.contiguous(), gate, norm.weight, row_count, gate.stride(0), formula.epsilon,
        GATE_FIRST=formula.is_gate_first, GROUPS=states.shape[-1] // formula.width, WIDTH=formula.width,
        ROWS=rows, COLUMNS=columns, num_warps=4 if columns <= _NORM_ELEMENTS else 8, **OPTIONS,
    )  # fmt: skip
    return output
