"""A recurrent layer's convolution and scan in one call each, for prompts and sampled tokens alike."""

from itertools import count

import torch
import triton
from torch import Tensor

from ....model.recurrent import Convolution, Scan
from ..attention import BlockStore
from ..recurrent import NORM_EPSILON, InvariantCalls
from . import recurrent_kernels as kernels
from .kernels import OPTIONS
from .layout import PassLayout

_CHANNELS = 256
_STATE_TILE = 4096  # The numbers of a state that one program holds in its registers.
_MEAN_ELEMENTS = 2048


class KernelCalls(InvariantCalls):
    def mean(self, inputs: Tensor) -> Tensor:
        width, output = inputs.shape[-1], inputs.new_empty(*inputs.shape[:-1], 1)
        columns = triton.next_power_of_2(width)
        rows = max(1, _MEAN_ELEMENTS // columns)
        kernels.mean[(triton.cdiv(output.numel(), rows),)](
            output, inputs.contiguous(), output.numel(), WIDTH=width, ROWS=rows, COLUMNS=columns, **OPTIONS
        )
        return output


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
