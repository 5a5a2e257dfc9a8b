"""The processes that train one model together. Alone, every exchange is free."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..model.devices import pick_device
from ..model.loading import load_model
from ..model.scorer import Scorer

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

    def load(self, path: Path, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
        """This rank's share of a model. Run it under `probing` only, until it has been placed."""
        return load_model(path, device, dtype)

    def probing(self, model: PreTrainedModel) -> AbstractContextManager[object]:
        return nullcontext()

    def place(self, scorer: Scorer) -> Scorer:
        """Ready to train."""
        return scorer

    def all_reduce(self, gradients: Sequence[Tensor]) -> None:
        """Sum over the ranks, in place, the gradients of parameters that each of them holds whole."""

    def copy_share(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Whole copies, on the CPU, of those that this rank is to write."""
        return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}

    def file_name(self, stem: str) -> str:
        """Of the file that holds this rank's share."""
        return f"{stem}.safetensors"


ALONE = Communicator()
