"""Routed experts in which a token's result depends on its own choice of them alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....model.experts import Experts, find_experts, redirect
from .layers import Linear, holding, in_tiles, linear_for
from .recurrent import InvariantCalls

_OTHER_PRODUCTS = (torch.matmul, Tensor.matmul, torch.mm, torch.bmm, torch.addmm, torch.einsum)


def swap_experts(model: nn.Module) -> dict[str, Linear]:
    """As `make_invariant`, which comes next. Each expert multiplies its tokens as a linear layer does."""
    paths, stacks = {module: path for path, module in model.named_modules()}, {}
    for experts in find_experts(model):
        matrices = experts.matrices(experts.names[0])
        redirect_routers(experts, partial(_router_scores, matrices.dtype))
        vars(experts.block)["forward"] = partial(_with_invariant_calls, experts.block.forward)
        up, down = (_Stack(experts, name) for name in experts.names)
        vars(experts.module)["forward"] = partial(_mix, experts, up, down)
        for name, stack in zip(experts.names, (up, down), strict=True):
            stacks[f"{paths[experts.module]}.{name}"] = stack
            delattr(experts.module, name)
    return dict(stacks)


def redirect_routers(experts: Experts, scores: Callable[..., Tensor]) -> None:
    """Each family chooses among the scores in a way of its own, which works row by row, and so stays."""
    for router in experts.routers:
        redirect(router, {F.linear: scores, **dict.fromkeys(_OTHER_PRODUCTS, _refuse)})


def _refuse(*_: object) -> Tensor:
    raise NotImplementedError("its router is not a linear layer")


def _router_scores(dtype: torch.dtype, states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Left in float32, as in the trainer."""
    wide = weight.to(dtype).float()
    scores = in_tiles(lambda tile: F.linear(tile, wide), states.to(dtype).float())
    return scores if bias is None else scores + bias


def _with_invariant_calls(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Routers and gates call functions such as the sigmoid without a module."""
    with InvariantCalls():
        return forward(*args, **kwargs)


class _Stack(Linear):
    """One of the two matrices of every expert."""

    def __init__(self, experts: Experts, name: str) -> None:
        nn.Module.__init__(self)
        self._transposed, self._biases = experts.module.is_transposed, experts.biases(name)
        self._dtype = experts.matrices(name).dtype
        self._layers = [linear_for(holding(matrix)) for matrix in experts.matrices(name)]

    def load(self, weight: Tensor) -> None:
        for layer, matrix in zip(self._layers, weight, strict=True):
            layer.load(self._oriented(matrix))

    def release(self) -> None:
        for layer in self._layers:
            layer.release()

    def multiply_groups(self, rows: Tensor, owners: Tensor, counts: dict[int, int]) -> Tensor:
        """The rows are sorted by their `owners`, each of which has its count of them."""
        with torch._C.DisableTorchFunction():  # There is nothing to redirect in these many small calls.
            groups = zip(counts, rows.to(self._dtype).contiguous().split(list(counts.values())), strict=True)
            product = torch.cat([self._layers[expert].plain(group) for expert, group in groups])
        return product if self._biases is None else product.add_(self._biases[owners])


def _mix(
    experts: Experts, up: _Stack, down: _Stack, states: Tensor, chosen: Tensor, shares: Tensor
) -> Tensor:
    owners, order = chosen.flatten().sort(stable=True)
    used, sizes = owners.unique_consecutive(return_counts=True)
    counts = dict(zip(used.tolist(), sizes.tolist(), strict=True))
    rows = up.multiply_groups(states.index_select(0, order // chosen.shape[1]), owners, counts)
    rows = down.multiply_groups(experts.activate(rows), owners, counts)
    # It adds up a token's rows one after another, in the order of its choices.
    places = order.argsort().view(chosen.shape)
    mixed = F.embedding_bag(places, rows.float(), mode="sum", per_sample_weights=shares.float())
    return mixed.to(states.dtype)
