"""Whole runs with the guided buffer, on problems that the tiny model can only solve with help."""

import json
import shutil
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from statistics import fmean

import pytest
from datasets import load_from_disk

from tests.support.runs import Result, assert_twins, callbacks, rl
from tests.support.server import running_server
from tests.support.tables import table_cache, write_grader, write_jsonl  # noqa: F401

GRADER = """
    def grade(completion, answer):
        return float(completion.startswith(answer) and ord(completion[-1:] or "!") % 2 == 0)
"""


@pytest.fixture
def flags(tmp_path):
    rows = [
        {"prompt": f"say {index}", "answer": "qz" if index % 3 else "", "worked": "qzqz"}
        for index in range(6)
    ]
    grader = write_grader(tmp_path, GRADER)
    task = ["--data", write_jsonl(tmp_path / "rows.jsonl", rows), "--reward", grader, "--max-steps", 10]
    return [*task, "--buffer.type", "guided", "--buffer.solution-column", "worked", "--ckpt.interval", 1]


def all_rollouts(result):
    return [row for step in range(1, 11) for row in result.rollouts(step)]


@pytest.mark.parametrize("async_level", [0, 2])
def test_a_run_with_help_replay_and_early_stops_equals_its_twin(run, flags, async_level):
    flags += ["--async-level", async_level, "--buffer.exploration", 0.5]
    twin = run("twin", *flags).succeeded()
    events = ("buffer/helped", "buffer/replayed", "rollouts/not_sampled")
    latest = [max(row["step"] for row in twin.metrics if row.get(name)) for name in events]
    for step in {1, *(max(1, step - 1 - async_level) for step in latest)}:
        assert_twins(run.resume(f"from{step}", twin, step, *flags).folder, twin.folder, 10)


def test_what_had_help_is_trained_and_kept_apart_everywhere(run, flags, tmp_path):
    result = run("run", *flags, "--async-level", 0, "--eval.holdout", 0.3, "--eval.interval", 5).succeeded()
    helped = [row for row in all_rollouts(result) if "help_tokens" in row]
    assert all(row["completion"].startswith("qzqz"[: row["help_tokens"]]) for row in helped)
    assert all(row["help_tokens"] + row["tokens"] <= 4 for row in helped)
    assert any(row["advantage"] > 0 for row in helped)
    on_policy = [row for row in result.metrics if row.get("buffer/helped") and not row["buffer/replayed"]]
    assert max(row["mismatch_kl"] for row in on_policy if "mismatch_kl" in row) < 1e-6
    assert not any(
        "qz" in path.read_text().replace('"answer": "qz"', "") for path in result.folder.glob("evals/*")
    )
    for metrics in result.metrics[1:]:
        rows = [row for row in result.rollouts(metrics["step"]) if row["status"] != "replayed"]
        assert len(rows) + metrics.get("rollouts/not_sampled", 0) == 8
        for key, had_help in (("reward/mean", False), ("help/reward/mean", True)):
            chosen = groupby((row for row in rows if ("help_tokens" in row) == had_help), itemgetter("draw"))
            means = [fmean(row["reward"] for row in group) for _, group in chosen]
            assert metrics.get(key) == (pytest.approx(fmean(means)) if means else None)
        assert metrics["reward/mean"] == pytest.approx(metrics["reward/sampled_mean"])

    buffer = load_from_disk(result.folder / "checkpoints/step_10/buffer")
    assert {row["reward_mean"] for row in buffer if row["answer"]} == {0}
    assert "Left out" not in rl("regrade", result.folder, "--out", tmp_path / "again").succeeded().output
    assert list(load_from_disk(tmp_path / "again")["reward_recent"]) == list(buffer["reward_recent"])
    shown = rl("buffer", "show", result.folder, "--problem", helped[0]["problem_id"]).succeeded()
    assert "tokens of help" in shown.output
    offline = ["--algorithm", "sft", "--orchestrator.offline.data", result.folder, "--max-steps", 1]
    imitated = rl(
        "--model-name", result.folder / "model", *flags[:4], *offline, "--output-dir", tmp_path / "sft"
    )
    assert f"{len(helped)} that had help" in imitated.succeeded().output


