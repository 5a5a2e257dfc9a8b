"""Whole runs with several turns and several environments."""

import json
from pathlib import Path

import pytest
from datasets import load_from_disk

from tests.support.runs import assert_twins, rl

ROOT = Path(__file__).parents[2]
GAME = """
import rl

class Dice(rl.Environment):
    max_turns = 3

    def dataset(self):
        return [{"prompt": str(number)} for number in range(30)]

    def respond(self, episode):
        episode.state["total"] = episode.state.get("total", 0) + sum(episode.completion_ids) % 7
        return str(episode.rng.randrange(100))

    def score(self, episode):
        return episode.state["total"]

def load_environment():
    return Dice()
"""


def test_two_environments_resume_as_their_twin_and_go_on_to_a_stage(run, tmp_path):
    (tmp_path / "dice.py").write_text(GAME)
    (tmp_path / "texts.csv").write_text("prompt\n" + "".join(f"a {number}\n" for number in range(30)))
    texts = {"id": "reverse-text", "args": {"dataset_name": str(tmp_path / "texts.csv")}}
    flags = ["--orchestrator.environment", json.dumps([{"id": str(tmp_path / "dice.py")}, texts])]
    flags += ["--ckpt", "--eval.interval", 2, "--eval.holdout", 0.2]
    twin = run("twin", *flags, "--max-steps", 4).succeeded()
    run("broken", *flags, "--max-steps", 2).succeeded()
    resumed = run("broken", *flags, "--max-steps", 4, "--ckpt.resume-step", "latest").succeeded()
    assert_twins(resumed.folder, twin.folder, 4)

    two = tmp_path / "two"
    rl("stage", twin.folder, "--min-attempts", 1, "--output-dir", two).succeeded()
    before, after = (load_from_disk(each / "checkpoints/step_4/buffer") for each in (twin.folder, two))
    assert list(after["problem_id"]) == [row["problem_id"] for row in before if row["attempts"]]
    assert sum(after["attempts"]) == 2 * sum(before["attempts"])
    # The same weights, seeds and held-out problems, so the same figures.
    last = {key: value for key, value in twin.metrics[-1].items() if key.startswith("eval/")}
    first = json.loads((two / "metrics.jsonl").read_text().splitlines()[0])
    assert {"eval/env/dice/reward/mean", "eval/env/reverse-text/reward/mean"} < set(last)
    assert {key: first[key] for key in last} == last

    again = rl("eval", twin.folder, "--json").succeeded()
    assert json.loads(again.output.splitlines()[-1]) == last


@pytest.fixture
def example(tiny_model, shared_server, tmp_path, monkeypatch):
    """Runs a shipped config, made small."""
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("RL_SERVER_TOKEN", "test-token")
    tiny = ["--model-name", tiny_model, "--orchestrator.client.base-url", shared_server]
    tiny += ["--orchestrator.batch-size", 8, "--orchestrator.rollouts-per-example", 4]
    tiny += ["--orchestrator.sampling.max-tokens", 4, "--orchestrator.seq-len", 512]

    def run_example(name, folder, *flags):
        files = ["--trainer", f"@configs/{name}/train.toml", "--orchestrator", f"@configs/{name}/orch.toml"]
        rl(*files, *tiny, "--output-dir", tmp_path / folder, *flags).succeeded()
        return tmp_path / folder

    return run_example


def test_the_multi_turn_example_resumes_as_its_twin(example):
    twin = example("list_game", "twin", "--ckpt", "--max-steps", 4)
    example("list_game", "broken", "--ckpt", "--max-steps", 2)
    assert_twins(example("list_game", "broken", "--max-steps", 4, "--ckpt.resume-step", 2), twin, 4)


@pytest.mark.parametrize("name", ["csv_task", "custom_reward", "calculator"])
def test_every_rollout_of_a_shipped_example_gets_a_reward(example, name):
    folder = example(name, "run", "--max-steps", 1, "--eval.holdout", 0.2, "--eval.num-examples", 2)
    rows = [json.loads(line) for line in (folder / "rollouts/step_1.jsonl").read_text().splitlines()]
    assert len(rows) == 8 and all(row["reward"] is not None for row in rows)
