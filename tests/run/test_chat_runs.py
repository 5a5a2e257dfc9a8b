"""Whole runs of a model whose prompt opens a thought, and whose tokenizer has added tokens."""

import datetime
import json
import shutil
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from rl.run import session
from tests.support.runs import assert_twins, read_rows, rl
from tests.support.server import running_server
from tests.support.tables import table_cache, write_grader, write_jsonl  # noqa: F401
from tests.support.templates import OPENS_THINK

GRADER = """
    def grade(completion, completion_ids, reasoning, truncated, step):
        return {"reward": completion_ids[0] % 7, "step": step, "thinks": len(reasoning), "cut": truncated}
"""
STOP = [*"abcdefghijklmnopqrstuvwxyz", "<|start|>"]


@pytest.fixture(scope="module")
def thinker(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("thinker") / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = OPENS_THINK.replace(
        "{{ m.content }}", "{{ m.content }}{{ strftime_now('%B') * 6 }}"
    )
    tokenizer.add_tokens(["<extra>"])
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def server(thinker):
    with running_server(thinker) as base_url:
        yield base_url


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"say {n}", "answer": n} for n in range(12)])


def test_keywords_and_stop_strings_are_saved_with_a_run_that_equals_its_twin(
    runner_for, server, thinker, data, tmp_path, monkeypatch
):
    another_month = datetime.date.today() - datetime.timedelta(days=180)
    monkeypatch.setattr(session, "date", SimpleNamespace(today=lambda: another_month))
    run, reward = runner_for(server), write_grader(tmp_path, GRADER)
    flags = ["--model-name", thinker, "--data", data, "--reward", reward, "--max-steps", 3]
    flags += ["--model.chat-template-kwargs.enable-thinking", "false", "--ckpt.interval", 1]
    flags += ["--orchestrator.sampling.stop", json.dumps(STOP), "--eval.holdout", 0.3, "--eval.interval", 3]
    twin = run("twin", *flags).succeeded()
    assert_twins(run.resume("resumed", twin, 1, *flags).folder, twin.folder, 3)

    rows = [row for step in (1, 2, 3) for row in twin.rollouts(step)]
    assert [row["scores"]["grade/step"] for row in rows] == [1] * 8 + [2] * 8 + [3] * 8
    assert [row["eval/scores/grade/step"] for row in twin.metrics if "eval/reward/mean" in row] == [0, 3]
    assert not any(row["scores"]["grade/thinks"] for row in rows)
    assert {(row["finish_reason"], row["scores"]["grade/cut"]) for row in rows} == {
        ("stop", 0),
        ("length", 1),
    }
    samples = read_rows(twin.folder / "evals/step_3.jsonl")
    assert not any(stop in row["completion"] for row in [*rows, *samples] for stop in STOP)

    again = rl("eval", twin.folder, "--json", "--samples", tmp_path / "again.jsonl").succeeded()
    assert read_rows(tmp_path / "again.jsonl") == samples
    logged = {key: value for key, value in twin.metrics[-1].items() if key.startswith("eval/")}
    assert json.loads(again.output.splitlines()[-1]) == logged


def test_an_endpoint_of_ours_tells_a_grader_that_the_prompt_opened_a_thought(
    server, data, tmp_path, monkeypatch
):
    monkeypatch.setenv("RL_SERVER_TOKEN", "test-token")
    reward = write_grader(
        tmp_path, "def grade(completion, content):\n    return float(content == completion)"
    )
    flags = [
        "eval",
        "--base-url",
        server,
        "--data",
        data,
        "--reward",
        reward,
        "--eval.max-tokens",
        4,
        "--json",
    ]
    switches = ([], ["--model.chat-template-kwargs.enable-thinking", "false"])
    outputs = [rl(*flags, *switch).succeeded().output.splitlines()[-1] for switch in switches]
    assert [json.loads(output)["eval/reward/mean"] for output in outputs] == [0, 1]


@pytest.mark.parametrize(
    ("row", "algorithm"),
    [({"prompt": "a <extra>", "answer": "b"}, "grpo"), ({"prompt": "a", "answer": "<extra>"}, "sft")],
)
def test_a_token_beyond_the_embedding_is_refused_by_name(
    server, thinker, tmp_path, row, algorithm, monkeypatch
):
    monkeypatch.setenv("RL_SERVER_TOKEN", "test-token")
    flags = [
        "--model-name",
        thinker,
        "--data",
        write_jsonl(tmp_path / "rows.jsonl", [row]),
        "--algorithm",
        algorithm,
    ]
    flags += ["--orchestrator.client.base-url", server] * (algorithm == "grpo")
    result = rl(*flags, "--output-dir", tmp_path / "out")
    message = " ".join(result.output.split())
    assert result.status == 2 and "resume" not in message
    assert "'<extra>' has the id 258" in message and "258 rows, for a tokenizer of 259" in message
