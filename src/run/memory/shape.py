"""The sizes of a model that its memory depends on, from its config alone."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import nn

from ...core.errors import UserError
from ...model.adapter_config import LoraConfig
from ...model.blocks import find_blocks
from ...model.experts import Experts, find_experts
from ...model.files.adapter_files import is_adaptable
from ...model.loading import empty_model

# What a delta rule's layer and a Mamba2 layer call their heads, and the sizes of a key and of a value.
_SCAN_SIZES = (("num_v_heads", "head_k_dim", "head_v_dim"), ("num_heads", "ssm_state_size", "head_dim"))


@dataclass(frozen=True)
class ScanShape:
    heads: int
    key: int
    value: int


@dataclass(frozen=True)
class ModelShape:
    """Each size is a count of numbers, whatever their precision."""

    parameters: int
    """With every expert, and with a tied embedding once."""
    expert_parameters: int
    embedding: int
    largest_layer: int
    layers: int
    """0 for a model that declares none, which can be neither sharded nor computed again."""
    width: int
    vocabulary: int
    context_length: int | None
    activations: int
    """What enters and leaves the matrices of all layers for one token, but for routed experts."""
    expert_activations: int
    """The same for the experts that it meets."""
    keys_and_values: int
    """For one token."""
    scans: tuple[ScanShape, ...]
    recurrent_state: int
    """For one sequence."""
    linear_layers: Mapping[str, int]
    """The inputs and outputs of each layer that can be adapted."""
    teacher: "ModelShape | None" = None
    """That of the model which the trainer holds beside it."""

    @classmethod
    def read(cls, path: Path) -> Self:
        model = empty_model(path)
        config: Any = model.config.get_text_config()
        blocks: list[nn.Module] = []
        with suppress(UserError):
            blocks = find_blocks(model, "")
        vocabulary, width = model.get_input_embeddings().get_parameter("weight").shape
        experts = find_experts(model)
        scans = tuple(
            ScanShape(*(getattr(module, name) for name in names))
            for module in model.modules()
            for names in _SCAN_SIZES
            if all(hasattr(module, name) for name in names)
        )
        windows = [each.weight[..., 1:].numel() for each in model.modules() if isinstance(each, nn.Conv1d)]
        return cls(
            parameters=_count(model),
            expert_parameters=sum(_count(each.module) for each in experts),
            embedding=vocabulary * width,
            largest_layer=max(map(_count, blocks), default=0),
            layers=len(blocks),
            width=width,
            vocabulary=vocabulary,
            context_length=getattr(config, "max_position_embeddings", None),
            activations=sum(map(_activations, blocks)),
            expert_activations=sum(_expert_activations(each, config) for each in experts),
            keys_and_values=_keys_and_values(config, width),
            scans=scans,
            recurrent_state=sum(windows) + sum(each.heads * each.key * each.value for each in scans),
            linear_layers={
                name: sum(module.get_parameter("weight").shape)
                for name, module in model.named_modules()
                if is_adaptable(module) and module is not model.get_output_embeddings()
            },
        )

    def adapter(self, lora: LoraConfig) -> int:
        ends = tuple(f".{target}" for target in lora.target_modules or ()) or ""
        return lora.rank * sum(size for name, size in self.linear_layers.items() if f".{name}".endswith(ends))


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _activations(block: nn.Module) -> int:
    stacked = {weight for each in find_experts(block) for weight in each.module.parameters()}
    return sum(
        sum(weight.shape[-2:]) for weight in block.parameters() if weight.dim() > 1 and weight not in stacked
    )


def _expert_activations(experts: Experts, config: Any) -> int:
    chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 1
    return sum(chosen * sum(experts.matrices(name).shape[1:]) for name in experts.names)


def _keys_and_values(config: Any, width: int) -> int:
    kinds = getattr(config, "layer_types", None) or ["attention"] * getattr(config, "num_hidden_layers", 0)
    # Gemma 4's layers differ in their heads, and its config then has no one figure for them.
    differs = getattr(config, "is_heterogeneous", False)
    return sum(
        _of_one_layer(config.per_layer_config[at] if differs else config, width)
        for at, kind in enumerate(kinds)
        if kind.endswith(("attention", "hybrid")) and kind != "linear_attention"
    )


def _of_one_layer(config: Any, width: int) -> int:
    if not (heads := getattr(config, "num_attention_heads", None)):
        return 0
    key = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or width // heads
    value = getattr(config, "v_head_dim", None) or key
    return int((getattr(config, "num_key_value_heads", None) or heads) * (key + value))
