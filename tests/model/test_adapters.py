import json
import shutil
import sys

import httpx
import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from rl.core.config import ModelConfig
from rl.core.errors import UserError
from rl.model.adapter_config import LoraConfig
from rl.model.adapters import Adapter
from rl.model.files.side_files import for_adapter, read_side_files, write_side_files
from rl.model.files.source import resolve_model
from rl.model.kernels.logprobs import Targets
from rl.model.loading import load_model
from rl.model.scorer import Scorer
from rl.model.tokenizer import ChatTokenizer, load_tokenizer
from rl.model.tree import build_rows, build_tree
from rl.model.tree_support import largest_tree
from rl.model.weights import named_weights, write_weights
from tests.support.architectures import FAMILIES, build_family
from tests.support.models import build_model
from tests.support.server import running_server

TOKENS = (5, 9, 33, 7, 100, 42)


def source_at(folder):
    return resolve_model(ModelConfig(name=str(folder)))


def adapter_on(folder, seed=0, **config):
    return Adapter(LoraConfig(**{"rank": 4, **config}), source_at(folder), torch.device("cpu"), seed)


def trainable(adapter):
    return [parameter for parameter in adapter.model.parameters() if parameter.requires_grad]


def moved(adapter, seed=1):
    generator = torch.Generator().manual_seed(seed)
    for parameter in trainable(adapter):
        parameter.detach().add_(0.05 * torch.randn(parameter.shape, generator=generator))
    return adapter


def saved(adapter, folder):
    adapter.snapshot()(folder)
    return folder


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@torch.no_grad()
def logits(model):
    return model(input_ids=torch.tensor([TOKENS]), use_cache=False).logits


@pytest.fixture(scope="module", params=["llama", "gpt2", "mamba"])
def base(request, tmp_path_factory):
    return build_model(tmp_path_factory.mktemp(request.param), request.param)


def test_a_new_adapter_changes_nothing_and_only_it_is_trained(base):
    adapter = adapter_on(base)
    assert torch.equal(logits(adapter.model), logits(load_model(base, "cpu")))
    names = [name for name, parameter in adapter.model.named_parameters() if parameter.requires_grad]
    assert names and all(".lora_" in name for name in names)


def test_the_seed_alone_decides_the_folders_bytes(tiny_model, tmp_path):
    before = torch.get_rng_state()
    first = files(saved(adapter_on(tiny_model), tmp_path / "a"))
    assert torch.equal(before, torch.get_rng_state())
    torch.rand(3)
    assert files(saved(adapter_on(tiny_model), tmp_path / "b")) == first
    assert files(saved(adapter_on(tiny_model, seed=1), tmp_path / "c")) != first


def test_peft_transformers_and_the_merge_all_compute_what_was_trained(base, tmp_path):
    adapter = moved(adapter_on(base))
    folder, expected = saved(adapter, tmp_path), logits(adapter.model)
    assert not torch.allclose(expected, logits(load_model(base, "cpu")), atol=1e-3)
    for model in (
        peft.PeftModel.from_pretrained(load_model(base, "cpu"), folder),
        AutoModelForCausalLM.from_pretrained(folder),
        load_model(folder, "cpu"),
    ):
        torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=0)


def test_gradients_through_trees_and_the_logits_head_match_autograds(base):
    adapter = moved(adapter_on(base))
    scorer = Scorer.of(adapter.model)
    takes_trees = largest_tree(scorer) > 0
    assert takes_trees == (adapter.model.config.model_type != "mamba")
    layout = (build_tree if takes_trees else build_rows)([TOKENS[:-1], (*TOKENS[:2], 77)])
    count, following = len(TOKENS) - 1, torch.tensor(TOKENS[1:])
    targets = Targets(torch.ones(count), torch.arange(count), following)
    scorer.head.score(scorer.states(layout)[list(layout.paths[0])], targets).logprobs.sum().backward()

    plain = adapter.model(input_ids=torch.tensor([TOKENS[:-1]]), use_cache=False).logits[0]
    total = plain.log_softmax(-1)[range(count), following].sum()
    for parameter, expected in zip(
        trainable(adapter), torch.autograd.grad(total, trainable(adapter)), strict=True
    ):
        torch.testing.assert_close(parameter.grad, expected, atol=1e-4, rtol=1e-3)
    assert all(p.grad is None for p in adapter.model.parameters() if not p.requires_grad)


