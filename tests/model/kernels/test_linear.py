import copy

import pytest
import torch
from torch import nn

from rl.model.kernels.linear import speed_up_linears
from rl.server.engine.forward.layers import PackedLinear

pytestmark = pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="oneDNN's kernels are for x86"
)


@pytest.mark.parametrize("shape", [(256,), (1, 256), (3, 50, 256), (0, 256)])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_fast_layer_gives_torchs_results_and_gradients(shape, is_frozen):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(256, 300, bias=False), nn.ReLU(inplace=True), nn.Linear(300, 256))
    plain[0].requires_grad_(not is_frozen)
    fast, inputs, found = copy.deepcopy(plain), torch.randn(shape), []
    speed_up_linears(fast, but=None)
    assert "forward" in vars(fast[0])
    for model in (plain, fast):
        outputs = model(own := inputs.clone().requires_grad_())
        outputs.square().sum().backward()
        found.append([outputs, own.grad, *(parameter.grad for parameter in model.parameters())])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_a_wide_packed_layer_gives_a_lone_row_the_bits_that_it_has_in_a_crowd():
    layer, rows = PackedLinear(nn.Linear(1536, 576, bias=False)), torch.randn(1, 9, 1536)
    assert torch.equal(layer(rows[:, :1]), layer(rows)[:, :1])
