"""Whole runs in which an agent plays."""

import re
import sys
from pathlib import Path

import pytest

from rl.cli.eval.settings import resolve_eval_settings
from rl.cli.settings.resolve import resolve_settings
from rl.core.errors import UserError
from rl.orchestrator.environments.config import AgentConfig, CustomEnvironmentConfig
from tests.support.runs import PLUGINS, assert_twins, callbacks, launched, read_rows, rl, wait_for
from tests.support.stand_ins import Vllm, serving

AGENTS = PLUGINS / "agents_under_test.py"


@pytest.fixture
def data(tmp_path):
    (tmp_path / "problems.csv").write_text("prompt\n" + "".join(f"p{number}\n" for number in range(12)))
    return tmp_path / "problems.csv"


def test_branches_from_vllm_are_trained_as_they_were_sampled(runner_for, tiny_model, data, monkeypatch):
    monkeypatch.delenv("RL_SERVER_TOKEN")
    flags = ["--agent", f"{AGENTS}:parallel", "--data", data, "--reward", f"{AGENTS}:length"]
    flags += ["--max-steps", 1, "--orchestrator.seq-len", 256, "--orchestrator.sampling.temperature", 0.7]
    with serving(Vllm(tiny_model)) as server:
        result = runner_for(server.base_url)("run", *flags).succeeded()
    (row,) = result.metrics
    assert row["grad_norm"] > 0 and row["mismatch_kl"] < 1e-8 and row["rollouts/trained"] == 8
    turns = [
        turn for each in result.rollouts(1) for branch in each["branches"] for turn in branch["messages"]
    ]
    assert row["tokens/trainable"] == sum(turn.get("tokens", 0) for turn in turns)


def test_parallel_calls_resume_as_their_twin_across_a_kill(run, shared_server, tiny_model, data, tmp_path):
    flags = ["--agent", f"{AGENTS}:parallel", "--data", data, "--reward", f"{AGENTS}:length"]
    flags += ["--max-steps", 3, "--ckpt.interval", 1, "--eval.interval", 3, "--eval.holdout", 0.25]
    flags += ["--async-level", 1, "--orchestrator.seq-len", 256, "--trainer.threads", 1]
    with launched(
        run.args("run", *flags, *callbacks(("PauseAt", {"steps": [2]}))), tmp_path / "log"
    ) as first:
        wait_for(lambda: (tmp_path / "run/paused").exists() or first.poll() is not None)
        assert first.poll() is None, (tmp_path / "log").read_text()
        wait_for((tmp_path / "run/checkpoints/step_1").exists)
        first.kill()
    flags += callbacks(("PauseAt", {}))
    resumed = run("run", *flags, "--ckpt.resume-step", "latest").succeeded()
    twin = run("twin", *flags).succeeded()
    assert_twins(resumed.folder, twin.folder, 3)
    assert twin.saved(3, "manifest.json")["exact"]
    assert [len(row["branches"]) for row in twin.rollouts(3)] == [3] * 8

    samples = tmp_path / "samples.jsonl"
    own = ["--data", data, "--reward", f"{AGENTS}:length", "--samples", samples]
    task = [f"@{twin.folder / 'config.toml'}", "--base-url", shared_server, "--model-name", tiny_model]
    rl("eval", *task, *own).succeeded()
    assert {len(row["branches"]) for row in read_rows(samples)} == {3}
    assert 0 < read_rows(samples)[0]["branches"][0]["messages"][1]["tokens"] <= 4
    # The saved agent stays, although --reward by itself means the qa environment.
    settings = resolve_eval_settings([str(twin.folder), "--reward", "exact"], trust_code=False)
    assert settings.config.orchestrator.environment.args.agent == f"{AGENTS}:parallel"

    shown = rl("buffer", "show", twin.folder, "--min-attempts", 1, "--limit", 1).succeeded().output
    labels = re.findall(r"^ {4,6}(Branch.*|\d\. \w+)", shown, re.M)
    assert labels[7:11] == ["Branch 2, after message 2 of branch 1", "3. user", "4. assistant", "Branch 3"]

    examples = ["--algorithm", "sft", "--orchestrator.offline.data", twin.folder]
    refused = rl("--model-name", tiny_model, *flags[:6], *examples, "--output-dir", tmp_path / "sft")
    assert refused.status == 2 and "an agent's" in refused.output


def environment(*flags):
    return resolve_settings(["--model-name", "any", *map(str, flags)]).config.orchestrator.environment


@pytest.mark.parametrize(
    ("given", "function", "command"),
    [
        ("my_agent.py:run", "my_agent.py:run", None),
        ("my folder/agent.py:run", "my folder/agent.py:run", None),
        ("package.agent:run", "package.agent:run", None),
        ("python 'my agent.py' --fast", None, ["python", "my agent.py", "--fast"]),
        ("<python>:run", "<python>:run", None),
        ("./agent.sh", None, ["./agent.sh"]),
    ],
)
def test_the_flag_takes_a_function_or_a_command_in_the_place_of_a_files(given, function, command, tmp_path):
    file = tmp_path / "run.toml"
    file.write_text('[orchestrator.environment]\nid = "agent"\nargs = { command = "old", max_calls = 3 }')
    args = environment(f"@{file}", "--agent", given, "--data", "rows.csv").args
    assert (args.agent, args.command, args.max_calls) == (function, command, 3)
    assert environment(f"@{file}", "--data", "rows.csv").args.command == ["old"]


def test_the_agent_may_stand_beside_the_id(tmp_path):
    file, data = tmp_path / "run.toml", ["--data", "rows.csv"]
    file.write_text('[orchestrator.environment]\nid = "agent"\ncommand = "old"\nargs = { max_calls = 3 }')
    assert environment(f"@{file}", *data).args.command == ["old"]
    args = environment(f"@{file}", "--agent", "a.py:run", *data).args
    assert (args.agent, args.command, args.max_calls) == ("a.py:run", None, 3)
    assert environment("--orchestrator.environment.agent", "a.py:run", *data).args.agent == "a.py:run"
    file.write_text('[[orchestrator.environment]]\nid = "agent"\nagent = "a.py"\nargs.dataset_name = "rows"')
    assert environment(f"@{file}")[0].args.agent == "a.py"


def test_the_users_own_module_named_agent_still_wins(tmp_path, monkeypatch):
    flags = ["--orchestrator.environment.id", "agent", "--orchestrator.environment.args.dataset-name", "rows"]
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "agent", raising=False)
    module = Path(tmp_path, "agent.py")
    module.write_text("def run(client): ...")
    with pytest.raises(UserError, match="give either agent"):
        environment(*flags)
    assert isinstance(environment(*flags, "--orchestrator.environment.args.agent", "agent:run"), AgentConfig)
    module.write_text("def load_environment(dataset_name): ...")
    assert isinstance(environment(*flags), CustomEnvironmentConfig)
