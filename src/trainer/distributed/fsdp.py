"""Several processes, with the model's layers sharded among them by FSDP2."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from transformers import PreTrainedModel

from ...core.errors import UserError
from ...model.blocks import find_blocks
from ...model.devices import pick_device
from ...model.files.shards import Share, gather, layer_of
from ...model.loading import empty_model, load_model
from ...model.scorer import Scorer
from ...model.tree import build_rows
from ..communicator import Communicator
from . import wire
from .gathering import ShardedHead, places_of, whole_in_forward
from .rank import RankInfo
from .rendezvous import COLLECTIVE_SECONDS

T = TypeVar("T")

_BUCKET_NUMBERS = 2**22


class FSDPCommunicator(Communicator):
    """Use it on the thread that made it: CUDA keeps the current device for each thread."""

    shards = True

    def __init__(self, rank_info: RankInfo, device_name: str) -> None:
        self.rank, self.world_size = rank_info.rank, rank_info.world_size
        self._device = _own_device(device_name, rank_info.local_rank)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        assert dist.group.WORLD is not None
        self._host = self._group = dist.group.WORLD
        if len(set(self.all_gather(self._device.type))) > 1:
            raise UserError("Only some of the trainer's ranks have a GPU. Set --trainer.device.")
        if self._device.type == "cuda":
            self._group = dist.new_group(backend="nccl", timeout=timedelta(seconds=COLLECTIVE_SECONDS))
        self._mesh = DeviceMesh.from_group(self._group, self._device.type)

    def abort(self) -> None:
        """End the collectives under way. gloo notices a dead peer by itself; NCCL would wait."""
        if self._device.type == "cuda":
            with suppress(RuntimeError):
                self._group.abort()

    def device(self, name: str) -> torch.device:
        return self._device

    def all_gather(self, value: T) -> list[T]:
        return wire.all_gather(value, self._host)

    def load(self, path: Path, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
        """The layers' matrices stay on the host, where the other ranks' rows of them take no memory."""
        empty = empty_model(path)
        sharded = _in_layers(empty) | _embeddings(empty)
        shapes = {each.shape for each in sharded} - {each.shape for each in set(empty.parameters()) - sharded}
        model = load_model(path, "cpu", dtype, Share(self.rank, self.world_size, frozenset(shapes)))
        for whole in _embeddings(model):
            shard = nn.Parameter(self._shard_of(whole))
            for owner, name in places_of(model, {whole}):
                setattr(owner, name, shard)
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        return model

    def probing(self, model: PreTrainedModel) -> AbstractContextManager[object]:
        self._get_ready(model)
        hooks, in_layers = whole_in_forward(model, _embeddings(model)), _in_layers(model)
        for block in _layers(model):
            hooks.enter_context(whole_in_forward(block, in_layers, self._shard_of))
        return hooks

    def place(self, scorer: Scorer) -> Scorer:
        model, head = scorer.model, scorer.head
        self._get_ready(model)
        others = set(model.parameters()) - _in_layers(model)
        precision = MixedPrecisionPolicy(scorer.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in [*_layers(model), model]:
            sharded: Any = fully_shard(module, mesh=self._mesh, mp_policy=precision, ignored_params=others)
            # Each token's loss is already divided by the whole step's normaliser, so the ranks' are summed.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
        # A head of ours gathers the output layer by itself.
        whole_in_forward(model, _embeddings(model, with_output=head.linear is None))
        scorer = replace(scorer, head=head if head.linear is None else ShardedHead(head), is_sharded=True)
        # FSDP settles the memory of its shards in the first pass, and the optimizer will hold on to it.
        with torch.no_grad():
            scorer.states(build_rows([(1, 2)]))
        return scorer

    def _get_ready(self, model: PreTrainedModel) -> None:
        """Move what every rank holds whole, with any adapter that was added after loading."""
        for parameter in set(model.parameters()) - _in_layers(model) - _embeddings(model):
            parameter.data = parameter.data.to(self._device)
        # NCCL starts at its first collective, and would wait for a rank that has failed on the way here.
        self.all_gather(None)

    def _shard_of(self, matrix: Tensor) -> DTensor:
        """Laid out as FSDP lays out its own."""
        rows = matrix.detach()[Share(self.rank, self.world_size).rows(len(matrix))].to(
            self._device, copy=True
        )
        return DTensor.from_local(rows, self._mesh, [Shard(0)], shape=matrix.shape, stride=matrix.stride())

    def all_reduce(self, gradients: Sequence[Tensor]) -> None:
        for bucket in _buckets(gradients):
            if len(bucket) == 1 and bucket[0].is_contiguous():
                dist.all_reduce(bucket[0], group=self._group)
                continue
            joined = torch.cat([gradient.flatten() for gradient in bucket])
            dist.all_reduce(joined, group=self._group)
            for gradient, total in zip(bucket, joined.split([each.numel() for each in bucket]), strict=True):
                gradient.copy_(total.view(gradient.shape))

    def copy_share(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        writers, copies = _choose_writers(tensors, self.world_size), {}
        for name, tensor in tensors.items():
            whole = gather(tensor)
            if writers[layer_of(name)] == self.rank:
                copies[name] = whole.to("cpu", copy=True).contiguous()
        return copies

    def file_name(self, stem: str) -> str:
        return f"{stem}-{self.rank + 1:05}-of-{self.world_size:05}.safetensors"


def _own_device(name: str, local_rank: int) -> torch.device:
    """The device that `name` picks is the host's first, and its further ranks take the next ones."""
    first = pick_device(name)
    if first.type == "cpu":
        return first
    if (index := first.index + local_rank) >= (count := torch.cuda.device_count()):
        raise UserError(
            f"Each worker needs a GPU of its own, but there is no cuda:{index}: torch sees {count}. "
            "Use fewer workers, or --trainer.device cpu."
        )
    return torch.device("cuda", index)


def _layers(model: PreTrainedModel) -> list[nn.Module]:
    return find_blocks(model, "--trainer.workers")


def _in_layers(model: PreTrainedModel) -> set[nn.Parameter]:
    """The matrices that belong to one layer alone.

    Norms and biases are small, and stay whole and in float32. So does an adapter, whose frozen base is what
    takes the memory.
    """
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    return {
        parameter
        for block in _layers(model)
        for name, parameter in block.named_parameters()
        if parameter.dim() > 1 and uses[parameter] == 1 and ".lora_" not in name
    }


def _embeddings(model: PreTrainedModel, *, with_output: bool = True) -> set[nn.Parameter]:
    ends = model.get_input_embeddings(), model.get_output_embeddings() if with_output else None
    return {module.get_parameter("weight") for module in ends if isinstance(module, nn.Embedding | nn.Linear)}


def _buckets(gradients: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    numbers = 0
    for gradient in gradients:
        if bucket and numbers + gradient.numel() > _BUCKET_NUMBERS:
            yield bucket
            bucket, numbers = [], 0
        bucket.append(gradient)
        numbers += gradient.numel()
    if bucket:
        yield bucket


def _choose_writers(tensors: Mapping[str, Tensor], ranks: int) -> dict[str, int]:
    """A rank for each layer, whole, because a model's files may join or split the tensors of one."""
    sizes: Counter[str] = Counter()
    for name, tensor in tensors.items():
        sizes[layer_of(name)] += tensor.numel()
    loads, writers = [0] * ranks, {}
    for layer, size in sizes.most_common():
        writers[layer] = loads.index(min(loads))
        loads[writers[layer]] += size
    return writers
