"""What goes into a run comes out of it: in checkpoints, in the final model, in exports and at a hand-over."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from rl.core.stateful import Slot
from rl.model import original
from rl.model.loading import load_model
from rl.model.weights import named_weights
from rl.run import export
from tests.support import sources
from tests.support.architectures import build_family
from tests.support.models import build_model
from tests.support.runs import Runner, assert_twins, rl
from tests.support.samples import make_trainer
from tests.support.sources import SIDE_FILES, build_multimodal, class_of, tensors_in
from tests.support.stand_ins import Vllm, serving

TOKENS = torch.tensor([[5, 9, 3, 40, 7]])


@pytest.fixture
def sft(tmp_path):
    """It needs no server."""
    data = tmp_path / "data.jsonl"
    data.write_text("".join(json.dumps({"prompt": f"{n}?", "answer": f"{n}!"}) + "\n" for n in range(4)))
    config = tmp_path / "sft.toml"
    config.write_text('algorithm = "sft"\n[orchestrator]\nbatch_size = 2\n[trainer.optim]\nlr = 0.01\n')
    runner = Runner(config, tmp_path)
    return runner, ["--data", data]


@pytest.fixture(autouse=True)
def large_towers(monkeypatch):
    monkeypatch.setattr(original, "_COPIED_BYTES", 0)


def assert_whole(folder, source, before):
    after = tensors_in(folder)
    assert after.keys() == before.keys() and class_of(folder) is class_of(source)
    towers = [name for name in before if "vis" in name or "audio" in name or name.startswith("mtp.")]
    assert towers and all(after[name].equal(before[name]) for name in towers)
    assert any(not after[name].equal(tensor) for name, tensor in before.items())
    assert all((folder / name).read_text() == content for name, content in SIDE_FILES.items())


def test_a_tower_is_stored_once_and_outlives_its_source_through_stages_and_exports(
    sft, tmp_path, monkeypatch
):
    (run, data), source = sft, build_multimodal(tmp_path / "source", "qwen3_5")
    before, kept = tensors_in(source), shutil.copytree(source, tmp_path / "kept")
    flags = [*data, "--model-name", source, "--max-steps", 2, "--ckpt.interval", 1]
    twin = run("twin", *flags).succeeded()
    towers = list(twin.folder.rglob(original.UNTRAINED_FILE))
    assert len(towers) == 3 and len({file.stat().st_ino for file in towers}) == 1
    shutil.rmtree(source)
    assert_twins(run.resume("resumed", twin, 1, *flags).folder, twin.folder, 2)

    monkeypatch.setattr(export, "_SHARD_BYTES", 20_000)
    rl("ckpt", "export", twin.folder, tmp_path / "out", "--dtype", "bfloat16").succeeded()
    assert len(list(tmp_path.glob("out/*.safetensors"))) > 2
    further = run("further", *data, "--model-name", tmp_path / "out", "--max-steps", 1).succeeded()
    for folder in (*(file.parent for file in towers), tmp_path / "out", further.folder / "model"):
        assert_whole(folder, kept, before)


@pytest.mark.parametrize("quantised", [False, True])
@torch.no_grad()
def test_an_adapter_is_merged_into_the_whole_source(sft, tmp_path, quantised):
    (run, data), source = sft, build_multimodal(tmp_path / "source", "qwen3_5" if quantised else "gemma4")
    before = sources.quantise_fp8(source) if quantised else tensors_in(source)
    before |= {name: tensor.bfloat16() for name, tensor in before.items() if name.startswith("mtp.")}
    result = run("run", *data, "--model-name", source, "--max-steps", 1, "--trainer.lora").succeeded()
    assert result.output.count("is quantised with fp8") == quantised
    rl("ckpt", "export", result.folder, out := tmp_path / "out").succeeded()
    assert_whole(out, source, before)
    logits = load_model(result.folder / "model", "cpu")(TOKENS).logits
    torch.testing.assert_close(class_of(source).from_pretrained(out)(TOKENS).logits, logits)
    if quantised:
        # Qwen3.5's multimodal class has other names, and must not load an adapter that does nothing.
        with pytest.raises(ValueError, match="Target modules"):
            peft.PeftModel.from_pretrained(class_of(source).from_pretrained(out), result.folder / "model")
    else:
        by_peft = AutoModelForCausalLM.from_pretrained(result.folder / "model", dtype=torch.float32)
        torch.testing.assert_close(by_peft(TOKENS).logits, logits, rtol=0, atol=1e-4)


def test_generate_stops_where_the_run_did_though_the_sources_configs_name_an_old_end_token(sft, tmp_path):
    (run, data), source = sft, build_model(tmp_path / "source", eos_token_id=7)
    result = run("run", *data, "--model-name", source, "--max-steps", 25).succeeded()
    rl("ckpt", "export", result.folder, out := tmp_path / "out").succeeded()
    tokenizer = AutoTokenizer.from_pretrained(out)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "1?"}], add_generation_prompt=True, return_tensors="pt"
    )
    for folder in (result.folder / "model", out):
        ids = AutoModelForCausalLM.from_pretrained(folder).generate(**prompt, max_new_tokens=20)[0]
        reply = ids[len(prompt["input_ids"][0]) :].tolist()
        assert reply.index(tokenizer.eos_token_id) == len(reply) - 1 < 10


def test_rounding_an_export_spares_what_decides_the_routing(tmp_path):
    source = build_family(tmp_path / "source", "glm4_moe")
    export.write_plain(source, tmp_path / "out", "bfloat16")
    exact = {name for name, tensor in tensors_in(tmp_path / "out").items() if tensor.dtype == torch.float32}
    assert exact - {"model.layers.1.mlp.gate.weight"} == {"model.layers.1.mlp.gate.e_score_correction_bias"}


def test_vllm_is_handed_the_whole_model(runner_for, tmp_path):
    source, checked = build_multimodal(tmp_path / "source", "gemma3"), []

    async def keep_a_copy(route, body):
        if route == "/collective_rpc":
            folder = Path(body["kwargs"]["weights_path"])
            assert (folder / original.UNTRAINED_FILE).stat().st_nlink > 1
            checked.append(shutil.copytree(folder, tmp_path / f"handed{len(checked)}"))

    with serving(Vllm(source, hook=keep_a_copy)) as server:
        flags = ["--model-name", source, "--max-steps", 2, "--async-level", 0]
        runner_for(server.base_url)("run", *flags).succeeded()
    assert_whole(checked[-1], source, tensors_in(source))


@pytest.mark.parametrize(
    ("model_type", "lora"), [("qwen3_5", None), ("gemma3", None), ("gemma3", {"rank": 2})]
)
def test_a_checkpoint_resumes_as_the_first_release_saved_it(tmp_path, model_type, lora):
    """That release had no tower for Qwen3.5. It adapted Gemma's, and kept optimizer state for it."""
    source, saved = build_multimodal(tmp_path / "source", model_type), tmp_path / "saved"
    trainer = make_trainer(source, lora=lora)
    for parameter in filter(lambda each: each.requires_grad, trainer.model.parameters()):
        parameter.detach().add_(1)
    for name, part in trainer.parts().items():
        part.snapshot()(Slot(saved, name))

    def add(file, tensors):
        save_file(
            {name: each.clone() for name, each in load_file(saved / file).items()} | tensors, saved / file
        )

    tower = "model.vision_tower.encoder.layers.0.mlp.fc1"
    if lora:
        factors = {"A": torch.ones(2, 16), "B": torch.zeros(16, 2)}
        adapters = {f"base_model.model.{tower}.lora_{side}.weight": each for side, each in factors.items()}
        add("model/adapter_model.safetensors", adapters)
    else:
        old = AutoModelForCausalLM.from_pretrained(saved / "model")
        old.save_pretrained(tmp_path / "old")
        shutil.rmtree(saved / "model")
        assert any("vis" in name for name in tensors_in(tmp_path / "old")) == (model_type == "gemma3")
        (tmp_path / "old").rename(saved / "model")
    if model_type == "gemma3":
        add("state/optimizer/optimizer.safetensors", {f"{tower}.weight.step": torch.zeros(())})

    resumed = make_trainer(source, lora=lora)
    for name, part in resumed.parts().items():
        part.restore(Slot(saved, name))
    torch.testing.assert_close(named_weights(resumed.model), named_weights(trainer.model), rtol=0, atol=0)


@pytest.mark.parametrize("command", [[], ["eval"], ["serve"]])
def test_an_unknown_quantisation_is_refused_before_anything_starts(
    tiny_model, tmp_path, monkeypatch, command
):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    sources.store(folder, tensors_in(folder), quantization_config={"quant_method": "gptq"})
    Path("data.jsonl").write_text('{"prompt": "a", "answer": "b"}\n')
    refused = rl(
        *command, "--model-name", folder, *([] if command == ["serve"] else ["--data", "data.jsonl"])
    )
    assert (refused.status, "is quantised with gptq" in refused.output) == (2, True)
    assert not Path("outputs").exists()
