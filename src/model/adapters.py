"""LoRA training: a frozen model with a small trainable adapter on its linear layers.

Only training needs peft: `load_model` and the server read an adapter's folder without it.
"""

import importlib.util
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..core.errors import UserError, first_line
from ..core.seeds import derive_seed
from .adapter_config import LoraConfig
from .experts import is_experts
from .files.adapter_files import Factors, StoredAdapter, is_adaptable, transposed_weights
from .files.source import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    BASE_PIN,
    ModelSource,
    adapter_base,
    base_pin,
    is_adapter,
    read_json_object,
)
from .loading import load_model, towers_of
from .precision import adapted
from .weights import WeightLayout, write_folder

# Mamba reads these layers' weights without calling the layers, so an adapter on them would never train.
_MAMBA_MODELS = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}
_MAMBA_LAYERS = ("dt_proj", "out_proj")


def require_peft() -> None:
    if importlib.util.find_spec("peft") is None:
        raise UserError("[trainer.lora] needs peft. Install rl's `lora` extra, or run `pip install peft`.")


class Adapter:
    """If `source` is itself an adapter, training goes on from it, on the same base."""

    def __init__(
        self,
        config: LoraConfig,
        source: ModelSource,
        device: torch.device,
        seed: int,
        dtype: torch.dtype = torch.float32,
        load: Callable[[Path, torch.device, torch.dtype], PreTrainedModel] = load_model,
    ) -> None:
        require_peft()
        self._config = config
        self._base = adapter_base(source.path) if is_adapter(source.path) else source
        self.model = load(self._base.path, device, dtype)
        self._layout = WeightLayout.of(self.model)
        names = choose_layers(self.model, config.target_modules)
        settings = _peft_settings(self.model, config, names, self._base)
        self._texts = {
            ADAPTER_CONFIG: json.dumps(settings, indent=2, sort_keys=True) + "\n",
            BASE_PIN: json.dumps({"pin": self._base.pin}) + "\n",
        }
        self._layers = _inject(self.model, settings, names)
        self._require_only_ours_trains()
        for name, factors in self._layers.items():
            _initialise(factors, derive_seed(seed, "lora", name))
            if dtype != torch.float32:
                layer: Any = self.model.get_submodule(name)
                # In place of peft's, which also keeps its inputs in two precisions.
                vars(layer)["forward"] = partial(
                    adapted, layer.base_layer, factors, config.alpha / config.rank
                )
        if is_adapter(source.path):
            self._take(StoredAdapter.read(source.path))
        self._start = {key: tensor.detach().clone() for key, tensor in self._tensors().items()}

    @contextmanager
    def as_started(self) -> Iterator[None]:
        """Meanwhile the model computes what it did before any training."""
        tensors = self._tensors()
        trained = {key: tensor.data for key, tensor in tensors.items()}
        try:
            for key, tensor in tensors.items():
                # A model that is sharded moves to its device after the adapter is made.
                tensor.data = self._start[key] = self._start[key].to(tensor.device)
            yield
        finally:
            for key, tensor in tensors.items():
                tensor.data = trained[key]

    def snapshot(self) -> Callable[[Path], None]:
        """Copy the adapter now. The result writes it as a peft folder, the same bytes every time."""
        copies = {key: tensor.detach().to("cpu", copy=True) for key, tensor in self._tensors().items()}
        return partial(write_folder, ADAPTER_WEIGHTS, copies, self._texts)

    def load(self, folder: Path) -> None:
        """Take on all of a folder's adapter or, with a `UserError`, none."""
        if not is_adapter(folder):
            raise UserError(f"{folder} holds whole weights, not an adapter. Pass --no-trainer.lora.")
        if base_pin(folder) not in (None, self._base.pin):
            raise UserError(f"The adapter in {folder} was trained on other weights than {self._base.name}.")
        self._take(StoredAdapter.read(folder))

    def _require_only_ours_trains(self) -> None:
        """These tensors are all that a checkpoint holds and a server gets, whatever else peft may add."""
        ours = set(self._tensors().values())
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad and parameter not in ours:
                raise UserError(
                    f"peft would also train {name}, which is neither saved nor sampled. Name other layers "
                    "with --trainer.lora.target-modules, or train the whole weights."
                )

    def _take(self, stored: StoredAdapter) -> None:
        # Release bd49dfd also adapted a model's towers, where nothing ever trained.
        towers = towers_of(self.model)
        if not any(factors.up.any() for name, factors in stored.layers.items() if name.startswith(towers)):
            stored = stored.without(towers)
        self._check_settings(stored)
        stored.check_fit(self._layout.shapes, self._layout.transposed)
        for name, factors in self._layers.items():
            factors.down.detach().copy_(stored.layers[name].down)
            factors.up.detach().copy_(stored.layers[name].up)

    def _check_settings(self, stored: StoredAdapter) -> None:
        rank, alpha = self._config.rank, self._config.alpha
        if stored.rank != rank or not math.isclose(stored.scale, alpha / rank):
            flags = (
                f"--trainer.lora.rank {stored.rank} --trainer.lora.alpha {stored.scale * stored.rank:.12g}"
            )
        elif stored.layers.keys() != self._layers.keys():
            flags = f"--trainer.lora.target-modules for {', '.join(_kinds(list(stored.layers)))}"
        else:
            return
        raise UserError(
            f"The adapter in {stored.folder} has other settings than this run's. To train it further, pass "
            f"{flags}. For a new adapter on top of it, merge it with `rl ckpt export` and start from that."
        )

    def _tensors(self) -> dict[str, Tensor]:
        return {key: t for name, factors in self._layers.items() for key, t in factors.stored(name).items()}


