"""Recurrent layers on tokens that do not follow each other in their row.

Such a layer lets tokens meet in two places, a short convolution and a scan, and transformers gives those
functions the same names in every family. They are replaced by ones that follow the current `Route`.
"""

import inspect
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CONVOLUTION = "causal_conv1d_fn"
_PADDING = "create_recurrent_attention_mask"
NORM_EPSILON = 1e-6
"""What the delta rule adds to the squared length of a key or a query."""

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
    kernel: Callable[[Terms, Tensor | None], tuple[Tensor, Tensor]] | None = None
    """An optional package's, if it may be used: from terms and first states to outputs and last states."""


@dataclass(frozen=True)
class Convolution:
    inputs: Tensor  # [token, channel]
    weight: Tensor  # [channel, tap]. The last tap is for the token itself.
    bias: Tensor | None
    has_silu: bool
    stock: Callable[[Tensor], Tensor]
    """The model's own function, on other inputs."""


class Route(Protocol):
    """Knows which token comes before which, among those of a pass, row after row."""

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

    That holds for the whole process, but outside `following` they compute the same function.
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
        self._stock, self._routed = stock, routed
        if isinstance(stock, nn.Module):  # The `kernels` package, if it is installed, wraps the function so.
            stock = inspect.getclosurevars(stock.forward).nonlocals.get("func", stock)
        self._plain = inspect.unwrap(stock)

    def __call__(self, *args: Any, **options: Any) -> Any:
        stock = self._stock if _suits_kernels(args) else self._plain
        if (route := _route.get()) is None:
            return stock(*args, **options)
        return self._routed(route, stock, *args, **options)


def _suits_kernels(args: Sequence[object]) -> bool:
    """Not while torch is to repeat its bits: the packages tune themselves by timing, and let sums race."""
    is_on_cpu = any(isinstance(each, Tensor) and each.is_cpu for each in args)
    return _may_use_kernels.get() and not is_on_cpu and not torch.are_deterministic_algorithms_enabled()


def _has_kernels(package: str, inputs: Tensor) -> bool:
    return _suits_kernels([inputs]) and find_spec(package) is not None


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

    convolution = Convolution(inputs.mT.flatten(0, 1), weight, bias, activation is not None, on_rows)
    return route.convolve(convolution).view(len(inputs), -1, len(weight)).mT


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
            use_qk_l2norm_in_kernel=True,
        )  # fmt: skip

    scan = Scan(Terms(query, key, value, g, beta), True, resume if _has_kernels("fla", value) else None)
    return route.scan(scan).view(value.shape).to(value.dtype), None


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
            chunk_size=chunk_size, return_final_states=True,
        )  # fmt: skip

    rate = F.softplus(step.float() + dt_bias).clamp(*dt_limit)
    kernel = resume if _has_kernels("mamba_ssm", value) else None
    scanned = route.scan(Scan(Terms(query, key, value, rate * decay, rate), False, kernel)).view(value.shape)
    skip: Tensor = options["D"]
    return scanned + skip[:, None].float() * value


_ROUTED: dict[str, Callable[..., Any]] = {
    CONVOLUTION: _convolve,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    # Padding comes last, if at all, where it changes nothing. To look for it would wait for the device.
    _PADDING: lambda *_, **__: None,
}
