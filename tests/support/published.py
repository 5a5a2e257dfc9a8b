"""The sizes in some published models' configs, and settings for runs on machines that are not here."""

from transformers import AutoConfig

from rl.cli.settings.resolve import resolve_settings
from rl.run.memory.machine import GIB, Machine

_QWEN3 = {"vocab_size": 151936, "head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 40960}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
PUBLISHED = {
    "Qwen3-1.7B": ("qwen3", (2048, 6144, 28, 16), {"tie_word_embeddings": True}),
    "Qwen3-8B": ("qwen3", (4096, 12288, 36, 32), {"tie_word_embeddings": False}),
    "Qwen3-30B-A3B": ("qwen3_moe", (2048, 6144, 48, 32), {**_EXPERTS, "num_key_value_heads": 4}),
}


def write_config(name, folder):
    family, sizes, more = PUBLISHED[name]
    AutoConfig.for_model(family, **(_QWEN3 | dict(zip(_SIZES, sizes, strict=True)) | more)).save_pretrained(
        folder
    )
    return folder


def h100s(count=1):
    """A card of 80 GB shows torch about 79 GiB."""
    return Machine(512 * GIB, (79 * GIB,) * count)


def in_bfloat16(*flags):
    precisions = ["--trainer.dtype", "bfloat16", "--inference.dtype", "bfloat16"]
    return resolve_settings(["--model-name", "any", *precisions, *map(str, flags)]).config
