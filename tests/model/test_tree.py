import random

import pytest
import torch

from rl.model.tree import build_tree


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("seed", range(10))
def test_a_tree_holds_each_prefix_once_and_a_node_sees_only_its_own_past(seed, window):
    generator = random.Random(seed)
    sequences = [tuple(generator.choices(range(2), k=generator.randint(1, 7))) for _ in range(12)]
    tree = build_tree(sequences)
    prefixes = {tokens[: depth + 1] for tokens in sequences for depth in range(len(tokens))}
    assert tree.input_ids.shape == (1, len(prefixes))
    visible = tree.attention_mask(torch.device("cpu"), window)[0, 0] == 0
    for tokens, path in zip(sequences, tree.paths, strict=True):
        for depth, node in enumerate(path):
            assert tree.depths[node] == depth
            assert tuple(tree.input_ids[0, visible[node]].tolist()) == tokens[: depth + 1][-(window or 7) :]
