"""Recurrent layers give on a prefix tree what they give on each sequence alone."""

import inspect
import random
from dataclasses import replace
from functools import wraps

import pytest
import torch

from rl.model import recurrent
from rl.model.blocks import checkpoint_activations
from rl.model.kernels import tree_scan
from rl.model.loading import load_model
from rl.model.scorer import Scorer
from rl.model.tree import build_rows, build_tree
from rl.model.tree_support import largest_tree
from rl.trainer.determinism import Determinism
from tests.support.architectures import HYBRIDS, build_hybrid
from tests.support.models import ARCHITECTURES, build_model
from tests.support.samples import gradient_of, make_sample, make_trace, make_trainer, relative_error, train
from tests.trainer.objectives.test_policy_gradient import STILL


def forest(seed):
    """Several roots, and forks that are near to each other, far apart, and inside a convolution's reach."""
    generator, sequences = random.Random(seed), [()]
    for length in (1, 90, 2, 40, 1, 3, 70, 5, 1, 12):
        stem = generator.choice(sequences)
        kept = generator.choice([len(stem), generator.randint(0, len(stem)), min(len(stem), 1)])
        sequences.append(stem[:kept] + tuple(generator.choices(range(256), k=length)))
    return sequences[1:]


def assert_equals_sequences_alone(folder, sequences, layout, limit=1e-4, **options):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, plain = load_model(folder, device), load_model(folder, device)
    scorer = replace(Scorer.of(model), block_nodes=50, **options)
    assert largest_tree(scorer)
    checkpoint_activations(model)
    found = scorer.states(layout)[[node for path in layout.paths for node in path]]
    with recurrent.without_kernels():
        alone = [plain.base_model(torch.tensor([each], device=device))[0][0] for each in sequences]
    weights = torch.randn(found.shape, generator=torch.Generator().manual_seed(0)).to(device)
    for states in (found, torch.cat(alone)):
        (states * weights).sum().backward()
    assert relative_error(found, torch.cat(alone)) < limit
    assert relative_error(gradient_of(model), gradient_of(plain)) < limit


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("seed", "build", "options"),
    [(0, build_tree, {"strand_nodes": 1}), (3, build_tree, {}), (1, build_rows, {"routes_rows": True})],
    ids=["every fork", "far forks", "rows"],
)
@pytest.mark.parametrize("kind", HYBRIDS)
def test_a_layout_has_the_gradient_of_its_sequences_with_layers_computed_again(
    tmp_path, monkeypatch, kind, seed, build, options
):
    monkeypatch.setattr(recurrent, "_suits_kernels", lambda args: False)
    sequences = forest(seed)
    assert_equals_sequences_alone(build_hybrid(tmp_path, kind), sequences, build(sequences), **options)


@pytest.mark.any_device
@pytest.mark.parametrize("kind", ["delta rule", "mamba2"])
def test_the_optional_packages_or_their_stand_ins_carry_states_and_their_gradients(
    tmp_path, monkeypatch, kind
):
    """Where a package is missing, transformers puts a function with its arguments in its place."""
    monkeypatch.setattr(recurrent, "_has_kernels", lambda package, inputs: True)
    monkeypatch.setattr(tree_scan, "scan_in_chunks", None)
    folder, sequences = build_hybrid(tmp_path, kind), forest(3)
    limit = 1e-2 if torch.cuda.is_available() else 1e-4  # The packages multiply in TF32.
    assert_equals_sequences_alone(folder, sequences, build_tree(sequences), limit)


def test_the_optional_packages_are_left_out_of_a_probe_and_of_a_step_that_must_repeat():
    def reference(inputs):
        return "torch"

    function, on_gpu = (
        recurrent._Rerouted(wraps(reference)(lambda inputs: "package"), None),
        torch.ones(1, device="meta"),
    )
    assert (function(on_gpu), function(torch.ones(1))) == ("package", "torch")
    with recurrent.without_kernels():
        assert function(on_gpu) == "torch"
    for is_wanted, used in [(True, "torch"), (False, "package")]:
        with Determinism(torch.device("cpu"), is_wanted=is_wanted).repeatable(0):
            assert function(on_gpu) == used


def test_transformers_own_function_is_found_under_its_wrappers(tmp_path):
    model = load_model(build_hybrid(tmp_path, "convolution"), "cpu")
    assert recurrent.reroute(model) == {recurrent.CONVOLUTION}
    family = inspect.getmodule(model)
    assert family.causal_conv1d_fn._plain.__code__.co_filename == family.__file__


@pytest.mark.parametrize(("kind", "lora"), [("delta rule", {"rank": 2}), ("mamba2", None)])
def test_in_bfloat16_a_tree_is_taken_and_its_gradient_is_close_to_float32s(tmp_path, kind, lora):
    folder, found = build_hybrid(tmp_path, kind, initializer_range=0.05), []
    samples = [
        make_sample(make_trace(range(70), (first, 8, 9)), advantage=first - 1.5) for first in (1, 2, 3)
    ]
    for dtype in ("bfloat16", "float32"):
        trainer = make_trainer(
            folder, dtype=dtype, optim=STILL, lora=lora, loss={"kl_coef": 0.1}, activation_checkpointing=True
        )
        metrics = train(trainer, samples)
        assert metrics["tokens/computed"] == 70 + 3 * 2 and metrics["kl"] < 1e-6
        found.append(gradient_of(trainer.model).float())
    assert 0 < relative_error(*found) < 0.03


def test_a_scan_of_an_unknown_kind_gets_plain_rows_however_little_leaks_through_it(tmp_path):
    layers = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4}
    folder = build_model(tmp_path, "jamba", **ARCHITECTURES["llama"], **layers, initializer_range=1e-3)
    assert largest_tree(Scorer.of(load_model(folder, "cpu"))) == 0
