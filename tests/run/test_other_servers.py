"""Whole runs against vLLM and SGLang: their stand-ins, and a real vLLM if TEST_VLLM_URL is set."""

import os
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.models import ARCHITECTURES, build_model
from tests.support.runs import LETTERS, rl
from tests.support.stand_ins import Sglang, Vllm, recorded, serving

LORA = ["--trainer.lora.rank", 8]
WARM = ["--orchestrator.sampling.temperature", 0.7]


def train_and_resume(run, *flags, tolerance=1e-8):
    """At async_level 0, stale weights or a stale cache on the server would show as a mismatch."""
    flags = ["--async-level", 0, "--ckpt", *WARM, *flags]
    first = run("run", "--max-steps", 2, *flags).succeeded()
    assert "will not be bit for bit" in first.output
    resumed = run("run", "--max-steps", 4, "--ckpt.resume-step", "latest", *flags).succeeded()
    assert "agrees with the trainer" in resumed.output
    assert [row["step"] for row in resumed.metrics] == [1, 2, 3, 4]
    assert first.metrics[0]["grad_norm"] > 0, "Weights that never moved prove nothing."
    # A step in which no group's rewards differ scores no token.
    mismatches = {row["step"]: row["mismatch_kl"] for row in resumed.metrics if "mismatch_kl" in row}
    print("mismatch_kl by step:", mismatches)
    assert max(mismatches) > 2 and max(mismatches.values()) < tolerance
    return resumed


@pytest.mark.parametrize("flags", [[], LORA], ids=["full", "lora"])
@pytest.mark.parametrize("kind", [Vllm, Sglang])
def test_a_run_and_its_resume_sample_from_the_trained_weights(
    runner_for, tiny_model, monkeypatch, kind, flags
):
    if flags:
        pytest.importorskip("peft")
    monkeypatch.delenv("RL_SERVER_TOKEN")
    published = []

    async def note_folders(route, body):
        path = body.get("kwargs", {}).get("weights_path") or body.get("model_path") or body.get("lora_path")
        if path and route != "/v1/completions":
            published.append(len(list(Path(path).parent.glob("weights_*"))))

    with serving(kind(tiny_model, lora=bool(flags), hook=note_folders)) as server:
        result = train_and_resume(runner_for(server.base_url), *flags)
    assert (len(published), max(published) <= 3, server.adapters) == (4, True, {})
    assert not list(result.folder.rglob("weights_*"))


@pytest.mark.parametrize("kind", [Vllm, Sglang])
def test_a_server_that_restarts_gets_the_adapter_again(runner_for, tiny_model, kind):
    pytest.importorskip("peft")

    async def restart(route, body):
        if route == "/v1/completions" and server.calls.count(route) == 14:
            server.restart()

    with serving(kind(tiny_model, lora=True, hook=restart)) as server:
        result = runner_for(server.base_url)("run", "--max-steps", 2, "--async-level", 0, *LORA).succeeded()
    assert "holds other weights" in result.output
    assert [row["rollouts/trained"] for row in result.metrics] == [8, 8]


@pytest.mark.parametrize("dtypes", [["bfloat16"], ["bfloat16", "float16"]], ids=str)
def test_matrices_go_in_bfloat16_only_if_every_server_holds_them_so(runner_for, tiny_model, dtypes):
    sent = set()

    async def note_types(route, body):
        if route == "/collective_rpc":
            file = Path(body["kwargs"]["weights_path"]) / "model.safetensors"
            sent.update((file.is_symlink(), each.dim(), each.dtype) for each in load_file(file).values())

    with ExitStack() as stack:
        servers = [stack.enter_context(serving(Vllm(tiny_model, hook=note_types))) for _ in dtypes]
        for server, dtype in zip(servers, dtypes, strict=True):
            server.dtype = dtype
        runner_for([server.base_url for server in servers])("run", "--max-steps", 1).succeeded()
    matrices = torch.bfloat16 if len(dtypes) == 1 else torch.float32
    assert sent == {(False, 1, torch.float32), (False, 2, matrices)}


def test_a_runs_groups_stay_whole_across_servers(runner_for, tiny_model):
    with serving(Vllm(tiny_model)) as one, serving(Vllm(tiny_model)) as other:
        flags = ["--max-steps", 1, "--orchestrator.batch-size", 16]
        result = runner_for([one.base_url, other.base_url])("run", *flags).succeeded()
    prompts = [{tuple(body["prompt"]) for _, body in server.sampled[4:]} for server in (one, other)]
    assert (len(prompts[0]), len(prompts[1]), prompts[0] & prompts[1]) == (2, 2, set())
    assert "which server gets a group" in result.output


def test_rl_eval_spreads_whole_groups_over_several_endpoints(tiny_model):
    asked = {}

    def chatting(name):
        async def hook(route, body):
            if route == "/v1/chat/completions":
                asked.setdefault(body["messages"][-1]["content"], set()).add(name)
                return 200, {"choices": [{"message": {"content": "hi"}, "finish_reason": "stop"}]}

        return serving(Vllm(tiny_model, hook=hook))

    with chatting("one") as one, chatting("other") as other:
        flags = [
            "--orchestrator.environment.id",
            LETTERS,
            "--split",
            "train",
            "--eval.rollouts-per-example",
            3,
        ]
        flags += ["--orchestrator.environment.args", '{"constant": 1}']
        rl("eval", "--base-url", f"{one.base_url},{other.base_url}", *flags).succeeded()
    assert {tuple(names) for names in asked.values()} == {("one",), ("other",)}


