import json
import shutil
import socket

import pytest
from datasets import load_from_disk

from rl.cli import main
from rl.cli.eval.settings import resolve_eval_settings
from rl.core.errors import UserError
from rl.server.engine.engine import Engine
from tests.support.faults import error, intercepting
from tests.support.server import running_server

SHORT = ["--eval.max-tokens", "4"]
SAVED = """
seed = 7
max_steps = 3
[model]
name = "the/start"
[orchestrator.client]
base_url = "http://127.0.0.1:1/v1"
[orchestrator.eval]
holdout = 0.3
[orchestrator.environment]
id = "qa"
args = { dataset_name = "data.jsonl", reward = "grade.py:length" }
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"prompt": f"q{index}", "answer": str(index)} for index in range(20)]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "grade.py").write_text(
        "def length(answer):\n    return len(answer) - 1\n\ndef broken(answer):\n    raise KeyError('oops')\n"
    )
    return tmp_path


@pytest.fixture
def run(folder, tiny_model):
    shutil.copytree(tiny_model, folder / "run" / "model")
    (folder / "run" / "config.toml").write_text(SAVED)


@pytest.fixture(scope="module")
def endpoint(tiny_model):
    keys = []

    def wrap(app):
        async def noting(scope, receive, send):
            keys.append(dict(scope.get("headers", ())).get(b"authorization"))
            await app(scope, receive, send)

        return noting

    with running_server(tiny_model, wrap=wrap) as url:
        yield ["eval", "--base-url", url, "--data", "data.jsonl", *SHORT], keys


def test_a_run_is_evaluated_on_its_own_held_out_problems(run, folder, capsys):
    assert main(["eval", "run", "--trust-code", "--json", "--samples", "samples.jsonl", *SHORT]) == 0
    metrics = json.loads(capsys.readouterr().out)
    rows = [json.loads(line) for line in (folder / "samples.jsonl").read_text().splitlines()]
    assert 0 < len(rows) == metrics["eval/problems"] < 20
    assert metrics["eval/reward/mean"] == pytest.approx(
        sum(len(row["answer"]) - 1 for row in rows) / len(rows)
    )


def test_code_that_only_the_saved_config_names_needs_trust(run):
    with pytest.raises(UserError, match=r"(?s)grade\.py:length.*--trust-code"):
        resolve_eval_settings(["run"], trust_code=False)
    words = ["run", "--data", "data.jsonl", "--reward", "grade.py:length"]
    config = resolve_eval_settings(words, trust_code=False).config
    assert (config.model.name, config.seed, config.orchestrator.client.base_url) == ("run/model", 7, None)


@pytest.mark.parametrize(("data", "holdout"), [("data.jsonl", 0.3), ("test.jsonl", None)])
def test_another_file_is_evaluated_whole(run, data, holdout):
    config = resolve_eval_settings(["run", "--data", data], trust_code=True).config
    assert config.orchestrator.eval.holdout == holdout


@pytest.mark.parametrize(
    ("saved", "flags", "dtype"),
    [
        ("", [], "auto"),
        ('trainer.dtype = "float32"', [], "float32"),
        ('trainer.dtype = "float32"\ninference.dtype = "bfloat16"', [], "bfloat16"),
        ('trainer.dtype = "float32"', ["--inference.dtype", "bfloat16"], "bfloat16"),
        ('trainer.dtype = "float32"', ["--inference.engine", "vllm"], "auto"),
    ],
)
def test_a_run_is_evaluated_in_the_precision_that_it_was_told_to_sample_in(run, folder, saved, flags, dtype):
    (folder / "run" / "config.toml").write_text(saved + SAVED)
    assert resolve_eval_settings(["run", *flags], trust_code=True).config.inference.dtype == dtype


def test_an_endpoints_results_become_a_buffer_of_the_training_problems(endpoint, capsys, monkeypatch):
    command, keys = endpoint
    monkeypatch.setenv("OPENAI_API_KEY", "private")
    flags = ["--reward", "grade.py:length", "--eval.holdout", "0.3", "--eval.rollouts-per-example", "2"]
    assert main([*command, *flags, "--out", "buffer"]) == 0
    assert "pass@2" in capsys.readouterr().out
    buffer = load_from_disk("buffer")
    assert 10 < len(buffer) < 20
    assert all((row["attempts"], row["reward_mean"]) == (1, len(row["answer"]) - 1) for row in buffer)
    assert b"Bearer private" not in keys
    assert main([*command, "--api-key-var", "OPENAI_API_KEY", "--eval.num-examples", "1"]) == 0
    assert keys[-1] == b"Bearer private"


def test_a_grader_that_always_fails_is_a_failed_evaluation(endpoint, capsys):
    assert main([*endpoint[0], "--reward", "grade.py:broken"]) == 1
    assert "oops" in capsys.readouterr().err.splitlines()[-1]


def test_an_endpoint_that_is_down_is_named(capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
        assert main(["eval", "--base-url", url, "--orchestrator.client.max-retries", "0"]) == 1
    assert f"Cannot reach {url}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name a model"),
        (["a", "--model-name", "b"], "two models"),
        (["run", "--base-url", "http://127.0.0.1:1/v1"], "its own weights"),
        (["run/model", "--samples", "data.jsonl"], "data.jsonl is taken"),
        (["run/model", "--samples", "data.jsonl/samples.jsonl"], "Cannot write"),
        (["run/model", "--out", "run"], "already exists"),
        (["run/model", "--data", "data.jsonl", "--split", "held-out"], "No problem is held out"),
    ],
)
def test_a_mistake_is_refused_before_any_sampling(run, capsys, words, message):
    assert main(["eval", *words]) == 2
    assert message in capsys.readouterr().err


@pytest.fixture
def seen(monkeypatch):
    """Each temperature and top-p that the server samples with."""
    seen, submit = set(), Engine.submit

    def noting(engine, job):
        seen.update((order.sampling.temperature, order.sampling.top_p) for order in job.orders)
        submit(engine, job)

    monkeypatch.setattr(Engine, "submit", noting)
    return seen


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--orchestrator.sampling.temperature 0.6 --orchestrator.sampling.top-p 0.9", (0.6, 0.9)),
        ("--eval.temperature 0.2 --eval.top-p 0.5 --orchestrator.sampling.temperature 0", (0.2, 0.5)),
        ("@sampling.toml", (1.0, 0.8)),
    ],
)
def test_the_temperature_and_top_p_reach_the_server(endpoint, folder, seen, capsys, flags, expected):
    (folder / "sampling.toml").write_text("[orchestrator.sampling]\ntemperature = 0.7\ntop_p = 0.8")
    assert main([*endpoint[0], "--eval.num-examples", "2", *flags.split()]) == 0
    assert seen == {expected}
    assert ("0.7 is for training" in capsys.readouterr().err) == flags.startswith("@")


def test_a_run_cuts_off_its_evaluations_and_not_its_training(runner_for, shared_server, seen):
    runner_for(shared_server)(
        "run", "--max-steps", 1, "--eval.temperature", 0.6, "--eval.top-p", 0.9
    ).succeeded()
    assert seen == {(1.0, 1.0), (0.6, 0.9)}


def test_an_endpoint_that_refuses_temperature_and_limits_its_rate_fails_no_rollout(tiny_model, capsys):
    limits = [error(429)] * 30

    async def refuse(body, app):
        if "temperature" in body:
            return error(400, "Unsupported value: 'temperature'.")
        return limits.pop() if limits else None

    with running_server(tiny_model, wrap=intercepting(refuse, "/v1/chat/completions")) as url:
        flags = ["--data", "data.jsonl", "--orchestrator.client.max-retries", "0", "--json", *SHORT]
        assert main(["eval", "--base-url", url, *flags]) == 0
    output = capsys.readouterr()
    assert not limits and "refuses temperature" in output.err
    assert [value for key, value in json.loads(output.out).items() if key.endswith("failed")] == [0]
