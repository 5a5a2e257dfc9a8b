"""Values between ranks, as JSON in tensors. torch's own object collectives would pickle them."""

import json
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from types import GenericAlias
from typing import Any, get_type_hints

import torch
import torch.distributed as dist
from pydantic import TypeAdapter
from torch import Tensor


def broadcast(value: Any, group: dist.ProcessGroup) -> Any:
    """Rank 0's `value`, on every rank."""
    is_sender = group.rank() == 0
    content = _encode(value if is_sender else None)
    size = torch.tensor([len(content)])
    dist.broadcast(size, 0, group)
    if not is_sender:
        content = torch.empty(int(size), dtype=torch.uint8)
    dist.broadcast(content, 0, group)
    return value if is_sender else _decode(content)


def all_gather(value: Any, group: dist.ProcessGroup) -> list[Any]:
    """Every rank's `value`, on every rank."""
    content = _encode(value)
    longest = torch.tensor([len(content)])
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    padded = torch.nn.functional.pad(content, (0, int(longest) - len(content)), value=ord(" "))
    contents = [torch.empty_like(padded) for _ in range(group.size())]
    dist.all_gather(contents, padded, group)
    return [_decode(each) for each in contents]


def pack_arguments(method: Callable[..., Any], args: Sequence[Any]) -> Any:
    return _arguments_of(method).dump_python(tuple(args), warnings=False)


def unpack_arguments(method: Callable[..., Any], packed: Any) -> tuple[Any, ...]:
    return _arguments_of(method).validate_python(packed)


@cache
def _arguments_of(method: Callable[..., Any]) -> TypeAdapter[tuple[Any, ...]]:
    hints = tuple(hint for name, hint in get_type_hints(method).items() if name != "return")
    return TypeAdapter(GenericAlias(tuple, hints))  # type: ignore[arg-type]


def _encode(value: Any) -> Tensor:
    # Another rank may have another working folder.
    text = json.dumps(value, separators=(",", ":"), default=lambda path: str(Path.absolute(path)))
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def _decode(content: Tensor) -> Any:
    return json.loads(content.numpy().tobytes())
