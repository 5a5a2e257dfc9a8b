"""Each kernel against plain torch in float64, and against itself in another batch."""

import random

import pytest
import torch
from torch import nn
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo.modeling_olmo import OlmoLayerNorm

from rl.server.engine.cuda.attention import PagedPass, PagedStore
from rl.server.engine.cuda.layers import multiply, use_kernels
from rl.server.engine.cuda.layout import PassLayout, pack
from rl.server.engine.forward.prefixes import PrefixTree

pytestmark = pytest.mark.any_device

both_precisions = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture
def randn(device):
    generator = torch.Generator().manual_seed(0)
    return lambda dtype, *shape: torch.randn(shape, generator=generator).to(device, dtype)


def assert_near(found, expected, roundings=1):
    """A rounding to bfloat16 moves a number by up to 2**-8 of itself."""
    error = 2e-5 if found.dtype == torch.float32 else roundings * 2**-8
    torch.testing.assert_close(found.double(), expected.double(), rtol=error, atol=error)


@both_precisions
def test_a_product_is_right_and_the_same_for_any_number_of_rows(randn, dtype):
    inputs, weight, bias = randn(dtype, 260, 72), randn(dtype, 70, 72), randn(dtype, 70)
    together = multiply(inputs, weight, bias, None, None)
    assert_near(together, inputs.double() @ weight.double().T + bias)
    for count in (1, 17, 67):
        assert torch.equal(multiply(inputs[-count:].clone(), weight, bias, None, None), together[-count:])


def test_a_small_adapter_is_added_before_the_product_is_rounded(randn):
    shapes = [(40, 72), (70, 72), (40, 4), (70, 4)]
    inputs, weight, low_inputs, low_weight = (randn(torch.bfloat16, *shape) for shape in shapes)
    low_weight *= 1e-3
    exact = inputs.double() @ weight.double().T + low_inputs.double() @ low_weight.double().T
    assert_near(multiply(inputs, weight, None, (low_inputs, low_weight), torch.float32), exact)
    found = multiply(inputs, weight, None, (low_inputs, low_weight), None)
    assert (found != exact.bfloat16()).float().mean() < 0.002
    assert (found != multiply(inputs, weight, None, None, None)).float().mean() > 0.05


@both_precisions
@pytest.mark.parametrize("kind", [LlamaRMSNorm, Gemma2RMSNorm, nn.LayerNorm, CohereLayerNorm, OlmoLayerNorm])
@torch.no_grad()
def test_each_familys_norm_is_right_and_the_same_for_any_number_of_rows(randn, device, kind, dtype):
    norm, states = kind(72).to(device), randn(dtype, 40, 72) + 1
    states[::2] *= 1e-3
    for parameter in norm.parameters():
        parameter.copy_(randn(dtype, 72))
    expected = norm(states.float())
    use_kernels(norm.to(dtype))
    assert norm.forward.func.__name__ == "_normalize"
    assert_near(norm(states), expected)
    assert torch.equal(norm(states[-3:].clone()), norm(states)[-3:])


@torch.no_grad()
def test_a_norm_of_another_kind_keeps_its_own_formula(randn, device):
    class SumNorm(LlamaRMSNorm):
        def forward(self, states):
            return self.weight * states / states.abs().sum(-1, keepdim=True)

    norm, states = SumNorm(72).to(device), randn(torch.float32, 5, 72)
    expected = norm(states)
    use_kernels(norm)
    assert_near(norm(states), expected)


class DirtyStore(PagedStore):
    def _allocate(self, key, value):
        layer = super()._allocate(key, value)
        layer.keys.fill_(torch.nan), layer.values.fill_(torch.nan)
        return layer


def attend_in_passes(passes, states, **options):
    """Each pass is a list of sequences. Returns the output after each prefix; `states` are by token."""
    tree, store, outputs = PrefixTree(40), DirtyStore(40), {}
    for sequences in passes:
        new = {}
        for sequence in sequences:
            node = tree.root
            for end, token in enumerate(sequence, 1):
                if token not in node.children:
                    tree.hold(node)
                    new[sequence[:end]] = tree.grow(node, token)
                node = node.children[token]
        rows = len(new) // 16 * 16 + 16
        buffer = pack(list(new.values()), tree.take_forks(), [], rows).to(states[0].device)
        layout = PassLayout.over(buffer, rows)
        found = PagedPass(store, layout).attend(*(each[layout.tokens] for each in states), **options)
        assert not found[len(new) :].any()
        outputs.update(zip(new, found, strict=False))
    return outputs


def attend_plainly(sequence, states, window, scale, cap, sinks):
    query, key, value = (each[list(sequence)].double() for each in states)
    key, value = (
        each[-(window or 0) :].repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value)
    )
    scores = torch.einsum("hf,thf->ht", query[-1], key) * scale
    if cap:
        scores = cap * torch.tanh(scores / cap)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None]], dim=1)
    return torch.einsum("ht,thf->hf", scores.softmax(1)[:, : len(value)], value)


# Heads, key heads, the features of keys and of values, the window, the cap, and whether there are sinks.
ATTENTIONS = {
    "grouped": (4, 2, 16, 16, None, None, False),
    "odd sizes": (3, 1, 24, 40, None, None, False),
    "small window": (1, 1, 8, 8, 5, None, False),
    "cap": (2, 1, 8, 8, 70, 1.5, False),
    "wide heads": (2, 1, 160, 160, 50, None, False),
    "sinks": (4, 1, 8, 8, 9, None, True),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, torch.bfloat16) for name in ATTENTIONS), ("odd sizes", torch.float32), ("cap", torch.float32)],
    ids=str,
)
def test_attention_is_right_and_the_same_in_a_prompt_or_token_by_token(randn, name, dtype):
    heads, key_heads, width, value_width, window, cap, has_sinks = ATTENTIONS[name]
    shapes = [(heads, width), (key_heads, width), (key_heads, value_width)]
    states = [randn(dtype, 150, *shape) for shape in shapes]
    sinks = randn(dtype, heads) if has_sinks else None
    options = {"window": window, "scale": width**-0.5, "cap": cap, "sinks": sinks}
    long = tuple(range(134))
    branch, twig = (*long[:66], 140, 141), (*long[:66], 140, 142, 143)
    at_once = attend_in_passes([[long, branch, twig]], states, **options)
    for prefix, output in at_once.items():
        assert_near(output, attend_plainly(prefix, states, **options), roundings=2)
    passes = [[long[:63]], [long[:65]], [twig, long[:67]], [long[:131], branch], [long[:132]], [long]]
    for prefix, output in attend_in_passes(passes, states, **options).items():
        assert torch.equal(output, at_once[prefix])


@pytest.mark.parametrize("seed", range(3))
def test_forks_of_forks_see_their_own_keys(randn, seed):
    generator = random.Random(seed)
    states = [randn(torch.float32, 2, 1, 8) for _ in range(3)]
    sequences = sorted({tuple(generator.choices(range(2), k=6)) for _ in range(12)})
    generator.shuffle(sequences)
    options = {"window": None, "scale": 1.0, "cap": None, "sinks": None}
    passes = [[each[:3] for each in sequences[:2]], sequences[:5], sequences[5:]]
    for prefix, output in attend_in_passes(passes, states, **options).items():
        assert_near(output, attend_plainly(prefix, states, **options))
