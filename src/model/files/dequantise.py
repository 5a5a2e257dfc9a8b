"""A folder's tensors as plain numbers, under the names of an unquantised model's files.

transformers can undo a quantisation only for the tensors that it loads, and only as it loads a whole model.
"""

import re
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from .quantisation import CannotUndo, Quantisation
from .source import quantisation_of, weight_files
from .tensor_files import LazyTensor, MappedWeights

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# These scale a quantised model's activations and cache, and have no place in a plain one.
_OF_ACTIVATIONS = re.compile(r"[._](activation|input|input_global|output|k|v|kv|q)_(scale|zero_point)(_ub)?$")
_OF_WEIGHTS = re.compile(r"(weight_\w+|_scale_inv|\.qbiases)$")


def plain_tensors(folder: Path) -> dict[str, LazyTensor]:
    """One that was quantised is read in float32, which is exact, and counts as stored in bfloat16."""
    stored, how = MappedWeights(weight_files(folder)), quantisation_of(folder)
    plain = {
        name: LazyTensor(tensor.shape, tensor.dtype, partial(stored.__getitem__, name))
        for name, tensor in stored.items()
    }
    if how is None:
        return plain
    undo = {"mxfp4": _undo_mxfp4, "metal": _undo_affine}.get(how.method, _undo_scaled)
    for name in list(plain):
        if name in plain:
            undo(name, plain, how)
    plain = {name: tensor for name, tensor in plain.items() if not _OF_ACTIVATIONS.search(name)}
    for name, tensor in plain.items():
        is_coded = tensor.dtype.itemsize == 1 if tensor.dtype.is_floating_point else name.endswith("weight")
        if is_coded or _OF_WEIGHTS.search(name):
            raise CannotUndo(folder, f"with a variant of {how.method} (see {name})")
    return plain


def _undo_scaled(name: str, tensors: dict[str, LazyTensor], how: Quantisation) -> None:
    """(code - zero point) * scale. Like the others, it leaves alone a tensor that it does not understand."""
    codes, weight = tensors[name], name.removesuffix("_packed")
    scale_name = next((each for end in ("_scale_inv", "_scale") if (each := weight + end) in tensors), None)
    if scale_name is None or len(codes.shape) < 2:
        return
    is_words = name != weight and codes.dtype == torch.int32 and how.bits in ({4}, {8})
    is_fp4 = name != weight and codes.dtype == torch.uint8
    is_int8 = codes.dtype == torch.int8 and how.method == "compressed-tensors"
    if not (is_words or is_fp4 or (name == weight and (is_int8 or codes.dtype.is_floating_point))):
        return
    scale, zero, divisor, size = (
        tensors.pop(each, None)
        for each in (scale_name, f"{weight}_zero_point", f"{weight}_global_scale", f"{weight}_shape")
    )
    per_code = 32 // max(how.bits) if is_words else 2 if is_fp4 else 1
    shape = torch.Size(size.read().tolist() if size else (*codes.shape[:-1], codes.shape[-1] * per_code))

    def signed(words: Tensor, length: int) -> Tensor:
        return _unpack(words, max(how.bits))[..., :length] - (1 << max(how.bits) - 1)

    def read() -> Tensor:
        assert scale is not None
        raw = codes.read()
        values = (
            signed(raw, shape[-1]) if is_words else _fp4(raw) if is_fp4 else raw.to(torch.float32, copy=True)
        )
        if zero is not None:
            points = zero.read()
            values -= _spread(signed(points.T, shape[0]).T if is_words else points.float(), shape, how)
        factors = _scales(scale.read()) / (divisor.read().float() if divisor else 1)
        return values.mul_(_spread(factors, shape, how))

    del tensors[name]
    tensors[weight] = LazyTensor(shape, torch.bfloat16, read)


def _undo_mxfp4(name: str, tensors: dict[str, LazyTensor], how: Quantisation) -> None:
    """gpt-oss's experts, whose files have the outputs first, where the model has the inputs."""
    weight = name.removesuffix("_blocks")
    if weight == name or f"{weight}_scales" not in tensors or len(tensors[name].shape) != 4:
        return
    blocks, scales = tensors.pop(name), tensors.pop(f"{weight}_scales")
    experts, outputs, groups, pairs = blocks.shape
    shape = torch.Size((experts, 2 * groups * pairs, outputs))

    def read() -> Tensor:
        values = torch.empty(shape)
        for expert, codes, exponents in zip(values, blocks.read(), scales.read(), strict=True):
            expert.copy_((_fp4(codes) * _scales(exponents)[..., None]).flatten(1).T)
        return values

    tensors[weight] = LazyTensor(shape, torch.bfloat16, read)


def _undo_affine(name: str, tensors: dict[str, LazyTensor], how: Quantisation) -> None:
    """code * scale + bias."""
    layer = name.removesuffix(".weight")
    if how.bits not in ({2}, {4}, {8}) or not {f"{layer}.scales", f"{layer}.qbiases"} <= tensors.keys():
        return
    codes, scales, biases = tensors[name], tensors.pop(f"{layer}.scales"), tensors.pop(f"{layer}.qbiases")
    shape = torch.Size((*codes.shape[:-1], codes.shape[-1] * 32 // max(how.bits)))

    def read() -> Tensor:
        values = _unpack(codes.read().view(torch.int32), max(how.bits))
        return values * _spread(scales.read().float(), shape, how) + _spread(
            biases.read().float(), shape, how
        )

    tensors[name] = LazyTensor(shape, torch.bfloat16, read)


def _unpack(words: Tensor, bits: int) -> Tensor:
    """A word's first number is in its lowest bits."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32)
    return ((words[..., None] >> shifts) & ((1 << bits) - 1)).flatten(-2).float()


def _fp4(pairs: Tensor) -> Tensor:
    values = torch.tensor([*_E2M1, *(-value for value in _E2M1)])
    by_byte = torch.stack([values.repeat(16), values.repeat_interleave(16)], dim=1)
    return torch.nn.functional.embedding(pairs.int(), by_byte).flatten(-2)


def _scales(stored: Tensor) -> Tensor:
    """A byte is a biased exponent."""
    return (stored.float() - 127).exp2() if stored.dtype == torch.uint8 else stored.float()


def _spread(grid: Tensor, shape: torch.Size, how: Quantisation) -> Tensor:
    """One number for each block, made to broadcast over the matrix."""
    grid = grid.reshape(*grid.shape, *[1] * (len(shape) - grid.dim()))
    for axis in (-2, -1):
        length, count = shape[axis], grid.shape[axis]
        if 1 < count < length:
            stated = [block[axis] for block in how.blocks if -(-length // block[axis]) == count]
            grid = grid.repeat_interleave(max(stated, default=length // count), axis).narrow(axis, 0, length)
    return grid
