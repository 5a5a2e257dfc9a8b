"""The rotary embedding in one call for queries and one for keys, where a family's own takes ten or more."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from triton import cdiv, next_power_of_2

from . import kernels

_FUNCTION = "apply_rotary_pos_emb"
_ELEMENTS = 2048  # A program takes as many heads as make this many.


def use_rotary_kernel(model: nn.Module) -> None:
    """A layer that calls the function gets a copy of its own code, in which that name means our kernel."""
    for module in model.modules():
        stock = inspect.unwrap(type(module).forward)
        if _FUNCTION not in stock.__code__.co_names or "forward" in vars(module):
            continue
        if (repeats := _find_repeats(stock.__globals__[_FUNCTION])) is not None:
            names = {
                **stock.__globals__,
                _FUNCTION: partial(_turn_both, stock.__globals__[_FUNCTION], repeats),
            }
            ours = FunctionType(stock.__code__, names, None, stock.__defaults__, stock.__closure__)
            ours.__kwdefaults__ = stock.__kwdefaults__
            vars(module)["forward"] = MethodType(ours, module)


@cache
def _find_repeats(apply: Callable[..., tuple[Tensor, Tensor]]) -> int | None:
    """2 if its tables are half as wide as what it turns, else 1. None if it pairs features otherwise."""
    generator = torch.Generator().manual_seed(0)
    states = torch.randn(1, 3, 2, 8, generator=generator)
    first, second = states.chunk(2, dim=-1)
    for repeats in (1, 2):
        tables = torch.randn(2, 1, 2, 8 // repeats, generator=generator)
        cos, sin = tables.tile(repeats)
        expected = states * cos + torch.cat([-second, first], dim=-1) * sin
        with suppress(RuntimeError, TypeError):
            if all(torch.allclose(each, expected) for each in apply(states, states, *tables)):
                return repeats
    return None


def _turn_both(stock: Callable[..., Any], repeats: int, *args: Any, **options: Any) -> Any:
    if options or len(args) != 4:
        return stock(*args, **options)
    query, key, cos, sin = args
    return turn(query, cos, sin, repeats), turn(key, cos, sin, repeats)


def turn(states: Tensor, cos: Tensor, sin: Tensor, repeats: int) -> Tensor:
    """`states` is [1, head, token, feature], and the tables are [1, token, feature]."""
    _, heads, tokens, width = states.shape
    output, columns = states.new_empty(1, tokens, heads, width), next_power_of_2(width)
    rows = max(1, _ELEMENTS // columns)
    kernels.rotary[(cdiv(tokens * heads, rows),)](
        output, states, cos, sin, tokens * heads, *states.stride()[1:], *cos.stride()[1:], *sin.stride()[1:],
        HEADS=heads, WIDTH=width, TABLE=cos.shape[2], TURNED=cos.shape[2] * repeats,
        ROWS=rows, COLUMNS=columns, **kernels.OPTIONS,
    )  # fmt: skip
    return output.transpose(1, 2)
