import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

from rl.model.kernels.tree_attention import BlockwiseMask
from rl.model.tree import build_tree

CPU = torch.device("cpu")


def random_tree(seed, sequences, depth=12):
    generator = random.Random(seed)
    return build_tree(
        [tuple(generator.choices(range(3), k=generator.randint(1, depth))) for _ in range(sequences)]
    )


def attend(tree, mask):
    """The output, and the gradients of query, key and value."""
    generator = torch.Generator().manual_seed(0)
    *inputs, direction = (torch.randn(1, 2, len(tree.depths), 4, generator=generator) for _ in range(4))
    output = scaled_dot_product_attention(
        *(each.requires_grad_() for each in inputs), attn_mask=mask, scale=0.3
    )
    return output, *torch.autograd.grad(output, inputs, direction)


@pytest.mark.parametrize("window", [None, 1, 3])
def test_blocks_of_any_size_match_the_dense_mask(window):
    for seed in range(12):
        tree = random_tree(seed, sequences=8)
        blockwise = BlockwiseMask.of(tree, 1 + 3 * seed, CPU, window)
        torch.testing.assert_close(attend(tree, blockwise), attend(tree, tree.attention_mask(CPU, window)))


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.untyped_storage().nbytes())
        return result


def test_no_tensor_grows_with_the_square_of_the_tree():
    tree = random_tree(0, sequences=300)
    nodes = len(tree.depths)
    mask = BlockwiseMask.of(tree, 32, CPU, None)
    assert mask.untyped_storage().nbytes() == 4
    with LargestTensor() as blockwise:
        attend(tree, mask)
    with LargestTensor() as dense:
        attend(tree, tree.attention_mask(CPU))
    assert blockwise.size <= 32 * nodes < nodes**2 <= dense.size
