"""New weights for a running model: whole ones, or an adapter, which is never merged into its base."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...core.errors import UserError
from ...model.files.adapter_files import Factors, StoredAdapter, is_adaptable
from ...model.files.source import adapter_base, base_pin, is_adapter
from ...model.loading import towers_of
from ...model.precision import adapted
from ...model.weights import WeightLayout, named_weights
from .forward.layers import Linear


@dataclass(frozen=True)
class Update:
    whole: Mapping[str, Tensor] | None
    """None if the model holds the adapter's base already. They may be mapped from files: copy to keep."""
    adapter: StoredAdapter | None = None


class UpdateReader:
    """Each update that it returns must be loaded, since the next may build on it."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self._layout, self._dtype = WeightLayout.of(model), dtype
        self._linears = {name for name, each in model.named_modules() if is_adaptable(each)}
        self._towers = towers_of(model)
        self._base_pin: str | None = None

    def read(self, folder: Path) -> Update:
        """Raises `UserError` if the folder does not fit the model."""
        if not is_adapter(folder):
            whole, self._base_pin = self._read_whole(folder), None
            return Update(whole)
        adapter = self.read_adapter(folder)
        if self._base_pin is not None and base_pin(folder) == self._base_pin:
            return Update(None, adapter)
        base = adapter_base(folder)
        whole, self._base_pin = self._read_whole(base.path), base.pin
        return Update(whole, adapter)

    def read_adapter(self, folder: Path) -> StoredAdapter:
        adapter = StoredAdapter.read(folder).without(self._towers)
        adapter.check_fit(self._layout.shapes, self._layout.transposed)
        if others := sorted(adapter.layers.keys() - self._linears):
            raise UserError(f"{folder} adapts {others[0]}, which is no linear layer. Export it merged.")
        return adapter

    def _read_whole(self, folder: Path) -> Mapping[str, Tensor]:
        weights = self._layout.read(folder, self._dtype)
        for name, tensor in weights.items():
            # Summing is the quickest way to look at every number, and only float16 lacks the range.
            if not tensor.sum(dtype=torch.float32 if tensor.dtype == torch.float16 else None).isfinite():
                raise UserError(f"{name} in {folder} holds numbers that are not finite.")
        return weights


class LiveWeights:
    def __init__(self, model: nn.Module, linears: Mapping[str, Linear]) -> None:
        """`linears` are the model's swapped layers, by the name of the weight that each took."""
        self._model, self._linears = model, linears
        self._adapted: dict[str, torch.Size] = {}
        self.program = 0
        """Changes whenever a pass would make other calls, or read other addresses."""

    def load(self, update: Update) -> None:
        if update.whole is not None:
            for name, tensor in named_weights(self._model).items():
                tensor.copy_(update.whole[name])
            for name, layer in self._linears.items():
                layer.load(update.whole[name])
        layers = update.adapter.layers if update.adapter else {}
        scale = update.adapter.scale if update.adapter else 0.0
        shapes = {name: factors.down.shape for name, factors in layers.items()}
        if shapes != self._adapted:
            for name in self._adapted:
                _adapt(self._model.get_submodule(name), None)
            self._adapted, self.program = shapes, self.program + 1
        for name, factors in layers.items():
            _adapt(self._model.get_submodule(name), Factors(factors.down * scale, factors.up))

    def release(self) -> None:
        """An adapter's base stays, since no update will bring it again."""
        for layer in () if self._adapted else self._linears.values():
            layer.release()


def _adapt(layer: Any, factors: Factors | None) -> None:
    if isinstance(layer, Linear):
        layer.adapt(factors)
    elif factors is None:
        del vars(layer)["forward"]
    else:
        placed = Factors(factors.down.to(layer.weight), factors.up.to(layer.weight))
        vars(layer)["forward"] = partial(adapted, layer, placed, 1.0)
