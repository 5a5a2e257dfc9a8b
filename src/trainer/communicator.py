"""The processes that train one model together. Alone, every exchange is free."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..model.devices import pick_device
from ..model.weights import snapshot_model, write_weights

T = TypeVar("T")


class Communicator:
    """Every rank must make the same calls in the same order."""

    rank = 0
    world_size = 1
    shards = False

    def device(self, name: str) -> torch.device:
        return pick_device(name)

    def all_gather(self, value: T) -> list[T]:
        """Every rank's `value`, by rank. It travels as JSON, so a tuple may come back as a list."""
        return [value]

    def place(self, model: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> None:
        """Shard `model` onto `device`, to compute in `dtype`. Alone, it was loaded there."""

    def all_reduce(self, gradients: Sequence[Tensor]) -> None:
        """Sum over the ranks, in place, the gradients of parameters that each of them holds whole."""

    def copy_share(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Whole copies, on the CPU, of those that this rank is to write."""
        return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}

    def file_name(self, stem: str) -> str:
        """Of the file that holds this rank's share."""
        return f"{stem}.safetensors"

    def snapshot_model(self, model: PreTrainedModel) -> Callable[[Path], None]:
        return snapshot_model(model)

    def write_weights(self, model: PreTrainedModel, folder: Path) -> None:
        write_weights(model, folder)


ALONE = Communicator()
