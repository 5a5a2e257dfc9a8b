"""The layer that Llama, Qwen and Mistral share, in half the calls, which on a CPU cost much of a pass."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama import modeling_llama as llama
from transformers.models.mistral.modeling_mistral import MistralAttention
from transformers.models.qwen2.modeling_qwen2 import Qwen2Attention
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention

from ....model.kernels.fused import computes_as, is_swiglu
from .attention import current_pass
from .layers import PackedLinear

_ATTENTIONS = (llama.LlamaAttention, MistralAttention, Qwen2Attention, Qwen3Attention)


def fuse_decoder_layers(model: nn.Module) -> None:
    """For a model in bfloat16 whose linear layers are packed. Any other layer stays as it is."""
    turns = _Turns()
    for layer in model.modules():
        if computes_as(layer, llama.LlamaDecoderLayer) and _is_known(layer):
            vars(layer)["forward"] = partial(_FusedLayer(layer, turns), layer.forward)


def _is_known(layer: Any) -> bool:
    family = sys.modules[type(layer.self_attn).__module__]
    norms = [each for each in layer.modules() if type(each).__name__.endswith("Norm")]
    return (
        any(computes_as(layer.self_attn, known) for known in _ATTENTIONS)
        and _turns_as_llama(family.apply_rotary_pos_emb)
        and all(computes_as(norm, llama.LlamaRMSNorm) for norm in norms)
        and all(type(each) is PackedLinear for name, each in layer.named_modules() if name.endswith("_proj"))
    )


def _turns_as_llama(apply: Any) -> bool:
    generator = torch.Generator().manual_seed(0)
    states, (cos, sin) = (
        torch.randn(1, 1, 2, 8, generator=generator),
        torch.randn(2, 1, 2, 8, generator=generator),
    )
    first, second = states.chunk(2, dim=-1)
    return torch.allclose(
        apply(states, states, cos, sin)[0], states * cos + torch.cat([-second, first], -1) * sin
    )


class _Turns:
    """The rotary embedding of a pass, made once for all its layers."""

    _source: Tensor | None = None

    def of(self, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        if cos is not self._source:
            first, second = sin[0, :, None].chunk(2, dim=-1)
            self._source, self._turns = cos, (cos[0, :, None], torch.cat([-first, second], dim=-1))
        return self._turns


class _FusedLayer:
    def __init__(self, layer: Any, turns: _Turns) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._turns, self._size, self._scale = turns, attention.head_dim, attention.scaling
        self._linears = [getattr(attention, f"{name}_proj") for name in "qkvo"]
        self._linears += [mlp.gate_proj, mlp.up_proj, mlp.down_proj] if is_swiglu(mlp) else []
        self._mlp = mlp
        self._norms = [_Norm(layer.input_layernorm), _Norm(layer.post_attention_layernorm)]
        has_head_norms = computes_as(attention, Qwen3Attention)
        self._head_norms = [_Norm(attention.q_norm), _Norm(attention.k_norm)] if has_head_norms else []

    def __call__(self, stock: Any, states: Tensor, **options: Any) -> Tensor:
        if any(linear.is_adapted for linear in self._linears):
            return stock(states, **options)  # type: ignore[no-any-return]
        to_query, to_key, to_value, to_output, *of_mlp = self._linears
        cos, sin = self._turns.of(*options["position_embeddings"])
        rows, size = states[0], self._size
        normal, shape = self._norms[0](rows), (len(rows), -1, size)
        query, key = to_query.fused(normal).view(shape), to_key.fused(normal).view(shape)
        if self._head_norms:
            query, key = self._head_norms[0](query), self._head_norms[1](key)
        query, key = ((each * cos).addcmul_(each.roll(size // 2, -1), sin) for each in (query, key))
        value, window = to_value.fused(normal).view(shape), options["attention_mask"].window
        attended = current_pass.get().attend(query, key, value, window, self._scale, None)
        rows = to_output.fused(attended.flatten(1), "add", rows)
        normal = self._norms[1](rows)
        if not of_mlp:  # Such as experts.
            mixed: Tensor = self._mlp(normal[None]) + rows
            return mixed
        to_gate, to_up, to_down = of_mlp
        gated = to_up.fused(normal, "mul", to_gate.fused(normal, "swish"))
        output: Tensor = to_down.fused(gated, "add", rows)
        return output[None]


class _Norm:
    def __init__(self, norm: Any) -> None:
        self._weight, self._width = norm.weight, len(norm.weight)
        self._epsilon = torch.tensor(norm.variance_epsilon)

    def __call__(self, states: Tensor) -> Tensor:
        wide = states.float()
        squares = (wide * wide).sum(-1, keepdim=True)
        scales = torch.add(self._epsilon, squares, alpha=1 / self._width).rsqrt_()
        return wide.mul_(scales).bfloat16().mul_(self._weight)
