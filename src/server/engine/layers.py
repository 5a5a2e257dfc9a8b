"""Stand-ins for the layers whose result for one row would depend on the rows around it."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2CLS
from transformers.pytorch_utils import Conv1D

_ACTIVATIONS: Any = tuple(entry[0] if isinstance(entry, tuple) else entry for entry in ACT2CLS.values())
_VECTOR = 64  # A multiple of the floats that any CPU kernel takes in one turn of its loop.
_GRAIN = 32768  # torch gives an elementwise kernel one thread for each this many elements.
_SLAB_OUTPUTS = 4096


class Linear(nn.Module):
    """A linear layer that holds its weight in whatever form its kernel wants."""

    def __init__(self, layer: nn.Linear | Conv1D) -> None:
        super().__init__()
        self._transposed = isinstance(layer, Conv1D)
        self.bias = layer.bias
        self._parts = list(self._convert(layer.weight.detach()))

    def load(self, weight: Tensor) -> None:
        """Copy in `weight`, laid out as in the stock layer. In place, or the heap would grow with holes."""
        if not self._parts:
            self._parts = list(self._convert(weight.float()))
            return
        for part, new in zip(self._parts, self._convert(weight.float()), strict=True):
            part.copy_(new)

    def release(self) -> None:
        """The weight is not needed until the next `load`."""

    def _convert(self, weight: Tensor) -> Iterator[Tensor]:
        return self._prepare((weight.T if self._transposed else weight).contiguous())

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

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.numel() <= self.max_rows * inputs.shape[-1]:
            return self._multiply(inputs.contiguous())
        parts = inputs.flatten(0, -2).contiguous().split(self.max_rows)
        return torch.cat([self._multiply(part) for part in parts]).view(*inputs.shape[:-1], -1)

    def _multiply(self, inputs: Tensor) -> Tensor:
        if inputs.numel() == inputs.shape[-1]:
            # With AVX-512, a lone row takes a kernel of its own, which adds in another order.
            return self._multiply(inputs.flatten().repeat(2, 1))[0].view(*inputs.shape[:-1], -1)
        multiply = torch.ops.mkldnn._linear_pointwise.default
        products = [multiply(inputs, slab, None, "none", [], "") for slab in self._parts]
        product: Tensor = products[0] if len(products) == 1 else torch.cat(products, dim=-1)
        return product if self.bias is None else product.add_(self.bias)

    def is_invariant(self) -> bool:
        rows = torch.randn(self.max_rows, self._parts[0].shape[1], generator=torch.Generator().manual_seed(0))
        together = self(rows)
        counts = [count for count in (1, 2, 5, 17, 70) if count < self.max_rows]
        return all(torch.equal(self(rows[-count:]), together[-count:]) for count in counts)


class TiledLinear(Linear):
    """The device's ordinary kernel, always called with the same number of rows."""

    def _prepare(self, weight: Tensor) -> Iterator[Tensor]:
        yield weight

    def forward(self, inputs: Tensor) -> Tensor:
        return _in_tiles(lambda tile: F.linear(tile, self._parts[0], self.bias), inputs)


def make_invariant(model: nn.Module, linear: type[Linear] | None = None) -> dict[str, Linear]:
    """Swap the layers in place. Returns the new linear layers, by the name of the weight that each took."""
    names = {id(weight): name for name, weight in model.named_parameters()}
    packable: dict[tuple[object, ...], bool] = {}
    swapped = {}
    is_on_gpu = any(weight.is_cuda for weight in model.parameters())
    for path in [path for path, _ in model.named_modules()]:
        module = model.get_submodule(path)
        if type(module) in (nn.Linear, Conv1D):
            assert isinstance(module, nn.Linear | Conv1D)
            name = names[id(module.weight)]
            if name in swapped:
                raise NotImplementedError("two of its linear layers share a weight")
            swapped[name] = linear(module) if linear else _linear_for(module, packable)
            model.set_submodule(path, swapped[name])
        elif isinstance(module, _ACTIVATIONS):
            if not is_on_gpu:
                _wrap(module, _in_whole_vectors)
        elif is_norm(module):
            # On a GPU, the order of a sum within a row depends on the number of rows.
            if is_on_gpu:
                _wrap(module, _in_tiles)
        elif not isinstance(module, nn.Embedding) and any(w.ndim > 1 for w in module.parameters(False)):
            # Such as experts, whose row counts vary in more ways than one trial can show.
            raise NotImplementedError(f"{path} multiplies by a matrix of its own")
    return swapped


def is_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Norm")


def _linear_for(layer: nn.Linear | Conv1D, packable: dict[tuple[object, ...], bool]) -> Linear:
    kind = (type(layer), layer.weight.shape, layer.bias is None)
    if layer.weight.is_cpu and packable.get(kind, True):
        try:
            packed = PackedLinear(layer)
            packable[kind] = kind in packable or packed.is_invariant()
        except (AttributeError, RuntimeError):  # The operators are private, and not in every build.
            packable[kind] = False
        if packable[kind]:
            return packed
    return TiledLinear(layer)


def _wrap(module: nn.Module, call: Callable[[Callable[[Tensor], Tensor], Tensor], Tensor]) -> None:
    forward = module.forward
    module.forward = lambda inputs: call(forward, inputs)


def _in_tiles(function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    size = 128 if inputs.is_cuda else 16
    rows = inputs.flatten(0, -2)
    # Each tile is a new tensor, because kernels are also chosen by alignment.
    tiles = [function(F.pad(tile, (0, 0, 0, size - len(tile))).clone()) for tile in rows.split(size)]
    return torch.cat(tiles)[: len(rows)].view(*inputs.shape[:-1], -1)


def _in_whole_vectors(function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Pad so that no thread is left with a tail, which a scalar loop would round differently."""
    count, threads = inputs.numel(), torch.get_num_threads()
    stride = _VECTOR * threads
    padded = -(-count // stride) * stride
    while padded % (_VECTOR * min(threads, -(-padded // _GRAIN))):
        padded += stride
    if padded == count:
        return function(inputs.contiguous())
    return function(F.pad(inputs.flatten(), (0, padded - count)))[:count].view(inputs.shape)
