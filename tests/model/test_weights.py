import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from rl.core.errors import UserError
from rl.model.loading import load_model
from rl.model.weights import load_weights, named_weights, write_weights
from tests.support.models import ARCHITECTURES, build_model


def same(first, second):
    others = named_weights(second)
    return all(torch.equal(tensor, others[name]) for name, tensor in named_weights(first).items())


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mixtral"])
def test_written_weights_load_in_place_and_with_transformers(tmp_path, architecture):
    settings = ARCHITECTURES["llama"] if architecture == "mixtral" else {}
    paths = [build_model(tmp_path / str(seed), architecture, seed, **settings) for seed in (0, 1)]
    trained, served = (load_model(path, "cpu") for path in paths)
    assert not same(trained, served)
    write_weights(trained, tmp_path / "out")
    load_weights(served, tmp_path / "out")
    assert same(trained, served)
    assert same(trained, AutoModelForCausalLM.from_pretrained(tmp_path / "out"))
    assert (
        load_file(tmp_path / "out/model.safetensors").keys()
        == load_file(paths[0] / "model.safetensors").keys()
    )


def test_a_sharded_half_precision_folder_loads_in_full_precision(tiny_model, tmp_path):
    half = load_model(tiny_model, "cpu").bfloat16()
    half.save_pretrained(tmp_path, max_shard_size="20KB")
    model = load_model(tiny_model, "cpu")
    load_weights(model, tmp_path)
    assert same(model, half.float())
    assert load_model(tmp_path, "cpu").dtype == torch.float32


def test_a_written_model_is_written_again_with_the_same_bytes(tiny_model, tmp_path):
    write_weights(load_model(tiny_model, "cpu"), tmp_path / "first")
    write_weights(load_model(tmp_path / "first", "cpu"), tmp_path / "second")
    first, second = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()} for name in ("first", "second")
    )
    assert first == second
    assert first.keys() == {file.name for file in tiny_model.iterdir()}


def test_a_loaded_model_does_not_change_with_its_file(tiny_model, tmp_path):
    file = shutil.copytree(tiny_model, tmp_path / "model") / "model.safetensors"
    model = load_model(file.parent, "cpu")
    with file.open("r+b") as stream:
        stream.write(bytes(file.stat().st_size))
    assert same(model, load_model(tiny_model, "cpu"))


def test_missing_weights_are_never_made_up(tiny_model, tmp_path):
    folder = build_model(tmp_path, seed=1)
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    del weights["model.norm.weight"]
    save_file(weights, folder / "model.safetensors")
    model = load_model(tiny_model, "cpu")
    with pytest.raises(UserError, match=r"such as model\.norm\.weight"):
        load_weights(model, folder)
    assert same(model, load_model(tiny_model, "cpu"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"intermediate_size": 48}, r"is not what its config\.json says"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "custom code"),
    ],
)
def test_a_config_that_does_not_fit_or_needs_its_own_code_is_refused(tiny_model, tmp_path, change, message):
    file = shutil.copytree(tiny_model, tmp_path / "model") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(UserError, match=message):
        load_model(file.parent, "cpu")
