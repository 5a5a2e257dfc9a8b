"""Recurrent layers through the whole GPU path."""

from types import SimpleNamespace

import pytest
import torch

from rl.model.loading import load_model
from rl.model.recurrent import Convolution, Scan, Terms
from rl.server.engine.cuda import model as graph_model
from rl.server.engine.cuda import recurrent
from rl.server.engine.cuda.layout import PassLayout, pack
from rl.server.engine.forward.attention import BlockStore
from rl.server.engine.forward.prefixes import Block, Node
from rl.server.engine.forward.recurrent import StatePass
from rl.server.engine.forward.states import ZERO_SLOT, Strand
from rl.server.engine.generation import SequenceRequest
from tests.server.engine.cuda.test_model import ORDERS, SMALL, has_kernels
from tests.server.engine.test_engine import (
    assert_matches_forward_pass,
    prompt,
    sample,
    sample_cold_and_alone,
    start,
)
from tests.support.architectures import build_hybrid

pytestmark = [pytest.mark.any_device, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.mark.parametrize("is_delta", [True, False])
def test_the_kernels_agree_with_torch_on_ragged_sizes_with_forks_and_states_in_place(
    device, monkeypatch, is_delta
):
    monkeypatch.setattr(recurrent, "_STATE_TILE", 32)
    monkeypatch.setattr(recurrent, "_CHANNELS", 16)
    generator = torch.Generator().manual_seed(0)

    def numbers(*shape):
        return torch.randn(shape, generator=generator).to(device)

    weight, bias, stores = numbers(21, 3), numbers(21), [BlockStore(0, 4), BlockStore(0, 4)]
    for strands in (
        [Strand(0, 5, ZERO_SLOT, {0: 1, 4: 2})],
        [Strand(0, 1, 1, {0: 3}), Strand(1, 2, 2, {1: 2}), Strand(3, 2, 1)],
        [Strand(0, 3, 3), Strand(3, 2, 2)],
    ):
        query, key = numbers(1, 5, 4, 6).split(2, dim=2)
        terms = Terms(query, key, numbers(1, 5, 4, 7), -numbers(1, 5, 4).abs(), numbers(1, 5, 4).sigmoid())
        convolution, scan = (
            Convolution(numbers(5, 30)[:, :21], weight, bias, True, None),
            Scan(terms, is_delta),
        )
        layout = PassLayout.over(pack([], [], [], 16, strands).to(device), 16)
        found, expected = recurrent.KernelRoute(stores[0], layout), StatePass(stores[1], strands, device)
        torch.testing.assert_close(found.convolve(convolution), expected.convolve(convolution))
        torch.testing.assert_close(found.scan(scan), expected.scan(scan))


@pytest.mark.parametrize("kind", ["delta rule", "mamba2"])
@torch.no_grad()
def test_a_gated_norm_is_one_kernel_that_computes_what_the_familys_class_does(tmp_path, device, kind):
    model = load_model(build_hybrid(tmp_path, kind), device)
    [norm] = [each for each in model.modules() if type(each).__name__.endswith("NormGated")]
    numbers = torch.randn(1, 5, 3 * len(norm.weight), generator=torch.Generator().manual_seed(0))
    states, gate, _ = numbers.to(device).chunk(3, dim=-1)
    expected = norm(states, gate)
    recurrent.fuse_gated_norms(model)
    assert "forward" in vars(norm)
    torch.testing.assert_close(norm(states, gate), expected)


@torch.inference_mode()
def test_the_pass_that_a_capture_runs_twice_saves_no_state(tmp_path, device, monkeypatch):
    model = graph_model.GraphModel(load_model(build_hybrid(tmp_path, "convolution"), device), 16)
    store, saves = model.new_store(1, 2), []

    def run(rows, work, is_trial):
        saves.append(PassLayout.over(store.inputs, rows).targets.max().item())

    monkeypatch.setattr(graph_model, "Graphs", lambda: SimpleNamespace(run=run))
    for _ in range(2):
        model.run(store, [Node(1, 0, Block((0,)))], [], [0], [Strand(0, 1, 1, {0: 1})])
    assert saves == [-1, 1, 1]


def test_a_hybrid_is_right_and_the_same_alone_or_crowded(tmp_path):
    path = build_hybrid(tmp_path, "delta rule", linear_num_key_heads=1, linear_num_value_heads=1)
    orders = [*ORDERS, SequenceRequest(prompt(9), 2, 2)]
    with start(path, **SMALL) as engine:
        assert has_kernels(engine)
        crowded = sample(engine, orders)
        assert_matches_forward_pass(path, orders, crowded)
        assert sample_cold_and_alone(engine, path, orders[:1]) == crowded[:1]
