"""A model's weights, and reading them from a checkpoint or from a server's update."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from transformers import PreTrainedModel

from ..core.errors import UserError
from .files.adapter_files import transposed_weights
from .files.shards import WHOLE, Share, fill
from .files.source import is_adapter, weight_files
from .files.tensor_files import FileLayout, MappedWeights
from .loading import load_model
from .original import Original


def named_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The model's own tensors, not copies. Tied weights appear once, under their first name."""
    unique: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        unique.setdefault(id(tensor), (name, tensor.detach()))
    return dict(unique.values())


@dataclass(frozen=True)
class WeightLayout:
    """The tensors that a folder must hold to fit a model."""

    shapes: Mapping[str, torch.Size]
    transposed: frozenset[str]

    @classmethod
    def of(cls, model: torch.nn.Module) -> Self:
        return cls(
            {name: tensor.shape for name, tensor in named_weights(model).items()}, transposed_weights(model)
        )

    def read(
        self, folder: Path, dtype: torch.dtype = torch.float32, share: Share = WHOLE
    ) -> Mapping[str, torch.Tensor]:
        """Every tensor of the layout, or `UserError`. They may be mapped from the files: copy to keep."""
        found = (
            named_weights(load_model(folder, "cpu", share=share))
            if is_adapter(folder)
            else MappedWeights(weight_files(folder))
        )
        if found.keys() != self.shapes.keys() and (folder / "config.json").is_file():
            # Some models' files name or split their tensors differently, and transformers knows how.
            found = named_weights(load_model(folder, "cpu", dtype, share))
        if missing := sorted(self.shapes.keys() - found.keys()):
            raise UserError(f"{folder} lacks {len(missing)} of the model's weights, such as {missing[0]}.")
        if extra := sorted(found.keys() - self.shapes.keys()):
            raise UserError(f"{folder} holds weights that the model does not have, such as {extra[0]}.")
        for name, shape in self.shapes.items():
            if found[name].shape != shape:
                raise UserError(
                    f"{name} in {folder} has shape {list(found[name].shape)}; the model's is {list(shape)}."
                )
        return found


def load_weights(model: torch.nn.Module, folder: Path) -> None:
    """Copy a folder's weights into `model`: all of them or, with a `UserError`, none."""
    tensors = named_weights(model)
    found = WeightLayout.of(model).read(folder, share=Share.of(tensors.values()))
    for name, tensor in tensors.items():
        fill(tensor, found[name])


def write_weights(model: PreTrainedModel, folder: Path) -> None:
    """Write a model from `load_model` in the form of its source. It must not change meanwhile."""
    original, tensors = Original(model, Path(str(model.name_or_path))), named_weights(model)
    layout, file = original.layout(tensors), original.file_name()
    original.write_trained(folder / file, layout, tensors)
    original.write_rest(folder, {file: layout.sizes})


def write_folder(file: str, tensors: dict[str, torch.Tensor], texts: Mapping[str, str], folder: Path) -> None:
    FileLayout(tensors).write(folder / file, tensors.items())
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
