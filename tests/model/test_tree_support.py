from rl.model.loading import load_model
from rl.model.scorer import Scorer
from rl.model.tree_support import largest_tree
from tests.support.models import build_model


def test_a_model_that_silently_ignores_positions_gets_plain_rows(tiny_model):
    model = load_model(tiny_model, "cpu")
    assert largest_tree(Scorer.of(model)) == 512
    model.register_forward_pre_hook(
        lambda module, args, kwargs: (args, {**kwargs, "position_ids": None}), with_kwargs=True
    )
    assert largest_tree(Scorer.of(model)) == 0


def test_trees_outgrow_a_sliding_window_and_the_probe_leaves_the_config_as_it_was(tmp_path):
    model = load_model(build_model(tmp_path, "mistral"), "cpu")
    before = model.config.to_json_string()
    assert largest_tree(Scorer.of(model)) == 512
    assert model.config.to_json_string() == before


def test_trees_stay_inside_a_window_that_the_model_does_not_apply(tmp_path):
    model = load_model(build_model(tmp_path, "llama", sliding_window=20), "cpu")
    assert largest_tree(Scorer.of(model)) == 20
