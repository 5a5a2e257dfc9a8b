import importlib

import pytest
import torch

from rl.server.engine.cuda.rotary import _find_repeats, turn

pytestmark = pytest.mark.any_device


def stock(family):
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}").apply_rotary_pos_emb


@pytest.mark.parametrize(("family", "table"), [("llama", 24), ("gpt_oss", 12), ("glm4_moe", 8)])
def test_the_kernel_turns_as_the_familys_own_function_does(device, family, table):
    generator = torch.Generator().manual_seed(0)
    states = torch.randn(1, 30, 3, 24, generator=generator).to(device).transpose(1, 2)
    cos, sin = torch.randn(2, 1, table, 30, generator=generator).to(device).mT
    found = turn(states, cos, sin, _find_repeats(stock(family)))
    torch.testing.assert_close(found, stock(family)(states, states, cos, sin)[0])


@pytest.mark.parametrize("family", ["cohere", "glm", "gemma4"])
def test_a_function_of_another_kind_is_left_alone(family):
    assert _find_repeats(stock(family)) is None