def choose_layers(model: PreTrainedModel, targets: Sequence[str] | None) -> list[str]:
    # Never the output layer: logprobs are computed straight from its weight, which may be the embedding's.
    output, is_mamba = model.get_output_embeddings(), model.config.model_type in _MAMBA_MODELS
    linear = [
        name
        for name, module in model.named_modules()
        if is_adaptable(module) and module is not output
        if not (is_mamba and _matches(name, _MAMBA_LAYERS))
    ]
    for target in targets or ():
        if not any(_matches(name, [target]) for name in linear):
            raise UserError(
                f"--trainer.lora.target-modules names {target!r}, but the layers that can be adapted are "
                f"{', '.join(_kinds(linear))}."
            )
    return [name for name in linear if targets is None or _matches(name, targets)]


def _matches(layer: str, targets: Sequence[str]) -> bool:
    return any(f".{layer}".endswith(f".{target}") for target in targets)


def _kinds(layers: Sequence[str]) -> list[str]:
    return sorted({layer.rpartition(".")[2] for layer in layers})


def _peft_settings(
    model: PreTrainedModel, config: LoraConfig, layers: list[str], base: ModelSource
) -> dict[str, Any]:
    """Only keys that every release of peft knows, so that the folder's bytes do not depend on the release."""
    kinds = _kinds(layers)
    kinds_suffice = [name for name, _ in model.named_modules() if _matches(name, kinds)] == layers
    # In a multimodal class, peft would find them in the towers, or under a prefix that leaves them empty.
    kinds_suffice &= "text_config" not in read_json_object(base.path / "config.json")
    # peft takes a short name such as up_proj to mean the routed experts too.
    kinds_suffice &= not any(map(is_experts, model.modules()))
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(base.path) if base.is_folder else base.name,
        "revision": None if base.is_folder else base.pin,
        "r": config.rank,
        "lora_alpha": int(config.alpha) if config.alpha == int(config.alpha) else config.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": f"{layers[0]}.weight" in transposed_weights(model),
        "target_modules": kinds if kinds_suffice else layers,
    }


def _inject(model: PreTrainedModel, settings: dict[str, Any], layers: Sequence[str]) -> dict[str, Factors]:
    import peft

    try:
        with torch.random.fork_rng([]):
            peft.inject_adapter_in_model(peft.LoraConfig(**settings), model)
    except ValueError as error:
        raise UserError(f"peft cannot adapt this model: {first_line(error)}") from error
    return {
        name: Factors(*(model.get_parameter(f"{name}.lora_{side}.default.weight") for side in "AB"))
        for name in layers
    }


def _initialise(factors: Factors, seed: int) -> None:
    """peft's distribution, from a generator of the layer's own. The adapter starts by changing nothing."""
    bound, generator = factors.down.shape[1] ** -0.5, torch.Generator().manual_seed(seed)
    # peft gives them the base's precision, in which small updates would vanish.
    down = torch.empty(factors.down.shape).uniform_(-bound, bound, generator=generator)
    factors.down.data = down.to(factors.down.device)
    factors.up.data = torch.zeros(factors.up.shape, device=factors.up.device)
