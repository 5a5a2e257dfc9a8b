"""Sharded matrices that are whole only while they are used, where FSDP cannot see to that.

FSDP gathers for a module's own passes. The output layer is used after the model's, and the probes at the
start must run a model in another precision than FSDP would gather.
"""

import copy
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial

from ...model.kernels.logprobs import Head, Scores, Targets, gradient_of


def places_of(module: nn.Module, parameters: Collection[Tensor]) -> list[tuple[nn.Module, str]]:
    """A tied parameter has several."""
    return [
        (owner, name)
        for owner in module.modules()
        for name, parameter in owner.named_parameters(recurse=False)
        if parameter in parameters
    ]


def whole_in_forward(
    module: nn.Module, parameters: set[nn.Parameter], as_shard: Callable[[Tensor], Any] = lambda shard: shard
) -> ExitStack:
    """Until the result is closed. Their gradients are summed over the ranks, into the shards."""
    places = [(owner, name, owner.get_parameter(name)) for owner, name in places_of(module, parameters)]
    # In the module's order, which is every rank's.
    ordered = list(dict.fromkeys(parameter for _, _, parameter in places))

    def gather(*_: object) -> None:
        with torch._C.DisableTorchFunction():  # A probe would widen the buffers of the exchange.
            wholes = {each: as_shard(each).full_tensor(grad_placements=[Partial()]) for each in ordered}
        for owner, name, parameter in places:
            owner._parameters[name] = wholes[parameter]

    def release(*_: object) -> None:
        for owner, name, parameter in places:
            owner._parameters[name] = parameter

    hooks = ExitStack()
    hooks.enter_context(module.register_forward_pre_hook(gather))
    hooks.enter_context(module.register_forward_hook(release, always_call=True))
    return hooks


class ShardedHead(Head):
    """Gathers the output layer for each score, and keeps it until that score's backward pass."""

    linear: nn.Linear

    def __init__(self, head: Head) -> None:
        super().__init__(head.linear, head.scale, head.cap)
        self._head = head

    def score(self, states: Tensor, targets: Targets) -> Scores:
        shard: Any = self.linear.weight
        linear = nn.Linear(self.linear.in_features, self.linear.out_features, device="meta")
        linear.weight = nn.Parameter(shard.detach().full_tensor(), shard.requires_grad)
        linear.bias = self.linear.bias
        head = copy.copy(self._head)
        head.linear = linear

        def after_backward(_: Tensor) -> None:
            if shard.requires_grad:
                own = DTensor.from_local(gradient_of(linear.weight), shard.device_mesh, [Partial()])
                gradient_of(shard).add_(own.redistribute(placements=shard.placements))
            del linear.weight
            head.drop_workspace()

        if states.requires_grad and torch.is_grad_enabled():
            states = states.view_as(states)
            states.register_hook(after_backward)
        return head.score(states, targets)
