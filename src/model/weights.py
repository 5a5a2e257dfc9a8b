"""Weight files: reading a server's updates, and model folders for checkpoints."""

import copy
import json
import mmap
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from ..core.errors import UserError, first_line
from .adapter_files import transposed_weights
from .loading import load_model
from .shards import WHOLE, Share, fill
from .source import INDEX_FILE, WEIGHTS_FILE, is_adapter, weight_files


class MappedWeights(Mapping[str, Tensor]):
    """Its tensors are for reading only. They stay valid, also if the files are deleted."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._tensors: dict[str, tuple[Tensor, mmap.mmap]] = {}
        self._last_read: mmap.mmap | None = None
        for file in files:
            try:
                self._map(file)
            except (OSError, SafetensorError) as error:
                raise UserError(f"Cannot read the weights in {file}: {first_line(error)}") from error

    def _map(self, file: Path) -> None:
        # The library checks the file and types its tensors, but cannot let go of their pages.
        checked = load_file(file)
        with file.open("rb") as opened:
            pages = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_COPY)
        start = 8 + int.from_bytes(pages[:8], "little")
        header = json.loads(pages[8:start])
        for name, tensor in checked.items():
            offset = start + header[name]["data_offsets"][0]
            if tensor.numel() and offset % tensor.element_size() == 0:
                flat = torch.frombuffer(pages, dtype=tensor.dtype, count=tensor.numel(), offset=offset)
                tensor = flat.view(tensor.shape)
            self._tensors[name] = tensor, pages

    def __getitem__(self, name: str) -> Tensor:
        if self._last_read is not None:
            self._last_read.madvise(mmap.MADV_DONTNEED)
        tensor, self._last_read = self._tensors[name]
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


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
    """Write the weights and config straight from the model, which must not change meanwhile."""
    write_folder(WEIGHTS_FILE, as_stored(model, named_weights(model)), config_files(model), folder)


def snapshot_model(model: PreTrainedModel) -> Callable[[Path], None]:
    """Copy the model now. The result writes it as a Hugging Face folder, the same bytes every time."""
    copies = {name: tensor.to("cpu", copy=True) for name, tensor in named_weights(model).items()}
    return partial(write_folder, WEIGHTS_FILE, as_stored(model, copies), config_files(model))


def as_stored(model: PreTrainedModel, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The tensors in the layout of the model's published files, which other programs expect."""
    stored = revert_weight_conversion(model, tensors)
    return {name: tensor.contiguous() for name, tensor in stored.items()}


def config_files(model: PreTrainedModel) -> dict[str, str]:
    # Not `save_pretrained`: it refuses generation configs that `from_pretrained` accepts.
    config = copy.deepcopy(model.config)
    # FSDP gives a model a subclass of its own.
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.dtype = model.dtype
    files = {"config.json": config.to_json_string()}
    if (generation := getattr(model, "generation_config", None)) is not None:
        files["generation_config.json"] = generation.to_json_string()
    return files


def index_file(sizes: Mapping[str, Mapping[str, int]]) -> dict[str, str]:
    """The index of weights that lie in several files, given the bytes of each file's tensors."""
    index = {
        "metadata": {"total_size": sum(sum(tensors.values()) for tensors in sizes.values())},
        "weight_map": {name: file for file, tensors in sizes.items() for name in tensors},
    }
    return {INDEX_FILE: json.dumps(index, indent=2, sort_keys=True) + "\n"}


def write_folder(file: str, tensors: dict[str, torch.Tensor], texts: Mapping[str, str], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
    # Written beside and renamed, so that a reader who has mapped the old file keeps it whole.
    unfinished = folder / f"{file}.partial"
    try:
        # safetensors makes its files private, whatever the umask.
        unfinished.touch()
        mode = unfinished.stat().st_mode
        # It also renames into place, and ext4 sends a file that replaces another to the disk at once.
        unfinished.unlink()
        save_file(tensors, unfinished, metadata={"format": "pt"})
        unfinished.chmod(mode)
        unfinished.replace(folder / file)
    except SafetensorError as error:
        raise OSError(f"Cannot write {folder / file}: {first_line(error)}") from error
    finally:
        unfinished.unlink(missing_ok=True)