def answering(route, answer):
    async def hook(called, body):
        return answer if called == route else None

    return {"hook": hook}


TEXT_ONLY = 200, {"choices": [{"text": "hi", "finish_reason": "stop"}]}


@pytest.mark.parametrize(
    ("options", "flags", "advice"),
    [
        ({"raw_logprobs": True}, WARM, "--logprobs-mode processed_logprobs"),
        ({"key": "another"}, [], "Set RL_SERVER_TOKEN"),
        ({}, LORA, "--enable-lora"),
        (answering("/weight_info", recorded("no_route")), [], "VLLM_SERVER_DEV_MODE=1"),
        (answering("/collective_rpc", recorded("failed_reload")), [], "--output-dir"),
        (answering("/v1/completions", TEXT_ONLY), [], "no token ids"),
        (answering("/v1/models", (200, {"data": []})), [], "lists no model"),
    ],
)
def test_the_start_check_names_what_to_set_and_leaves_no_run(runner_for, tiny_model, options, flags, advice):
    if flags == LORA:
        pytest.importorskip("peft")
    with serving(Vllm(tiny_model, **options)) as server:
        result = runner_for(server.base_url)("run", "--max-steps", 1, *flags)
    assert (result.status, advice in result.output) == (2, True), result.output
    assert not result.folder.exists()


@pytest.mark.parametrize(
    ("version", "flags", "status", "is_named"),
    [
        ("0.32.1", LORA, 2, True),
        ("0.33.0rc1", LORA, 0, False),
        ("0.1.dev9", LORA, 0, True),
        ("0.32.1", [], 0, False),
    ],
)
def test_a_qwen3_5_adapter_is_refused_on_a_vllm_that_would_ignore_it(
    runner_for, tmp_path, version, flags, status, is_named
):
    sizes = {**ARCHITECTURES["qwen3"], "layer_types": ["full_attention"] * 2, "head_dim": 32}
    model = build_model(tmp_path / "model", "qwen3_5_text", **sizes)
    with serving(Vllm(model, lora=True)) as server:
        server.version = version
        result = runner_for(server.base_url)("run", "--model-name", model, "--max-steps", 1, *flags)
    assert (result.status, "Before 0.33" in result.output) == (status, is_named), result.output


def test_a_server_that_computes_other_logprobs_is_refused_unless_the_gap_is_accepted(runner_for, tmp_path):
    other = build_model(tmp_path / "other", seed=1, initializer_range=0.3)
    with serving(Vllm(other, **answering("/collective_rpc", recorded("collective_rpc")))) as server:
        run = runner_for(server.base_url)
        refused = run("run", "--max-steps", 1)
        assert (refused.status, "max-logprob-gap" in refused.output) == (2, True)
        run("run", "--max-steps", 1, "--orchestrator.client.max-logprob-gap", 10).succeeded()


def test_a_server_that_only_seems_to_reload_is_found_out_once_the_weights_have_moved(runner_for, tiny_model):
    flags = ["--max-steps", 5, "--async-level", 0, "--orchestrator.client.max-logprob-gap", 0.001]
    with serving(Vllm(tiny_model, **answering("/collective_rpc", recorded("collective_rpc")))) as server:
        result = runner_for(server.base_url)("run", *flags).succeeded()
    assert result.output.index(" agrees with the trainer") < result.output.index("disagrees with the trainer")


def test_a_rollout_may_fill_all_that_sglang_allows(runner_for, tiny_model, monkeypatch):
    async def short_context(route, body):
        if route == "/v1/models":
            return 200, {"data": [{"id": "tiny", "owned_by": "sglang", "max_model_len": 28}]}

    monkeypatch.setattr(Sglang, "max_model_len", 28)
    with serving(Sglang(tiny_model, hook=short_context)) as server:
        result = runner_for(server.base_url)("run", "--max-steps", 1).succeeded()
    assert result.metrics[0]["rollouts/trained"] == 8
    assert max(len(body["prompt"]) + body["max_tokens"] for _, body in server.sampled) == 27


@pytest.mark.skipif("TEST_VLLM_URL" not in os.environ, reason="needs TEST_VLLM_URL and TEST_VLLM_MODEL")
def test_a_real_vllm_samples_from_the_trained_weights(runner_for, monkeypatch):
    """It replaces that server's weights. docs/servers.md says how to start it."""
    monkeypatch.setenv("RL_SERVER_TOKEN", os.environ.get("VLLM_API_KEY", ""))
    run = runner_for(os.environ["TEST_VLLM_URL"])
    model = ["--model-name", os.environ["TEST_VLLM_MODEL"]]
    train_and_resume(run, *model, tolerance=0.01)
    streamed = run("streamed", *model, "--max-steps", 6, "--orchestrator.schedule", "streaming").succeeded()
    assert [row["rollouts/trained"] for row in streamed.metrics] == [8] * 6
