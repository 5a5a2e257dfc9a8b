"""Distillation through the command, from a local teacher and from a server."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests.support.faults import error, intercepting
from tests.support.models import build_model
from tests.support.runs import PLUGINS, assert_twins, rl
from tests.support.server import running_server
from tests.support.stand_ins import Vllm, serving

DISTILL, NAME, URL = ("--algorithm", "distill"), "--trainer.teacher.name", "--trainer.teacher.base-url"


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("teacher"), "qwen3", initializer_range=0.3, vocab_size=264)


@pytest.fixture(scope="module")
def server(teacher):
    """The teacher's base URL, and answers that the next requests get in the place of its own."""
    answers = []

    async def interfere(body, app):
        return answers.pop(0) if answers else None

    with running_server(teacher, token=None, wrap=intercepting(interfere)) as base_url:
        yield base_url, answers


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts.csv").write_text("prompt\none\ntwo\nthree\n")
    return "--data", tmp_path / "prompts.csv"


def test_prompts_alone_are_enough_and_a_server_teaches_as_a_local_teacher_does(run, teacher, server, prompts):
    flags = [*DISTILL, *prompts, "--max-steps", 4, "--ckpt.interval", 2, "--trainer.optim.type", "sgd"]
    flags += ["--orchestrator.rollouts-per-example", 1, "--orchestrator.sampling.temperature", 0.8]
    local = run("local", *flags, NAME, teacher).succeeded()
    assert all(row["teacher_kl"] > 0 and row["grad_norm"] > 0 for row in local.metrics)
    assert not [name for name in local.metrics[0] if name.startswith("reward/")]
    assert {row["reward"] for row in local.rollouts(1)} == {None}
    assert (local.metrics[-1]["buffer/tried"], "teacher KL" in local.output) == (0, True)

    served = run("served", *flags, URL, server[0]).succeeded()
    assert served.saved(4, "manifest.json")["exact"]
    assert [row["teacher_kl"] for row in served.metrics] == pytest.approx(
        [row["teacher_kl"] for row in local.metrics], abs=1e-4
    )
    torch.testing.assert_close(
        *(load_file(each.folder / "model/model.safetensors") for each in (served, local))
    )
    server[1].extend([error(503), error(500), error(429)])
    assert_twins(run.resume("resumed", served, 2, *flags, URL, server[0]).folder, served.folder, 4)


def test_a_teacher_that_fails_in_mid_run_costs_no_step(run, server):
    flags = [*DISTILL, URL, server[0], "--max-steps", 2, "--ckpt"]
    # The two requests that try the server at the start, and the first batch's eight.
    server[1].extend([None] * 10 + [error(400, "no such thing")])
    failed = run("run", *flags)
    assert (failed.status, "no such thing" in failed.output, failed.saved_steps) == (1, True, [1])
    assert failed.saved(1, "manifest.json")["exact"]
    assert len(run("run", *flags, "--ckpt.resume-step", "latest").succeeded().metrics) == 2


def test_a_teacher_in_the_runs_own_folder_is_kept_and_another_one_is_reported(run, teacher, tiny_model):
    inside = shutil.copytree(teacher, run.root / "run/model")
    flags = [*DISTILL, "--async-level", 0, "--ckpt"]
    run("run", *flags, NAME, inside, "--max-steps", 1).succeeded()
    resumed = run("run", *flags, NAME, inside, "--max-steps", 2, "--ckpt.resume-step", 1).succeeded()
    assert resumed.metrics[1]["teacher_kl"] > 0.5
    changed = run("run", *flags, NAME, tiny_model, "--max-steps", 3, "--ckpt.resume-step", 2).succeeded()
    assert "trainer.teacher.name: " in changed.output


def test_another_map_of_tokens_is_refused_in_a_folder_and_at_a_server(run, teacher, tmp_path):
    other = shutil.copytree(teacher, tmp_path / "other")
    saved = json.loads((other / "tokenizer.json").read_text())
    ids = saved["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (other / "tokenizer.json").write_text(json.dumps(saved))
    with running_server(other) as base_url:
        for place in ((NAME, other), (URL, base_url)):
            refused = run("run", *DISTILL, *place)
            assert (refused.status, "so the two need the same tokenizer" in refused.output) == (2, True)
            assert "'a' to the student" in refused.output or "'b' to the student" in refused.output


def test_a_teacher_with_another_end_token_is_refused(run, tiny_model, server, tmp_path):
    other = build_model(tmp_path / "other", eos_token_id=256)
    tokenizer = AutoTokenizer.from_pretrained(other, eos_token="<|start|>")
    tokenizer.chat_template = tokenizer.chat_template.replace("<|end|>", "")
    tokenizer.save_pretrained(other)
    server[1].extend([None, (200, {"choices": [{"finish_reason": "stop", "token_ids": [70, 256]}]})])
    for place in ((NAME, other), (URL, server[0])):
        refused = run("run", *DISTILL, *place)
        assert (refused.status, "ends a turn with '<|start|>'" in refused.output) == (2, True), refused.output


def test_a_server_whose_logprobs_cannot_be_used_is_refused(run, server, teacher):
    server[1].append((200, {"choices": [{"text": "a", "prompt_logprobs": None}]}))
    refused = run("run", *DISTILL, URL, server[0])
    assert (refused.status, "did not return prompt_logprobs" in refused.output) == (2, True)
    refused = run("run", *DISTILL, URL, server[0], NAME, "another")
    assert (refused.status, f"lists {teacher}" in refused.output) == (2, True)
    with serving(Vllm(teacher)) as vllm:
        refused = run("run", *DISTILL, URL, vllm.base_url, "--orchestrator.sampling.temperature", 0.7)
    assert (refused.status, "at temperature 1" in refused.output) == (2, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (DISTILL, "needs a teacher"),
        (["--trainer.loss.type", f"{PLUGINS / 'own_algorithms.py'}:taught"], "needs a teacher"),
        ([NAME, "t"], "would have no effect"),
        ([*DISTILL, NAME, "t", "--trainer.teacher.coef", 0], "would have no effect"),
        (["--trainer.teacher.coef", 1], "give the teacher's name"),
        (["--algorithm", "ppo", NAME, "t"], "would ignore trainer.teacher"),
        ([*DISTILL, NAME, "t", "--orchestrator.advantage-type", "opo"], "trains on no reward"),
        ([*DISTILL, NAME, "t", "--data", "d", "--buffer.type", "adaptive"], "adaptive needs a reward"),
        (["--data", "d", "--reward", "[]"], "grpo needs a reward"),
        ([*DISTILL, URL, "http://me:secret@127.0.0.1/v1"], "would put a secret"),
        (
            [*DISTILL, URL, "http://127.0.0.1:1", "--orchestrator.client.base-url", "http://127.0.0.1:1/v1"],
            "also be",
        ),
    ],
)
def test_what_cannot_work_is_refused_without_a_model(flags, message):
    result = rl("--model-name", "any", "--dry-run", *flags)
    assert (result.status, message in result.output) == (2, True), result.output
