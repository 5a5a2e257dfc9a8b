"""Values between ranks, as JSON in tensors. torch's own object collectives would pickle them."""

import json
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...core.records import Origin, Rollout, Sample, Trace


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


def gather(value: Any, group: dist.ProcessGroup) -> list[Any]:
    """Every rank's `value`, on every rank."""
    content = _encode(value)
    longest = torch.tensor([len(content)])
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    padded = torch.nn.functional.pad(content, (0, int(longest) - len(content)), value=ord(" "))
    contents = [torch.empty_like(padded) for _ in range(group.size())]
    dist.all_gather(contents, padded, group)
    return [_decode(each) for each in contents]


def pack_samples(samples: Sequence[Sample]) -> list[dict[str, Any]]:
    """What training reads of them, which leaves out their text."""
    return [
        {
            "advantage": sample.advantage,
            "reward": sample.rollout.reward,
            "temperature": sample.rollout.temperature,
            "traces": [(trace.token_ids, trace.trainable, trace.logprobs) for trace in sample.rollout.traces],
        }
        for sample in samples
    ]


def unpack_samples(rows: Sequence[dict[str, Any]]) -> list[Sample]:
    samples = []
    for row in rows:
        traces = tuple(Trace(*map(tuple, trace)) for trace in row["traces"])
        rollout = Rollout("", "", "", traces, row["temperature"], "stop", Origin(), row["reward"])
        samples.append(Sample(rollout, row["advantage"]))
    return samples


def _encode(value: Any) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(value, separators=(",", ":")).encode()), dtype=torch.uint8)


def _decode(content: Tensor) -> Any:
    return json.loads(content.numpy().tobytes())
