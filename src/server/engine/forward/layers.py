"""Stand-ins for the layers whose result for one row would depend on the rows around it."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2CLS
from transformers.pytorch_utils import Conv1D

from ....model.files.adapter_files import Factors

_ACTIVATIONS: Any = tuple(entry[0] if isinstance(entry, tuple) else entry for entry in ACT2CLS.values())
_VECTOR = 64  # A multiple of the floats that any CPU kernel takes in one turn of its loop.
_GRAIN = 32768  # torch gives an elementwise kernel one thread for each this many elements.
_SLAB_OUTPUTS = 4096
_packable: dict[tuple[object, ...], bool] = {}

LowRank = tuple[Tensor, "Linear"]
"""The inputs and the layer of an adapter's second product."""


class Linear(nn.Module):
    """A linear layer that holds its weight in whatever form its kernel wants, and maybe an adapter."""

    def __init__(self, layer: nn.Linear | Conv1D) -> None:
        super().__init__()
        self._transposed = isinstance(layer, Conv1D)
        self._dtype, self._device = layer.weight.dtype, layer.weight.device
        self.bias = layer.bias
        self._parts = list(self._prepare(self._oriented(layer.weight.detach()).contiguous()))
        self._adapter: list[Linear] = []

    def load(self, weight: Tensor) -> None:
        """Copy in `weight`, laid out as in the stock layer. In place, or the heap would grow with holes."""
        parts = self._prepare(self._oriented(weight).to(self._dtype).contiguous())
        if not self._parts:
            self._parts = list(parts)
            return
        for part, new in zip(self._parts, parts, strict=True):
            part.copy_(new)

    @property
    def is_adapted(self) -> bool:
        return bool(self._adapter)

    def adapt(self, factors: Factors | None) -> None:
        """Factors must have the shapes of the last ones, unless None came between."""
        weights = () if factors is None else (factors.down, factors.up)
        if len(weights) != len(self._adapter):
            self._adapter = [self._like(weight) for weight in weights]
        for layer, weight in zip(self._adapter, weights, strict=True):
            layer.load(weight)

    def release(self) -> None:
        """The weight is not needed until the next `load`."""

    def forward(self, inputs: Tensor) -> Tensor:
        return self.multiply(inputs, (self._adapter[0](inputs), self._adapter[1]) if self._adapter else None)

    def multiply(self, inputs: Tensor, low_rank: LowRank | None) -> Tensor:
        """`low_rank` is added before the sum is rounded, or a small adapter would vanish."""
        raise NotImplementedError

    def plain(self, rows: Tensor) -> Tensor:
        """The product alone, in as few steps as can be, for contiguous rows and a layer with no bias."""
        return self.multiply(rows, None)

    def _like(self, weight: Tensor) -> "Linear":
        layer = holding(weight.to(self._device, self._dtype, copy=True))
        return linear_for(layer) if isinstance(self, PackedLinear) else type(self)(layer)

    def _oriented(self, weight: Tensor) -> Tensor:
        return weight.T if self._transposed else weight

    def _prepare(self, weight: Tensor) -> Iterator[Tensor]:
        raise NotImplementedError