def test_it_streams_and_goes_on_under_another_type_with_what_was_in_flight(run, flags):
    streaming = ["--orchestrator.schedule", "streaming", "--async-level", 2]
    first = run("run", *flags, *streaming, *callbacks(("StopAt", {"step": 8}))).succeeded()
    assert any("help_tokens" in row for step in range(1, 9) for row in first.rollouts(step))
    second = run("run", *flags[:6], "--buffer.type", "simple", "--ckpt.resume-step", 8).succeeded()
    buffer = load_from_disk(second.folder / "checkpoints/step_10/buffer")
    assert {row["reward_mean"] for row in buffer if row["answer"]} == {0}


def test_a_solution_too_short_to_share_soon_stops_being_brought_back(run, flags, tmp_path):
    data = write_jsonl(tmp_path / "short.jsonl", [{"prompt": "say", "answer": "qz", "worked": "q"}])
    result = run("run", *flags, "--data", data, "--async-level", 0, "--max-steps", 4).succeeded()
    assert not any(row["buffer/helped"] for row in result.metrics)
    states = [json.loads(result.saved(step, "state/buffer/state.json")["own"]) for step in range(1, 5)]
    assert states[0]["hard"] and not all(state["hard"] for state in states)


def test_the_next_stage_begins_with_help_for_what_failed_in_this_one(run, flags, tmp_path):
    first = run("first", *flags).succeeded()
    second = rl(
        "stage", first.folder, "--output-dir", tmp_path / "second", "--max-reward", 0, "--max-steps", 1
    )
    rows = Result(second.succeeded().status, "", tmp_path / "second").rollouts(1)
    assert {"help_tokens" in row for row in rows} == {True, False}


def test_a_buffer_of_format_1_goes_on_as_guided(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "fixtures/format_1", tmp_path / "copy"))
    monkeypatch.setenv("RL_SERVER_TOKEN", "test-token")
    old = load_from_disk("run/checkpoints/step_2/buffer")
    with running_server(Path("run/checkpoints/step_2/model")) as base_url:
        flags = ["--max-steps", 5, "--buffer.type", "guided", "--orchestrator.client.base-url", base_url]
        rl("--output-dir", "run", "--ckpt.resume-step", 2, *flags).succeeded()
    new = load_from_disk("run/checkpoints/step_5/buffer")
    assert sum(new["attempts"]) > sum(old["attempts"]) > 0
    state = json.loads(Result(0, "", Path("run")).saved(5, "state/buffer/state.json")["own"])
    from_history = {row for row, batch, *_ in state["examples"] if batch == 0}
    assert from_history == {row for row, attempts in enumerate(old["attempts"]) if attempts}


def test_groups_stay_whole_where_equal_rewards_teach_unless_the_user_says_otherwise(run, flags):
    flags += ["--orchestrator.length-penalty.coef", 0.1, "--max-steps", 4]
    for name, more, stops in (("unset", [], False), ("set", ["--buffer.stop-early"], True)):
        assert (
            any("rollouts/not_sampled" in row for row in run(name, *flags, *more).succeeded().metrics)
            == stops
        )


AGENT = ["--orchestrator.environment.id", "agent", "--orchestrator.environment.args.command", '["true"]']


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--algorithm", "ppo", "--buffer.capacity", 5], "needs --buffer.replay"),
        (AGENT, "An agent gets no help"),
        (["--algorithm", "ppo", "--orchestrator.rollouts-per-example", 1], "how a group's rewards differ"),
        (["--buffer.stop-early", "--orchestrator.rollouts-per-example", 2], "3 rollouts or more"),
        (["--buffer.stop-early", "--orchestrator.advantage-type", "own.py:four"], "a list of 2 numbers"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(run, flags, more, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text("def four(rewards): return [0.0] * 4")
    result = run("run", *flags, *more)
    assert result.status == 2 and message in result.output
