"""For a model that is too large to try: its first layers at their real width, with random weights."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from ...model.blocks import find_blocks
from ...model.loading import empty_model, quiet_transformers
from ...model.tokenizer import ChatTokenizer

_MOST = {
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 16),
    **dict.fromkeys(("intermediate_size", "vocab_size", "vocab_size_per_layer_input"), 1024),
}
"""No trial depends on these sizes, and they hold most of the weights."""


def miniature_config(path: Path) -> Any:
    """It ends with the first layer after which no new kind comes."""
    model = empty_model(path)
    config: Any = model.config.get_text_config()
    blocks, types = find_blocks(model, "rl check"), getattr(config, "layer_types", None)
    shared = getattr(config, "num_kv_shared_layers", 0) or 0
    # Layers that borrow the keys of others are counted from the end, and so cannot be among the first.
    kinds = [
        (types and types[at], *((name, each.shape) for name, each in block.named_parameters()))
        for at, block in enumerate(blocks[: len(blocks) - shared])
    ]
    count = max(map(kinds.index, kinds)) + 1
    settings = {
        key: value[:count] if isinstance(value, list) and len(value) == len(blocks) else value
        for key, value in config.to_dict().items()
        if key != "quantization_config" and not key.endswith("_token_id")
    }
    settings |= {
        key: min(most, settings[key]) for key, most in _MOST.items() if isinstance(settings.get(key), int)
    }
    settings |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    if isinstance(layers := settings.get("per_layer_config"), dict):
        settings["per_layer_config"] = {at: each for at, each in layers.items() if int(at) < count}
    if shared:
        settings["num_kv_shared_layers"] = 0
    settings[config.attribute_map.get("num_hidden_layers", "num_hidden_layers")] = count
    return type(config).from_dict(settings)


def write_miniature(folder: Path, tokenizer: ChatTokenizer) -> None:
    """`folder` holds its config."""
    with quiet_transformers(), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        model = AutoModelForCausalLM.from_config(empty_model(folder).config, dtype=torch.bfloat16)
        model.save_pretrained(folder)
    tokenizer.save(folder)
