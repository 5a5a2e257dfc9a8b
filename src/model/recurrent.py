"""Recurrent layers on tokens that do not follow each other in their row.

Such a layer lets tokens meet in two places, a short convolution and a scan, and transformers gives those
functions the same names in every family. They are replaced by ones that follow the current `Route`.
"""

import inspect
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import torch.nn.functional as F
from torch import Tensor, nn

CONVOLUTION = "causal_conv1d_fn"
_PADDING = "create_recurrent_attention_mask"
_CPU_CHUNK = 32

_Value = TypeVar("_Value")


class Terms(NamedTuple):
    """A scan's inputs, each [row, token, head, ...]. Several heads may share one query and key.

    At each token, a head multiplies its state by `exp(log_decay)`, adds the outer product of `key` and
    `rate * value`, and gives out `query @ state`. With both numbers at 0, a token changes nothing.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    rate: Tensor


@dataclass(frozen=True)
class Scan:
    terms: Terms
    is_delta: bool
    """The delta rule takes `key @ state` from the value. Keys have length 1, and queries 1 / sqrt(size)."""
    stock: Callable[[Terms, Tensor | None], tuple[Tensor, Tensor]]
    """The model's own function, from terms and each row's first state to outputs and last states."""


@dataclass(frozen=True)
class Convolution:
    inputs: Tensor  # [token, channel]
    weight: Tensor  # [channel, tap]. The last tap is for the token itself.
    bias: Tensor | None
    has_silu: bool
    stock: Callable[[Tensor], Tensor]
    """The model's own function, on other inputs."""


class Route(Protocol):
    """Knows which token comes before which, in a pass of one row."""

    def convolve(self, convolution: Convolution) -> Tensor:
        """Returns [token, channel]."""

    def scan(self, scan: Scan) -> Tensor:
        """Returns [token, head, feature]."""


_route: ContextVar[Route | None] = ContextVar("route", default=None)
_may_use_kernels = ContextVar("may_use_kernels", default=True)


@contextmanager
def _holding(variable: ContextVar[_Value], value: _Value) -> Iterator[None]:
    reset = variable.set(value)
    try:
        yield
    finally:
        variable.reset(reset)


following = partial(_holding, _route)
without_kernels = partial(_holding, _may_use_kernels, False)
"""For a strict probe. The optional GPU packages round too much for one, or refuse float32."""


def reroute(model: nn.Module) -> frozenset[str]:
    """Replace those of the functions that the model's family has, and return their names.

    That holds for the whole process, but outside `following` they compute what they did.
    """
    found = set()
    for family in {type(module).__module__ for module in model.modules()}:
        names = vars(sys.modules[family])
        if family.startswith("transformers.models.") and CONVOLUTION in names:
            for name in names.keys() & _ROUTED.keys():
                found.add(name)
                if not isinstance(names[name], _Rerouted):
                    names[name] = _Rerouted(names[name], _ROUTED[name])
    return frozenset(found - {_PADDING})


class _Rerouted:
    def __init__(self, stock: Callable[..., Any], routed: Callable[..., Any]) -> None:
        self._stock, self._plain, self._routed = stock, inspect.unwrap(stock), routed

    def __call__(self, *args: Any, **options: Any) -> Any:
        is_plain = not _may_use_kernels.get() or any(
            isinstance(each, Tensor) and each.is_cpu for each in args
        )
        stock = self._plain if is_plain else self._stock
        if (route := _route.get()) is None:
            return stock(*args, **options)
        return self._routed(route, stock, *args, **options)


def _convolve(
    route: Route,
    stock: Callable[..., Tensor],
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    if activation not in (None, "silu", "swish") or dilation != 1:
        raise NotImplementedError("its convolution is dilated, or has another activation than SiLU")

    def on_rows(rows: Tensor) -> Tensor:
        return stock(rows.T[None], weight, bias, activation=activation).squeeze(0).T

    rows = inputs.squeeze(0).T
    return route.convolve(Convolution(rows, weight, bias, activation is not None, on_rows)).T[None]


def _delta_rule(
    route: Route,
    stock: Callable[..., tuple[Tensor, Tensor]],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    if not use_qk_l2norm_in_kernel:
        raise NotImplementedError("its delta rule does not normalise the keys")

    def resume(terms: Terms, state: Tensor | None) -> tuple[Tensor, Tensor]:
        return stock(
            *terms[:3], g=terms.log_decay, beta=terms.rate, initial_state=state, output_final_state=True,
            use_qk_l2norm_in_kernel=True, **({"chunk_size": _CPU_CHUNK} if query.is_cpu else {}),
        )  # fmt: skip

    return route.scan(Scan(Terms(query, key, value, g, beta), True, resume))[None].to(value.dtype), None


def _mamba2(
    route: Route,
    stock: Callable[..., tuple[Tensor, Tensor]],
    value: Tensor,
    step: Tensor,
    decay: Tensor,
    key: Tensor,
    query: Tensor,
    chunk_size: int,
    dt_bias: Tensor,
    dt_softplus: bool,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    **options: Any,
) -> Tensor:
    if not dt_softplus or options.get("z") is not None:
        raise NotImplementedError("its scan is not Mamba2's")

    def resume(terms: Terms, state: Tensor | None) -> tuple[Tensor, Tensor]:
        return stock(
            terms.value, terms.rate, decay, terms.key, terms.query, initial_states=state,
            chunk_size=_CPU_CHUNK if value.is_cpu else chunk_size, return_final_states=True,
        )  # fmt: skip

    rate = F.softplus(step.float() + dt_bias).clamp(*dt_limit)
    scanned = route.scan(Scan(Terms(query, key, value, rate * decay, rate), False, resume))
    skip: Tensor = options["D"]
    return scanned + skip[:, None].float() * value


_ROUTED: dict[str, Callable[..., Any]] = {
    CONVOLUTION: _convolve,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    # A route's row has no padding, and to look for some would wait for the device.
    _PADDING: lambda *_, **__: None,
}
