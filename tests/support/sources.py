"""Tiny models whose files are as their makers publish them: with towers, unused layers, or quantised."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from rl.model.files.source import weight_files
from tests.support.architectures import FAMILIES, build_family
from tests.support.models import ARCHITECTURES, build_model, build_tokenizer

_SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {
    **{"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32},
    **{"patch_size": 2, "num_position_embeddings": 4},
}
MULTIMODAL = {
    "qwen3_5": {"text_config": FAMILIES["qwen3_5"][1], "vision_config": _QWEN_VISION},
    "qwen3_5_moe": {"text_config": FAMILIES["qwen3_5_moe"][1], "vision_config": _QWEN_VISION},
    "gemma3": {
        "text_config": {**ARCHITECTURES["llama"], "head_dim": 8},
        "vision_config": {**_SMALL, "image_size": 8, "patch_size": 2},
        "mm_tokens_per_image": 4,
    },
    "gemma4": {
        "text_config": FAMILIES["gemma4"][1],
        "vision_config": {
            **_SMALL,
            **{"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "position_embedding_size": 8},
        },
        "audio_config": {**_SMALL, "output_proj_dims": 16, "subsampling_conv_channels": [4, 4]},
    },
}
SIDE_FILES = {
    "preprocessor_config.json": '{"do_resize": false}',
    "video_preprocessor_config.json": '{"fps": 2}',
    "LICENSE": "Use it.\n",
}


def tensors_in(folder):
    return {name: each.clone() for file in weight_files(folder) for name, each in load_file(file).items()}


def store(folder, tensors, **settings):
    """Replace a folder's weights, and add to its config."""
    tensors = {name: each.contiguous().clone() for name, each in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return folder


def class_of(folder):
    return getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])


def build_multimodal(folder, model_type, tokenizer=None):
    """In bfloat16, with a processor's files. Qwen3.5 also has a layer that transformers never loads."""
    tokenizer, settings = tokenizer or build_tokenizer(), MULTIMODAL[model_type]
    end = tokenizer.eos_token_id
    text = {"vocab_size": len(tokenizer), "bos_token_id": end, "eos_token_id": end, "pad_token_id": end}
    if model_type == "gemma4":
        text["vocab_size_per_layer_input"] = len(tokenizer)
    config = transformers.AutoConfig.for_model(
        model_type, **{**settings, "text_config": settings["text_config"] | text}
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.AutoModelForImageTextToText.from_config(config).bfloat16().save_pretrained(folder)
        if model_type.startswith("qwen3_5"):
            store(folder, tensors_in(folder) | {"mtp.fc.weight": torch.randn(32, 64).bfloat16()})
    tokenizer.save_pretrained(folder)
    for name, content in SIDE_FILES.items():
        (folder / name).write_text(content)
    return folder


def build_with_next_token_layer(folder):
    """GLM stores it as one more layer than its config counts."""
    build_family(folder, "glm4_moe", num_hidden_layers=3)
    return store(folder, tensors_in(folder), num_hidden_layers=2)


def build_without_prefix(folder):
    """GPT-2's files come from the model without its head."""
    tensors = tensors_in(build_model(folder, "gpt2"))
    return store(folder, {name.removeprefix("transformer."): each for name, each in tensors.items()})


def build_with_tied_copy(folder):
    """The small Qwen3 models store their embedding a second time, as the output layer."""
    tensors = tensors_in(build_model(folder, "qwen3", tie_word_embeddings=True))
    return store(folder, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})


def quantise_fp8(folder, block=8):
    """Each block of a layer's matrices gets a scale of its own. Returns what the files stand for."""
    tensors, meant = tensors_in(folder), {}
    for name, weight in list(tensors.items()):
        meant[name] = weight
        if name.endswith(("proj.weight", "mtp.fc.weight")) and "visual" not in name and weight.dim() == 2:
            codes, meant[name] = (
                torch.empty(weight.shape, dtype=torch.float8_e4m3fn),
                torch.empty(weight.shape),
            )
            scales = torch.empty([-(-size // block) for size in weight.shape])
            for row, column in torch.cartesian_prod(*map(torch.arange, scales.shape)).tolist():
                at = slice(row * block, (row + 1) * block), slice(column * block, (column + 1) * block)
                scales[row, column] = weight[at].float().abs().max() / 448
                codes[at] = (weight[at].float() / scales[row, column]).to(codes.dtype)
                meant[name][at] = codes[at].float() * scales[row, column]
            tensors |= {name: codes, f"{name}_scale_inv": scales}
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [block, block]}
    store(folder, tensors, quantization_config=settings)
    return meant


def build_mxfp4(folder):
    """gpt-oss, with random codes for its experts."""
    tensors = tensors_in(build_family(folder, "gpt_oss", intermediate_size=64))
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        groups = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), generator=generator).byte()
        tensors[f"{name}_scales"] = torch.randint(121, 124, groups, generator=generator).byte()
    return store(folder, tensors, quantization_config={"quant_method": "mxfp4"})
