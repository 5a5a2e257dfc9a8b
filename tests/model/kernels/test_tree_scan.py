"""Recurrent layers give on a prefix tree what they give on each sequence alone."""

import random
from dataclasses import replace

import pytest
import torch

from rl.model.blocks import checkpoint_activations
from rl.model.loading import load_model
from rl.model.scorer import Scorer
from rl.model.tree import build_tree
from rl.model.tree_support import largest_tree
from tests.support.architectures import build_hybrid
from tests.support.models import ARCHITECTURES, build_model
from tests.support.samples import gradient_of, relative_error


def forest(seed):
    """Several roots, and forks that are near to each other, far apart, and inside a convolution's reach."""
    generator, sequences = random.Random(seed), [()]
    for length in (1, 90, 2, 40, 1, 3, 70, 5, 1, 12):
        stem = generator.choice(sequences)
        kept = generator.choice([len(stem), generator.randint(0, len(stem)), min(len(stem), 1)])
        sequences.append(stem[:kept] + tuple(generator.choices(range(256), k=length)))
    return sequences[1:]


@pytest.mark.any_device
@pytest.mark.parametrize(("seed", "strand_nodes"), [(0, 1), (3, 32)])
@pytest.mark.parametrize("name", ["delta rule", "mamba2", "convolution"])
def test_a_deep_tree_has_the_gradient_of_its_sequences_with_layers_computed_again(
    tmp_path, name, seed, strand_nodes
):
    folder, sequences = build_hybrid(tmp_path, name), forest(seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, plain, tree = load_model(folder, device), load_model(folder, device), build_tree(sequences)
    scorer = replace(Scorer.of(model), strand_nodes=strand_nodes, block_nodes=50)
    assert largest_tree(scorer) > len(tree.depths)
    checkpoint_activations(model)
    found = scorer.states(tree)[[node for path in tree.paths for node in path]]
    expected = torch.cat([plain.base_model(torch.tensor([each], device=device))[0][0] for each in sequences])
    weights = torch.randn(found.shape, generator=torch.Generator().manual_seed(0)).to(device)
    for states in (found, expected):
        (states * weights).sum().backward()
    limit = 1e-4 if device == "cpu" else 1e-2  # The optional GPU kernels multiply in TF32.
    assert relative_error(found, expected) < limit
    assert relative_error(gradient_of(model), gradient_of(plain)) < limit


def test_a_scan_of_an_unknown_kind_gets_plain_rows_however_little_leaks_through_it(tmp_path):
    layers = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4}
    folder = build_model(tmp_path, "jamba", **ARCHITECTURES["llama"], **layers, initializer_range=1e-3)
    assert largest_tree(Scorer.of(load_model(folder, "cpu"))) == 0
