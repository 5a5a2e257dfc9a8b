"""Mixtures of experts, as transformers' experts interface lays them out for every family."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


@dataclass(frozen=True)
class Experts:
    """A layer's routed experts. Its module takes [token, feature] states, and [token, choice] routing."""

    module: Any
    block: nn.Module
    """The module that routes tokens to them."""

    @property
    def names(self) -> tuple[str, str]:
        """Of the module's two stacks of matrices, in the order in which a token meets them."""
        return "gate_up_proj" if self.module.has_gate else "up_proj", "down_proj"

    @property
    def routers(self) -> list[nn.Module]:
        """Those that multiply by a matrix of their own. Some families have a plain linear layer instead."""
        return [
            child
            for child in self.block.children()
            if type(child) is not nn.Linear and getattr(child._parameters.get("weight"), "ndim", 0) == 2
        ]

    def matrices(self, name: str) -> Tensor:
        """[expert, output, input]"""
        stack: Tensor = getattr(self.module, name)
        return stack.mT if self.module.is_transposed else stack

    def biases(self, name: str) -> Tensor | None:
        return getattr(self.module, f"{name}_bias") if self.module.has_bias else None

    def activate(self, rows: Tensor) -> Tensor:
        """What comes between the two products."""
        activated: Tensor = (
            self.module._apply_gate(rows) if self.module.has_gate else self.module.act_fn(rows)
        )
        return activated


def is_experts(module: nn.Module) -> bool:
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")


def find_experts(model: nn.Module) -> list[Experts]:
    """Only those that are two products and an activation. Any others keep transformers' own code."""
    return [
        Experts(child, block)
        for block in model.modules()
        for child in block.children()
        if is_experts(child) and _is_plain(child)
    ]


def _is_plain(module: Any) -> bool:
    if getattr(module, "has_post_expert_norm", False):
        return False
    stacks = {len(weight) for weight in module.parameters(recurse=False) if weight.ndim > 1}
    return stacks == {module.num_experts}  # LongCat also routes to experts that have no weights.


def redirect(module: nn.Module, functions: Mapping[Any, Callable[..., Any]]) -> None:
    """From now on, where the module's own code calls one of these torch functions, ours runs instead."""
    vars(module)["forward"] = partial(_Redirected(functions).run, module.forward)


class _Redirected(TorchFunctionMode):
    def __init__(self, functions: Mapping[Any, Callable[..., Any]]) -> None:
        self._functions = functions

    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return forward(*args, **kwargs)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return self._functions.get(func, func)(*args, **(kwargs or {}))
