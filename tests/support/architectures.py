"""Today's model families as tiny models of their real architectures, with each kind of layer once."""

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import ARCHITECTURES, build_model

# Large weights make attention and routing sharp, so that a wrong key or expert shows.
_BASE = {**ARCHITECTURES["llama"], "tie_word_embeddings": False, "initializer_range": 0.2}
_HEADS = {**_BASE, "head_dim": 8}
_WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
_GROUPED_ROUTING = {**_EXPERTS, "n_routed_experts": 8, "n_group": 2, "routed_scaling_factor": 1.5}
_GEMMA = {
    **_HEADS,
    **_WINDOWS,
    "global_head_dim": 16,
    "tie_word_embeddings": True,
    "final_logit_softcapping": 8.0,
}
_DELTA_NET = {
    **_BASE,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}

# Name: the model type, and its settings.
FAMILIES = {
    "qwen3": ("qwen3", _HEADS),
    "olmo3": ("olmo3", {**_BASE, **_WINDOWS}),
    "gemma4": (
        "gemma4_text",
        {
            **_GEMMA,
            "num_hidden_layers": 4,
            "layer_types": 2 * _WINDOWS["layer_types"],
            "num_kv_shared_layers": 2,
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": 258,
        },
    ),
    "gemma4_moe": (
        "gemma4_text",
        {
            **_GEMMA,
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 24,
        },
    ),
    "qwen3_moe": ("qwen3_moe", {**_HEADS, **_EXPERTS, "num_experts": 6, "norm_topk_prob": True}),
    "gpt_oss": (
        "gpt_oss",
        {
            **_HEADS,
            **_WINDOWS,
            "intermediate_size": 24,
            "num_local_experts": 6,
            "num_experts_per_tok": 3,
            "swiglu_limit": 2.0,
            "max_position_embeddings": 131072,
        },
    ),
    "glm4_moe": ("glm4_moe", {**_HEADS, **_GROUPED_ROUTING, "use_qk_norm": True}),
    "qwen3_5": ("qwen3_5_text", _DELTA_NET),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        {**_DELTA_NET, **_EXPERTS, "num_experts": 6, "shared_expert_intermediate_size": 24},
    ),
    "nemotron_h": (
        "nemotron_h",
        {
            **_HEADS,
            **_GROUPED_ROUTING,
            "num_hidden_layers": 4,
            "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
            "moe_shared_expert_intermediate_size": 24,
            "mamba_num_heads": 4,
            "mamba_head_dim": 16,
            "ssm_state_size": 8,
            "n_groups": 2,
            "chunk_size": 16,
        },
    ),
    "lfm2": ("lfm2", {**_BASE, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
}


def build_family(folder, name, seed=0, **overrides):
    """Write a model folder, and return its path."""
    model_type, settings = FAMILIES[name]
    build_model(folder, model_type, seed, **{**settings, **overrides})
    # Biases, scales and the routers' state start as zeros or ones, which would hide that one is lost.
    file, generator = folder / "model.safetensors", torch.Generator().manual_seed(seed)
    tensors = {key: tensor.clone() for key, tensor in sorted(load_file(file).items())}
    for tensor in tensors.values():
        if tensor.is_floating_point() and tensor.min() == tensor.max():
            tensor += 0.1 * torch.randn(tensor.shape, generator=generator)
    save_file(tensors, file, metadata={"format": "pt"})
    return folder


# The kinds of recurrent layer: a family that has it, and what to change so that it has no experts.
HYBRIDS = {
    "delta rule": ("qwen3_5", {}),
    "mamba2": (
        "nemotron_h",
        {"num_hidden_layers": 2, "layers_block_type": ["linear_attention", "full_attention"]},
    ),
    "convolution": ("lfm2", {"conv_bias": True}),
}


def build_hybrid(folder, kind, **overrides):
    family, settings = HYBRIDS[kind]
    return build_family(folder, family, **settings, **overrides)