class PackedLinear(Linear):
    """oneDNN's kernel on packed weights: the fastest for few rows, and on most CPUs blind to their number."""

    def _prepare(self, weight: Tensor) -> Iterator[Tensor]:
        # In slabs, so that an update needs no temporary of the vocabulary's size.
        for slab in weight.split(_SLAB_OUTPUTS):
            yield torch.ops.mkldnn._reorder_linear_weight(slab, 32)

    def release(self) -> None:
        self._parts = []

    @property
    def max_rows(self) -> int:
        """Calls stay within the sizes that `is_invariant` can afford to try."""
        return 512 if len(self._parts) * _SLAB_OUTPUTS <= 32768 else 64

    def multiply(self, inputs: Tensor, low_rank: LowRank | None) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1]).contiguous()
        if low_rank is None:
            product = self._multiply(rows, None, "none", None)
        else:
            product = self._multiply(rows, None, "add", low_rank[1](low_rank[0]).view(len(rows), -1))
        return (product if self.bias is None else product.add_(self.bias)).view(*inputs.shape[:-1], -1)

    def plain(self, rows: Tensor) -> Tensor:
        return self._multiply(rows, None, "none", None)

    def fused(self, rows: Tensor, then: str = "none", other: Tensor | None = None) -> Tensor:
        """Without the adapter. The kernel applies `then`: "swish", or "add" or "mul" with `other`."""
        return self._multiply(rows, self.bias, then, other)

    def _multiply(self, rows: Tensor, bias: Tensor | None, then: str, other: Tensor | None) -> Tensor:
        count, most = rows.shape[0], self.max_rows
        if count == 1:  # With AVX-512, a lone row takes a kernel of its own, which adds in another order.
            other = None if other is None else torch.cat([other, other])
            return self._multiply(torch.cat([rows, rows]), bias, then, other)[:1]
        if count > most:
            parts = [slice(at, at + most) for at in range(0, count, most)]
            return torch.cat([self._multiply(rows[at], bias, then, _part(other, at)) for at in parts])
        if len(self._parts) == 1:
            return _product(rows, self._parts[0], bias, then, other)
        slabs = [
            (slab, slice(n * _SLAB_OUTPUTS, (n + 1) * _SLAB_OUTPUTS)) for n, slab in enumerate(self._parts)
        ]
        products = [
            _product(rows, slab, _part(bias, at), then, _part(other, (..., at))) for slab, at in slabs
        ]
        return torch.cat(products, dim=-1)

    def is_invariant(self) -> bool:
        return all(self._sums_alike(*shape) for shape in {part.shape for part in self._parts})

    def _sums_alike(self, outputs: int, width: int) -> bool:
        """Its terms cancel, which leaves the error of their order. Rounding to bfloat16 would hide it."""
        generator = torch.Generator().manual_seed(0)
        rows, weight = (torch.randn(size, width, generator=generator) for size in (self.max_rows, outputs))
        first, second = torch.randperm(width, generator=generator)[: width // 2 * 2].view(2, -1)
        rows[:, second], weight[:, second] = -rows[:, first], weight[:, first]
        rows, trial = rows.to(self._dtype), PackedLinear(holding(weight.to(self._dtype)))
        together, counts = trial(rows), [count for count in (1, 2, 5, 17, 70) if count < self.max_rows]
        return all(torch.equal(trial(rows[-count:]), together[-count:]) for count in counts)


def _product(rows: Tensor, packed: Tensor, bias: Tensor | None, then: str, other: Tensor | None) -> Tensor:
    multiply = torch.ops.mkldnn._linear_pointwise
    product: Tensor = (
        multiply.default(rows, packed, bias, then, [], "")
        if other is None
        else multiply.binary(rows, other, packed, bias, then)
    )
    return product


def _part(tensor: Tensor | None, index: Any) -> Tensor | None:
    return None if tensor is None else tensor[index].contiguous()


class TiledLinear(Linear):
    """The device's ordinary kernel, always called with the same number of rows."""

    def _prepare(self, weight: Tensor) -> Iterator[Tensor]:
        yield weight

    def multiply(self, inputs: Tensor, low_rank: LowRank | None) -> Tensor:
        weight = self._parts[0]
        if low_rank is None:
            return in_tiles(lambda tile: F.linear(tile, weight, self.bias), inputs)
        plus = low_rank[1](low_rank[0])
        product = in_tiles(lambda tile, term: torch.addmm(term, tile, weight.T), inputs, plus)
        return product if self.bias is None else product.add_(self.bias)


def make_invariant(model: nn.Module, linear: type[Linear] | None = None) -> dict[str, Linear]:
    """Swap the layers in place. Returns the new linear layers, by the name of the weight that each took."""
    names = {id(weight): name for name, weight in model.named_parameters()}
    swapped = {}
    is_on_gpu = any(weight.is_cuda for weight in model.parameters())
    for path in [path for path, _ in model.named_modules()]:
        module = model.get_submodule(path)
        if type(module) in (nn.Linear, Conv1D):
            assert isinstance(module, nn.Linear | Conv1D)
            name = names[id(module.weight)]
            if name in swapped:
                raise NotImplementedError("two of its linear layers share a weight")
            swapped[name] = linear(module) if linear else linear_for(module)
            model.set_submodule(path, swapped[name])
        elif isinstance(module, _ACTIVATIONS):
            if not is_on_gpu:
                _wrap(module, in_whole_vectors)
        elif is_norm(module):
            # On a GPU, the order of a sum within a row depends on the number of rows.
            if is_on_gpu:
                _wrap(module, in_tiles)
        elif isinstance(module, nn.Embedding | nn.Conv1d) or "forward" in vars(module):
            continue  # A convolution is left to the recurrent layers, and experts have been swapped already.
        elif any(weight.ndim > 1 for weight in module.parameters(recurse=False)):
            # Its row counts may vary in more ways than one trial can show.
            raise NotImplementedError(f"{path} multiplies by a matrix of its own")
    return swapped


def is_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Norm")


def holding(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(1, 1, bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def linear_for(layer: nn.Linear | Conv1D) -> Linear:
    kind = (type(layer), layer.weight.shape, layer.weight.dtype, torch.get_num_threads())
    if layer.weight.is_cpu and _packable.get(kind, True):
        try:
            packed = PackedLinear(layer)
            _packable[kind] = kind in _packable or packed.is_invariant()
        except (AttributeError, RuntimeError):  # The operators are private, and not in every build.
            _packable[kind] = False
        if _packable[kind]:
            return packed
    return TiledLinear(layer)


def _wrap(module: nn.Module, call: Callable[[Callable[[Tensor], Tensor], Tensor], Tensor]) -> None:
    forward = module.forward
    module.forward = lambda inputs: call(forward, inputs)


def in_tiles(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    size, shape = 128 if inputs[0].is_cuda else 16, inputs[0].shape[:-1]
    parts = zip(*(each.flatten(0, -2).split(size) for each in inputs), strict=True)
    # Each tile is a new tensor, because kernels are also chosen by alignment.
    tiles = [function(*(F.pad(tile, (0, 0, 0, size - len(tile))).clone() for tile in part)) for part in parts]
    return torch.cat(tiles)[: shape.numel()].view(*shape, -1)


def in_whole_vectors(function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Pad so that no thread is left with a tail, which a scalar loop would round differently."""
    count, threads = inputs.numel(), torch.get_num_threads()
    stride = _VECTOR * threads
    padded = -(-count // stride) * stride
    while padded % (_VECTOR * min(threads, -(-padded // _GRAIN))):
        padded += stride
    if padded == count:
        return function(inputs.contiguous())
    return function(F.pad(inputs.flatten(), (0, padded - count)))[:count].view(inputs.shape)
