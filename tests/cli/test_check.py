import json
import shutil
import socket

import pytest
from transformers import AutoConfig

from rl.cli import main
from rl.run.memory.machine import GIB, Machine
from rl.run.preview.miniature import miniature_config
from tests.support.architectures import FAMILIES, build_family
from tests.support.models import build_model
from tests.support.runs import rl
from tests.support.templates import SOURCES

PROMPT = "<|start|>user\n1+1?<|end|>\n<|start|>assistant\n"
KEYS = ("device", "dtype", "batched_sampling", "prefix_trees", "tool_format", "exact_resume")


@pytest.fixture
def check(tiny_model, tmp_path, monkeypatch, capsys):
    """The JSON of a check on one problem. It must leave the working folder as it was."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data.jsonl").write_text('{"prompt": "1+1?", "answer": "2"}\n')

    def check(*flags, model=tiny_model, status=0):
        before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
        capsys.readouterr()
        args = ["check", "--json", "--model-name", model, "--data", "data.jsonl", *flags]
        found, printed = main([str(arg) for arg in args]), capsys.readouterr()
        assert found == status, printed.err
        assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before
        return json.loads(printed.out) | {"notices": printed.err}

    return check


def spans_of(found):
    return [(span["text"], span["trained"]) for example in found["examples"] for span in example["spans"]]


def test_a_check_shows_the_prompt_the_paths_and_the_memory(check, tiny_model):
    found = check()
    assert [found[key] for key in KEYS] == ["cpu", "float32", True, True, "text", True]
    assert found["peak_memory_bytes"] == sum(found["memory"]["cpu"]["parts"].values()) > 0
    assert spans_of(found) == [(PROMPT, False)]
    flags = ["--model-name", tiny_model, "--data", "data.jsonl", "--orchestrator.sampling.max-tokens", 7]
    text = rl("check", *flags).succeeded().output
    assert "  context | <|start|>assistant\\n\n  trained | (each turn" in text and "up to 7 tokens" in text


def test_the_prompt_follows_the_models_template_and_its_keywords(check, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "chat_template.jinja").write_text(SOURCES["qwen3"])
    found = check("--model.chat-template-kwargs", '{"enable_thinking": false}', model=model)
    assert found["tool_format"] != "text" and spans_of(found)[0][0].endswith("<think>\n\n</think>\n\n")


@pytest.mark.parametrize("algorithm", ["sft", "ilql"])
def test_an_offline_check_marks_the_trained_tokens(check, tmp_path, algorithm):
    rows = [{"prompt": "1+1?", "completion": "2", "reward": reward} for reward in (0, 1)]
    (tmp_path / "scored.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = ["--orchestrator.offline.data", "scored.jsonl"] if algorithm == "ilql" else []
    found = check("--algorithm", algorithm, *flags)
    assert spans_of(found) == [(PROMPT, False), ("2<|end|>", True)]
    assert (found["batched_sampling"], found["exact_resume"]) == (None, True)


def test_a_check_shows_both_sides_of_a_pair_and_counts_a_teacher(check, tiny_model, tmp_path):
    alone, taught = check(), check("--algorithm", "distill", "--trainer.teacher.name", tiny_model)
    assert taught["peak_memory_bytes"] > alone["peak_memory_bytes"]
    (tmp_path / "data.jsonl").write_text('{"prompt": "1+1?", "chosen": "2", "rejected": "3"}\n')
    sides = {each["side"]: each["spans"][-1]["text"] for each in check("--algorithm", "dpo")["examples"]}
    assert sides == {"chosen": "2<|end|>", "rejected": "3<|end|>"}


def test_plain_paths_and_an_inexact_resume_come_with_their_reasons(check, tmp_path):
    found = check(
        "--algorithm", "ppo", "--no-trainer.deterministic", model=build_model(tmp_path / "bloom", "bloom")
    )
    assert [found[key] for key in ("batched_sampling", "prefix_trees", "exact_resume")] == [False] * 3
    assert found["batched_sampling_reason"] and "trial" in found["prefix_trees_reason"]
    assert found["inexact_reason"] == "trainer.deterministic is off"


def test_a_check_of_a_resume_asks_the_server_and_leaves_the_run_alone(check, run, tiny_model, shared_server):
    flags = [
        "--ckpt",
        "--orchestrator.client.base-url",
        shared_server,
        "--orchestrator.sampling.max-tokens",
        2,
    ]
    rl("--model-name", tiny_model, "--data", "data.jsonl", *flags, "--max-steps", 1).succeeded()
    found = check("--ckpt.resume-step", "latest", "--max-steps", 2)
    assert (found["resumes_from_step"], found["batched_sampling"], found["exact_resume"]) == (1, True, True)
    assert "max_steps: 1 -> 2" in found["notices"]
    # A run would first copy a model that lies in its own folder.
    assert check(model="outputs/model")["resumes_from_step"] is None


def test_prompts_that_are_too_long_fail_the_check(check):
    found = check("--orchestrator.seq-len", 8, status=2)
    assert not found["examples"] and "The prompt has 23 tokens, and seq_len is 8." in found["notices"]


def test_a_server_that_is_away_leaves_exactness_unknown(check):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/v1"
        found = check("--orchestrator.client.base-url", url, "--orchestrator.client.connect-timeout", 0.1)
    assert (found["batched_sampling"], found["exact_resume"], found["prefix_trees"]) == (None, None, True)


def test_a_model_that_is_too_large_is_tried_in_miniature_and_refused_as_its_run_would_be(
    check, tmp_path, monkeypatch
):
    monkeypatch.setattr(Machine, "here", lambda: Machine(4 * GIB))
    model = build_family(tmp_path / "large", "glm4_moe")
    # It has no such weights, so they cannot have been read.
    sizes = {"num_hidden_layers": 40, "n_routed_experts": 4096, "vocab_size": 10**6}
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | sizes))
    found = check(model=model, status=2)
    assert [found[key] for key in ("tried", "fits", "batched_sampling", "prefix_trees")] == [
        "miniature",
        False,
        True,
        True,
    ]
    assert found["peak_memory_bytes"] > 4 * GIB and spans_of(found) == [(PROMPT, False)]
    refusal = found["notices"].partition("Error: ")[2]
    assert (
        "this run needs about" in refusal
        and refusal in rl("--model-name", model, "--data", "data.jsonl").output
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_miniature_has_each_kind_of_layer(tmp_path, family):
    model_type, settings = FAMILIES[family]
    deep = {
        key: 3 * value
        for key, value in settings.items()
        if key in ("num_hidden_layers", "layer_types", "layers_block_type")
    }
    config = AutoConfig.for_model(model_type, **settings | deep)
    config.save_pretrained(tmp_path)
    small = miniature_config(tmp_path)
    assert small.num_hidden_layers <= config.num_hidden_layers // 3
    assert set(getattr(small, "layer_types", ())) == set(getattr(config, "layer_types", ()))
