"""What goes in comes out: a saved model has its source's tensor names, files and untrained tensors."""

import itertools
import os
import shutil
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .files.adapter_files import StoredAdapter, transposed_weights
from .files.dequantise import plain_tensors
from .files.side_files import CONFIG, for_weights, read_side_files, write_side_files
from .files.source import WEIGHTS_FILE, adapter_base, is_adapter
from .files.stored_names import StoredNames
from .files.tensor_files import FileLayout, LazyTensor, size_of, write_index, write_lazy
from .loading import empty_model, load_model

TRAINED_FILE, UNTRAINED_FILE = "model-trained.safetensors", "model-untrained.safetensors"
_COPIED_BYTES = 64 << 20
"""Up to this, untrained tensors are written with the others. Above, saved models share one file of them."""

Sizes = Mapping[str, Mapping[str, int]]
"""The bytes of each tensor, by file."""


class Original:
    def __init__(self, model: PreTrainedModel, folder: Path, end_tokens: Collection[int] = ()) -> None:
        """`model` is as it was loaded from `folder`."""
        stored = stored_tensors(folder)
        self.names = StoredNames(model, stored)
        self._files = read_side_files(folder, end_tokens)
        untrained = {name: stored[name] for name in self.names.unused}
        is_small = sum(map(size_of, untrained.values())) <= _COPIED_BYTES
        self.copied = {
            name: each.read().to(each.dtype, copy=True) for name, each in untrained.items() if is_small
        }
        """Untrained tensors for the first file of weights."""
        self._apart = {} if is_small else untrained
        self._apart_sizes = {name: size_of(each) for name, each in self._apart.items()}
        self._kept: Path | None = None

    def keep_in(self, scratch: Path) -> None:
        """Write the untrained tensors once, for saved models to link to. The source may then go."""
        if self._apart:
            write_lazy(scratch / UNTRAINED_FILE, self._apart)
            self._kept, self._apart = scratch / UNTRAINED_FILE, {}

    def file_name(self, usual: str = WEIGHTS_FILE) -> str:
        """transformers would read a file of the usual name alone, and ignore the index."""
        return TRAINED_FILE if usual == WEIGHTS_FILE and self._apart_sizes else usual

    def layout(self, tensors: Mapping[str, Tensor], *, is_first: bool = True) -> FileLayout:
        """Of the file that holds these of the model's tensors."""
        empty = {name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in tensors.items()}
        return FileLayout({**dict(self.names.convert(empty)), **(self.copied if is_first else {})})

    def write_trained(self, file: Path, layout: FileLayout, tensors: Mapping[str, Tensor]) -> None:
        copied = [(name, tensor) for name, tensor in self.copied.items() if name in layout.tensors]
        layout.write(file, itertools.chain(self.names.convert(tensors), copied))

    def write_config(self, folder: Path, dtype: str) -> None:
        write_side_files(for_weights({CONFIG: self._files[CONFIG]}, dtype), folder)

    def write_rest(self, folder: Path, trained: Sizes, dtype: str = "float32") -> None:
        """All but the files of the trained tensors."""
        write_side_files(for_weights(self._files, dtype), folder)
        if self._apart:
            write_lazy(folder / UNTRAINED_FILE, self._apart)
        elif self._kept:
            try:
                os.link(self._kept, folder / UNTRAINED_FILE)
            except OSError:  # The folder is on another disk, or on one without links.
                shutil.copyfile(self._kept, folder / UNTRAINED_FILE)
        if list(trained) != [WEIGHTS_FILE]:
            write_index(folder, {**trained, UNTRAINED_FILE: self._apart_sizes})


def stored_tensors(folder: Path) -> dict[str, LazyTensor]:
    """All of a model's, as plain numbers. An adapter's folder gives its base's, with it merged in."""
    if not is_adapter(folder):
        return plain_tensors(folder)
    base, adapter = adapter_base(folder).path, StoredAdapter.read(folder)
    tensors, model = plain_tensors(base), empty_model(base, with_towers=True)
    names, transposed = StoredNames(model, tensors), transposed_weights(model)
    adapter.check_fit({name: weight.shape for name, weight in model.named_parameters()}, transposed)
    adapted = [f"{layer}.weight" for layer in adapter.layers]
    if not all(name in names.renamed for name in adapted):
        # The files join or split an adapted layer, which only the loaded model has whole.
        model = load_model(folder, "cpu")
        merged = StoredNames(model, tensors).convert(model.state_dict())
        return tensors | {name: LazyTensor(each.shape, each.dtype, each.detach) for name, each in merged}

    def merge(name: str, weight: LazyTensor) -> Tensor:
        return adapter.merged(name, weight.read(), transposed=name in transposed)

    for name in adapted:
        for stored in names.renamed[name]:
            tensors[stored] = replace(tensors[stored], read=partial(merge, name, tensors[stored]))
    return tensors
