"""Several processes, with the model's layers sharded among them by FSDP2."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import PreTrainedModel

from ...core.errors import UserError
from ...model.blocks import find_blocks
from ...model.devices import pick_device
from ...model.shards import gather, layer_of
from ...model.weights import as_stored, config_files, index_file, named_weights, write_folder
from ..communicator import Communicator
from . import wire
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

    def place(self, model: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> None:
        blocks = find_blocks(model, "--trainer.workers")
        whole = set(model.parameters()) - _to_shard(model, blocks)
        for parameter in whole:
            parameter.data = parameter.data.to(device)
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in [*blocks, model]:
            sharded: Any = fully_shard(module, mesh=self._mesh, mp_policy=precision, ignored_params=whole)
            # Each token's loss is already divided by the whole step's normaliser, so the ranks' are summed.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
        # NCCL starts at its first collective, and would wait for a rank that has failed on the way here.
        self.all_gather(None)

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

    def snapshot_model(self, model: PreTrainedModel) -> Callable[[Path], None]:
        stored, file = as_stored(model, self.copy_share(named_weights(model))), self.file_name("model")
        files = dict(self.all_gather((file, {name: tensor.nbytes for name, tensor in stored.items()})))
        texts = {**config_files(model), **index_file(files)} if self.rank == 0 else {}
        # Rank 0 always has a share. With more ranks than layers, another may have none.
        return partial(write_folder, file, stored, texts) if stored else lambda folder: None

    def write_weights(self, model: PreTrainedModel, folder: Path) -> None:
        self.snapshot_model(model)(folder)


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


def _to_shard(model: PreTrainedModel, blocks: Sequence[nn.Module]) -> set[nn.Parameter]:
    """The matrices that belong to one layer alone. Every rank keeps the other parameters whole.

    The embedding and the output layer get their gradients outside the model's forward pass. Norms and biases
    are small, and stay in float32. So does an adapter, whose frozen base is what takes the memory.
    """
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    return {
        parameter
        for block in blocks
        for name, parameter in block.named_parameters()
        if parameter.dim() > 1 and uses[parameter] == 1 and ".lora_" not in name
    }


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
