"""A LoRA adapter as peft stores it, and the weights that it makes of its base model's."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...core.errors import UserError, first_line
from .source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json_object

_KEY = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
# peft keeps gaining variants that change what the same tensors mean, so any other setting must be off.
_UNDERSTOOD = {
    *("auto_mapping", "base_model_name_or_path", "exclude_modules", "fan_in_fan_out", "inference_mode"),
    *("layers_pattern", "layers_to_transform", "lora_alpha", "lora_dropout", "megatron_core", "peft_version"),
    *("qalora_group_size", "r", "revision", "target_modules", "task_type", "use_rslora"),
}
_PLAIN: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian"),
}
_WAY_OUT = "Merge it with peft's merge_and_unload, and name that model instead."


@dataclass(frozen=True)
class Factors:
    """A layer's weight changes by `up @ down`, scaled."""

    down: Tensor
    up: Tensor

    def stored(self, layer: str) -> dict[str, Tensor]:
        return dict(zip(_keys(layer), (self.down, self.up), strict=True))


@dataclass(frozen=True)
class StoredAdapter:
    folder: Path
    rank: int
    scale: float
    layers: Mapping[str, Factors]

    @classmethod
    def read(cls, folder: Path) -> Self:
        rank, scale = _rank_and_scale(folder, read_json_object(folder / ADAPTER_CONFIG))
        try:
            found = load_file(folder / ADAPTER_WEIGHTS)
        except (OSError, SafetensorError) as error:
            raise UserError(f"Cannot read {folder / ADAPTER_WEIGHTS}: {first_line(error)}") from error
        names = sorted({match[1] for key in found if (match := _KEY.fullmatch(key))})
        if not found:
            raise UserError(f"{folder / ADAPTER_WEIGHTS} is empty.")
        if odd := sorted(found.keys() ^ {key for name in names for key in _keys(name)}):
            verb = "holds" if odd[0] in found else "lacks"
            raise UserError(f"{folder} is not a plain LoRA adapter: it {verb} {odd[0]}. {_WAY_OUT}")
        if broken := sorted(key for key, tensor in found.items() if not tensor.isfinite().all()):
            raise UserError(f"{broken[0]} in {folder} holds numbers that are not finite.")
        # Copies, because a mapped tensor's alignment changes how some kernels round.
        copies = {key: tensor.to(torch.float32, copy=True) for key, tensor in found.items()}
        return cls(folder, rank, scale, {n: Factors(*(copies[key] for key in _keys(n))) for n in names})

    def without(self, towers: tuple[str, ...]) -> Self:
        """Text never reaches the layers whose names begin so."""
        return replace(self, layers={n: each for n, each in self.layers.items() if not n.startswith(towers)})

    def check_fit(self, shapes: Mapping[str, torch.Size], transposed: Collection[str]) -> None:
        """Raise unless every layer fits a model whose weights have these shapes."""
        for layer, factors in self.layers.items():
            name = f"{layer}.weight"
            if len(shapes.get(name, ())) != 2:
                raise UserError(f"{self.folder} adapts {layer}, and the model has no such layer of its own.")
            outputs, inputs = reversed(shapes[name]) if name in transposed else shapes[name]
            if (factors.down.shape, factors.up.shape) != ((self.rank, inputs), (outputs, self.rank)):
                raise UserError(f"The adapter of {layer} in {self.folder} was made for another size.")

    def merged(self, name: str, weight: Tensor, *, transposed: bool) -> Tensor:
        """What the base's tensor of this name becomes. `weight` is left as it is."""
        if (factors := self.layers.get(name.removesuffix(".weight"))) is None:
            return weight
        left, right = (factors.down.T, factors.up.T) if transposed else (factors.up, factors.down)
        return torch.addmm(weight.float(), left, right, alpha=self.scale)

    def merge_into(self, model: nn.Module, keep: Callable[[Tensor], Tensor]) -> None:
        """Each weight becomes what `keep` makes of the merged one."""
        weights, transposed = dict(model.named_parameters()), transposed_weights(model)
        self.check_fit({name: weight.shape for name, weight in weights.items()}, transposed)
        for name, weight in weights.items():
            weight.data = keep(self.merged(name, weight.data, transposed=name in transposed))


def is_adaptable(module: nn.Module) -> bool:
    """Other subclasses of `nn.Linear`, such as routers, do more than multiply."""
    return type(module) in (nn.Linear, Conv1D) or type(module).__name__ == "FalconLinear"


def transposed_weights(model: nn.Module) -> frozenset[str]:
    """The weights that are stored as inputs by outputs, as GPT-2's are."""
    return frozenset(f"{name}.weight" for name, module in model.named_modules() if isinstance(module, Conv1D))


def _keys(layer: str) -> tuple[str, str]:
    return f"base_model.model.{layer}.lora_A.weight", f"base_model.model.{layer}.lora_B.weight"


def _rank_and_scale(folder: Path, settings: Mapping[str, Any]) -> tuple[int, float]:
    for key, value in settings.items():
        if value and key not in _UNDERSTOOD and value not in _PLAIN.get(key, ()):
            raise UserError(f"{folder} is not a plain LoRA adapter: its {key} is {value!r}. {_WAY_OUT}")
    rank, alpha = settings.get("r"), settings.get("lora_alpha")
    if (
        not isinstance(rank, int)
        or rank < 1
        or not isinstance(alpha, int | float)
        or not math.isfinite(alpha)
    ):
        raise UserError(f"{folder / ADAPTER_CONFIG} needs a whole number as r, and a number as lora_alpha.")
    return rank, alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
