import json
import shutil
from functools import partial

import pytest
import torch
from transformers import AutoTokenizer

from rl.core.config import ModelConfig
from rl.model.adapter_config import LoraConfig
from rl.model.adapters import Adapter
from rl.model.files.side_files import for_adapter, for_weights, read_side_files, write_side_files
from rl.model.files.source import resolve_model
from rl.model.loading import load_model
from rl.model.original import stored_tensors
from rl.model.weights import load_weights, named_weights, write_weights
from tests.support import sources
from tests.support.architectures import build_family
from tests.support.models import ARCHITECTURES, build_model
from tests.support.sources import class_of, tensors_in

TOKENS = torch.tensor([[5, 9, 3, 40, 7]])
SOURCES = {
    **{name: partial(sources.build_multimodal, model_type=name) for name in sources.MULTIMODAL},
    "glm4_moe": sources.build_with_next_token_layer,
    "nemotron_h": partial(build_family, name="nemotron_h"),
    "gpt2": sources.build_without_prefix,
    "qwen3": sources.build_with_tied_copy,
}
UNTRAINED = ("visual", "vision", "audio", "multi_modal_projector", "mtp.", "layers.2.")


@pytest.mark.parametrize("name", SOURCES)
@torch.no_grad()
def test_a_saved_model_has_its_sources_class_names_and_untrained_tensors(tmp_path, name):
    source, out = SOURCES[name](tmp_path / "source"), tmp_path / "out"
    model = load_model(source, "cpu")
    for tensor in named_weights(model).values():
        tensor.add_(0.01)
    write_weights(model, out)

    before, after = tensors_in(source), tensors_in(out)
    assert after.keys() == before.keys()
    markers = UNTRAINED if name == "glm4_moe" else UNTRAINED[:-1]
    for key, tensor in before.items():
        is_untrained = any(marker in key for marker in markers)
        expected = tensor if is_untrained else tensor.float() + 0.01
        torch.testing.assert_close(after[key], expected, rtol=0, atol=0, msg=key)
    opened, report = class_of(source).from_pretrained(out, output_loading_info=True)
    assert class_of(out) is class_of(source) and not report["missing_keys"]
    torch.testing.assert_close(opened(TOKENS, use_cache=False).logits, model(TOKENS, use_cache=False).logits)
    for file in source.iterdir():
        if file.name not in ("config.json", "model.safetensors"):
            assert (out / file.name).read_bytes() == file.read_bytes()

    resumed = load_model(source, "cpu")
    load_weights(resumed, out)
    torch.testing.assert_close(named_weights(resumed), named_weights(model), rtol=0, atol=0)


def test_a_config_changes_only_in_its_precision_and_quantisation():
    kept = {"rope_theta": 100000, "transformers_version": "4.42.3", "vision_config": {"dtype": "bfloat16"}}
    config = {**kept, "torch_dtype": "bfloat16", "text_config": {"dtype": "bfloat16"}}
    files = {"config.json": json.dumps(config).encode()}
    assert for_weights(files, "bfloat16") == files
    files = {"config.json": json.dumps(config | {"quantization_config": {}}).encode()}
    saved = json.loads(for_weights(files, "float32")["config.json"])
    assert saved == {**kept, "torch_dtype": "float32", "text_config": {"dtype": "float32"}}


@pytest.mark.parametrize(
    ("given", "saved"),
    [
        ({"eos_token_id": 9, "top_k": 20}, {"eos_token_id": [9, 3, 257], "top_k": 20}),
        ({"eos_token_id": [257, 9, 3]}, {"eos_token_id": [257, 9, 3]}),
        (None, {"eos_token_id": [257, 3, 9], "pad_token_id": 257}),
    ],
)
def test_the_generation_config_lists_every_end_token(tiny_model, tmp_path, given, saved):
    file = shutil.copytree(tiny_model, tmp_path / "model") / "generation_config.json"
    file.write_text(json.dumps(given)) if given else file.unlink()
    assert json.loads(read_side_files(file.parent, {3, 9, 257})[file.name]).items() >= saved.items()


def test_stale_private_and_foreign_files_stay_behind(tiny_model, tmp_path, caplog):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    for name in (
        "pytorch_model.bin",
        "trainer_state.json",
        "README.md",
        ".env",
        "train.jsonl",
        "modeling.py",
    ):
        (folder / name).write_text("{}")
    (tmp_path / "private").write_text("a key")
    (folder / "processor_config.json").symlink_to(tmp_path / "private")
    assert read_side_files(folder).keys() - read_side_files(tiny_model).keys() == {"modeling.py"}
    assert "processor_config.json is a link" in caplog.text

    (links := tmp_path / "links").mkdir()
    (snapshot := tmp_path / "hub/models--team--tiny/snapshots/commit").mkdir(parents=True)
    (folder / "processor_config.json").unlink()
    for number, file in enumerate(folder.iterdir()):
        (links / file.name).symlink_to(file)
        # The hub's cache spreads the files that repositories share over many folders.
        (blobs := tmp_path / f"hub/blobs/{number:02}").mkdir(parents=True)
        (snapshot / file.name).symlink_to(shutil.copy(file, blobs / "hash"))
    assert read_side_files(links) == read_side_files(snapshot) == read_side_files(folder)


def test_a_tokenizer_whose_class_follows_from_the_config_loads_the_same_beside_an_adapter(tmp_path):
    source = sources.build_without_prefix(tmp_path / "source")
    (source / "tokenizer_config.json").unlink()
    tokenizer = AutoTokenizer.from_pretrained(source)
    write_side_files(for_adapter(read_side_files(source), type(tokenizer).__name__), tmp_path / "adapter")
    opened = AutoTokenizer.from_pretrained(tmp_path / "adapter")
    assert (type(opened), opened.eos_token) == (type(tokenizer), "<|endoftext|>")


@torch.no_grad()
def test_an_adapter_is_merged_into_layers_that_the_files_join(tmp_path):
    settings = ARCHITECTURES["qwen3"] | {"num_hidden_layers": 1, "H_cycles": 1, "L_cycles": 1}
    source = build_model(tmp_path / "source", "hrm_text", **settings)
    adapter = Adapter(
        LoraConfig(rank=2), resolve_model(ModelConfig(name=str(source))), torch.device("cpu"), 0
    )
    for parameter in filter(lambda each: each.requires_grad, adapter.model.parameters()):
        parameter.add_(0.1)
    adapter.snapshot()(tmp_path / "adapter")
    merged = {name: each.read() for name, each in stored_tensors(tmp_path / "adapter").items()}
    assert merged.keys() == tensors_in(source).keys() and any("gqkv" in name for name in merged)
    expected = adapter.model(TOKENS, use_cache=False).logits
    torch.testing.assert_close(
        load_model(sources.store(source, merged), "cpu")(TOKENS, use_cache=False).logits, expected
    )
