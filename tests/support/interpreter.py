"""What the engine's GPU path needs to run on a CPU: Triton's interpreter, and a stand-in for CUDA graphs."""

from functools import partial

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

from rl.server.engine import engine, sampling, startup
from rl.server.engine.cuda import kernels, model, recurrent_kernels

KERNELS = (
    *(kernels.product, kernels.norm, kernels.rotary, kernels.write_cache, kernels.attention),
    *(kernels.route, kernels.group_pairs, kernels.expert_product, kernels.mix_pairs),
    *(recurrent_kernels.convolution, recurrent_kernels.scan, recurrent_kernels.gated_norm),
)


def emulate_gpu(monkeypatch):
    """From now on, an engine on the CPU takes the path of one on a GPU."""
    teach_bfloat16(monkeypatch)
    monkeypatch.setattr(startup, "_suits_kernels", lambda device: True)
    monkeypatch.setattr(engine, "draw_tokens", sampling.draw_on_device)
    monkeypatch.setattr(model, "Graphs", RecordedGraphs)
    monkeypatch.setattr(model, "_PASS_ROWS", (16, 32, 64))


def teach_bfloat16(monkeypatch):
    """The interpreter multiplies bfloat16's bits as integers, and truncates where a GPU rounds."""
    builder = interpreter.InterpreterBuilder
    convert = interpreter._convert_float

    def widen(bits):
        return (bits.astype(np.uint32) << 16).view(np.float32)

    def create_dot(self, left, right, total, *options):
        left, right = (
            widen(each.data) if each.dtype.scalar == tl.bfloat16 else each.data for each in (left, right)
        )
        # In float64, since numpy's order of adding depends on a tile's shape, and on a row's place in it.
        product = left.astype(np.float64) @ right
        return interpreter.TensorHandle(product.astype(np.float32) + total.data, tl.float32)

    def convert_float(data, source, target, rounding):
        if source == tl.bfloat16 and target == tl.float32:
            return widen(data)
        if source == tl.float32 and target == tl.bfloat16:
            return torch.tensor(data).bfloat16().view(torch.uint16).numpy()
        return convert(data, source, target, rounding)

    monkeypatch.setattr(builder, "create_dot", create_dot)
    monkeypatch.setattr(interpreter, "_convert_float", convert_float)


class RecordedGraphs:
    def __init__(self):
        self.graphs = {}

    def run(self, rows, work, *, is_trial):
        if rows not in self.graphs:
            with Recording():  # As on a GPU, a first run makes the buffers. Its kernels are not needed here.
                work()
            with Recording() as recording:
                work()
            self.graphs[rows] = recording.calls
        for call in self.graphs[rows]:
            call()


class Recording(TorchDispatchMode):
    """Notes each call with its very tensors. Like a CUDA graph, a replay sees no Python and no new shape.

    It raises for what a capture cannot hold: reading the device's numbers, or copying the host's to it.
    A tensor is the host's if it was made from Python's numbers during the recording.
    """

    def __init__(self):
        super().__init__()
        self.calls, self._host, self._depth = [], {}, 0

    def __enter__(self):
        self._depth += 1
        for kernel in KERNELS:
            kernel.run = partial(self._launch, kernel)
        return super().__enter__()

    def __exit__(self, *error):
        self._depth -= 1
        for kernel in KERNELS if self._depth == 0 else ():
            del kernel.run
        return super().__exit__(*error)

    def _launch(self, kernel, *args, **kwargs):
        self.calls.append(partial(type(kernel).run, kernel, *args, **kwargs))
        if kernel is not kernels.write_cache:
            with _disable_current_modes():
                args[0].zero_()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:
            if (result := function.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        result = function(*args, **kwargs)
        inputs, outputs = _tensors((args, kwargs)), _tensors(result)
        on_host = [id(each) in self._host for each in inputs]
        if function is torch.ops.aten.lift_fresh.default or (inputs and all(on_host)):
            self._host.update({id(each): each for each in outputs})
        elif any(id(each) in self._host and each.ndim for each in inputs):
            raise RuntimeError(f"{function} copies from the host")
        elif not outputs or _has_shape_of_its_data(function, inputs):
            raise RuntimeError(f"{function} waits for the device")
        elif function._schema.is_mutable:
            self.calls.append(partial(function, *args, **kwargs))
        elif not function.is_view and not function.__name__.startswith(
            ("empty", "new_empty", "_unsafe_view")
        ):
            self.calls.append(partial(_compute_into, outputs, partial(function, *args, **kwargs)))
        return result


def _has_shape_of_its_data(function, inputs):
    if function is torch.ops.aten.index.Tensor:
        return any(index.dtype == torch.bool for index in inputs[1:])
    return torch.Tag.dynamic_output_shape in function.tags


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _compute_into(outputs, call):
    for output, found in zip(outputs, _tensors(call()), strict=True):
        output.copy_(found)