def test_a_snapshot_restores_the_adapter_as_it_was_when_taken(tiny_model, tmp_path):
    adapter = moved(adapter_on(tiny_model))
    write, expected = adapter.snapshot(), logits(adapter.model)
    moved(adapter, seed=2)
    write(tmp_path)
    adapter.load(tmp_path)
    assert torch.equal(logits(adapter.model), expected)


def test_training_goes_on_from_an_adapter_which_is_then_the_reference(tiny_model, tmp_path):
    first = moved(adapter_on(tiny_model))
    second = moved(adapter_on(saved(first, tmp_path / "first")), seed=2)
    trained = logits(second.model)
    with second.as_started():
        assert torch.equal(logits(second.model), logits(first.model))
    assert torch.equal(logits(second.model), trained)
    saved(second, tmp_path / "second")
    assert source_at(tmp_path / "first").pin != source_at(tmp_path / "second").pin
    shutil.rmtree(tmp_path / "first")
    torch.testing.assert_close(logits(load_model(tmp_path / "second", "cpu")), trained, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("config", "advice"),
    [
        ({"rank": 8}, "rank 4"),
        ({"alpha": 1}, "alpha 32"),
        ({"target_modules": ["q_proj"]}, "down_proj, gate"),
    ],
)
def test_an_adapter_with_other_settings_is_refused_with_the_flags_that_fit(
    tiny_model, tmp_path, config, advice
):
    with pytest.raises(UserError, match=advice):
        adapter_on(saved(adapter_on(tiny_model), tmp_path), **config)


def test_whole_weights_and_another_bases_adapter_are_not_loaded(tiny_model, tmp_path):
    adapter, other = adapter_on(tiny_model), adapter_on(build_model(tmp_path / "other", seed=1))
    with pytest.raises(UserError, match="whole weights"):
        adapter.load(tiny_model)
    with pytest.raises(UserError, match="other weights"):
        adapter.load(saved(other, tmp_path / "adapter"))


def test_targets_choose_layers_and_never_the_output_layer(tiny_model, tmp_path):
    adapter = moved(adapter_on(tiny_model, target_modules=["v_proj", "layers.0.mlp.up_proj"]))
    before, after = (named_weights(load_model(f, "cpu")) for f in (tiny_model, saved(adapter, tmp_path)))
    changed = [name.split(".", 2)[2] for name in before if not torch.equal(before[name], after[name])]
    assert changed == ["0.self_attn.v_proj.weight", "0.mlp.up_proj.weight", "1.self_attn.v_proj.weight"]
    for target in ("lm_head", "proj"):
        with pytest.raises(UserError, match=f"names '{target}'.*q_proj"):
            adapter_on(tiny_model, target_modules=[target])


def test_a_base_that_changed_or_went_is_named_and_a_moved_one_can_be_pointed_to(tmp_path):
    base = build_model(tmp_path / "base")
    folder = saved(adapter_on(base), tmp_path / "adapter")
    pin = source_at(folder).pin
    base.rename(tmp_path / "moved")
    with pytest.raises(UserError, match=r"needs its base model.*base does not exist"):
        source_at(folder)
    build_model(base, seed=1)
    with pytest.raises(UserError, match="no longer holds the weights"):
        load_model(folder, "cpu")
    settings = json.loads((folder / "adapter_config.json").read_text())
    settings["base_model_name_or_path"] = str(tmp_path / "moved")
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    assert source_at(folder).pin == pin


def written_by_peft(base, folder, **settings):
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False, **settings)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = peft.get_peft_model(load_model(base, "cpu"), config)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("settings", [{}, {"use_rslora": True}])
def test_an_adapter_that_peft_wrote_is_read(tiny_model, tmp_path, settings):
    expected = logits(written_by_peft(tiny_model, tmp_path, **settings))
    torch.testing.assert_close(logits(load_model(tmp_path, "cpu")), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"alpha_pattern": {"q_proj": 1}}])
def test_a_variant_that_would_merge_wrongly_is_refused(tiny_model, tmp_path, settings):
    written_by_peft(tiny_model, tmp_path, **settings)
    with pytest.raises(UserError, match=f"its {next(iter(settings))} is"):
        load_model(tmp_path, "cpu")


def test_an_adapters_tokenizer_keeps_the_bases_end_tokens_and_context(tmp_path):
    base = build_model(tmp_path / "base", eos_token_id=7)
    (base / "generation_config.json").write_text('{"eos_token_id": [8, 9]}')
    folder, original = saved(adapter_on(base), tmp_path / "adapter"), ChatTokenizer.load(base)
    files = read_side_files(base, original.end_token_ids)
    write_side_files(for_adapter(files, original.class_name), folder)
    tokenizer = load_tokenizer(folder)
    assert tokenizer.end_token_ids == original.end_token_ids > {7, 8, 9}
    assert (tokenizer.context_length, tokenizer.fingerprint) == (512, original.fingerprint)


def test_without_peft_training_names_the_extra_and_reading_still_works(tiny_model, tmp_path, monkeypatch):
    folder = saved(adapter_on(tiny_model), tmp_path)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(UserError, match="`lora` extra"):
        adapter_on(tiny_model)
    assert torch.equal(logits(load_model(folder, "cpu")), logits(load_model(tiny_model, "cpu")))


def test_what_a_server_computes_depends_only_on_its_latest_update(base, tmp_path):
    first, second = (saved(moved(adapter_on(base), seed), tmp_path / str(seed)) for seed in (1, 2))
    ChatTokenizer.load(base).save(first)
    write_weights(load_model(second, "cpu"), tmp_path / "whole")
    broken = adapter_on(base)
    trainable(broken)[0].detach().fill_(torch.nan)

    def sample():
        body = {"prompt": TOKENS, "seed": 1, "max_tokens": 4, "logprobs": 0}
        return httpx.post(f"{url}/completions", json=body).json()["choices"][0]["logprobs"]["token_logprobs"]

    def after(folder, status=200):
        body, headers = {"path": str(folder), "version": "v"}, {"Authorization": "Bearer test-token"}
        reply = httpx.post(url.removesuffix("v1") + "update_weights", json=body, headers=headers, timeout=60)
        assert reply.status_code == status, reply.text
        return sample()

    with running_server(first) as url:
        at_start, with_second, plain = sample(), after(second), after(base)
        assert at_start != with_second != plain != at_start
        assert after(first) == at_start
        assert after(saved(broken, tmp_path / "broken"), status=400) == at_start
        # Merging rounds in another order.
        merged = after(tmp_path / "whole")
        assert merged == pytest.approx(with_second, abs=1e-5)
        assert (after(second), after(tmp_path / "whole")) == (with_second, merged)
        assert after(saved(adapter_on(base), tmp_path / "new")) == plain


MIXED = {
    "glm4_moe": FAMILIES["glm4_moe"][1],
    "deepseek_v3": {
        **FAMILIES["glm4_moe"][1],
        "first_k_dense_replace": 1,
        "topk_group": 1,
        "num_key_value_heads": 4,
    }
    | dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8),
    "qwen3_next": FAMILIES["qwen3_5_moe"][1],
}


@pytest.mark.parametrize(
    ("model_type", "targets"), [*((name, None) for name in MIXED), ("glm4_moe", ["up_proj"])]
)
def test_routed_experts_get_no_adapter_here_or_when_peft_opens_the_folder(tmp_path, model_type, targets):
    base = build_model(tmp_path / "base", model_type, **MIXED[model_type])
    adapter = moved(adapter_on(base, target_modules=targets))
    folder = saved(adapter, tmp_path / "adapter")
    assert len(trainable(adapter)) == len(load_file(folder / "adapter_model.safetensors"))
    opened = peft.PeftModel.from_pretrained(load_model(base, "cpu"), folder)
    assert len(list(opened.parameters())) == len(list(adapter.model.parameters()))
    for model in (opened, load_model(folder, "cpu")):
        torch.testing.assert_close(logits(model), logits(adapter.model), atol=1e-4, rtol=0)


def test_anything_else_that_peft_would_train_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("rl.model.adapters.is_experts", lambda module: False)
    with pytest.raises(UserError, match=r"also train model.layers.1.mlp.experts\S+, which is neither saved"):
        adapter_on(build_family(tmp_path, "glm4_moe"))
