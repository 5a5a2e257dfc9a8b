"""Training in stages: saved buffers as datasets, and the hand-over to the next run."""

import json
import shlex
from pathlib import Path

import pytest
from datasets import Dataset, load_from_disk

from tests.support.runs import read_rows, rl

CONFIGS = Path(__file__).parents[2] / "configs" / "reverse_text"
TEXTS = [f"{first} {second}" for first in ("cat", "dog", "sun", "sea") for second in ("red", "old", "big")]


@pytest.fixture
def command(tiny_model, shared_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RL_SERVER_TOKEN", "test-token")
    files = ["--trainer", "@", CONFIGS / "train.toml", "--orchestrator", "@", CONFIGS / "orch.toml"]
    tiny = ["--model-name", tiny_model, "--orchestrator.client.base-url", shared_server]
    small = ["--orchestrator.batch-size", 8, "--orchestrator.rollouts-per-example", 4]
    return lambda *flags: rl(*files, *tiny, *small, "--log.level", "debug", *flags).succeeded()


def data(name):
    return "--orchestrator.environment.args", json.dumps({"dataset_name": str(name)})


def test_each_buffer_saves_and_resumes_in_one_folder_and_a_marked_dataset_starts_a_pool(command):
    for kind, key in [("simple", None), ("online-difficulty", "reward"), ("difficulty-pool", "difficulty")]:
        command("--orchestrator.buffer.type", kind, "--max-steps", 5, "--ckpt")
        command("--orchestrator.buffer.type", kind, "--max-steps", 10, "--ckpt.resume-step", 5)
        for step in (5, 10):
            rows = load_from_disk(f"outputs/checkpoints/step_{step}/buffer")
            assert set(rows["rollouts"]) == {"[]"}
            tried = [json.loads(row["metadata"]) for row in rows if row["attempts"]]
            assert sum(rows["attempts"]) >= 2 * step
            assert all(key in metadata if key else metadata == {} for metadata in tried)

    marks = [json.dumps({"difficulty": "easy" if index % 2 else "normal"}) for index in range(12)]
    Dataset.from_dict({"prompt": TEXTS, "metadata": marks, "rollouts": ["[]"] * 12}).save_to_disk("marked")
    flags = ["--orchestrator.buffer.type", "difficulty-pool", "--max-steps", 10, *data("marked")]
    assert "6 easy" in command(*flags, "--no-orchestrator.buffer.from-scratch").output


def test_a_new_run_can_read_a_checkpoint_of_the_folder_that_it_reuses(command):
    Dataset.from_dict({"prompt": TEXTS}).save_to_disk("texts")
    command(*data("texts"), "--max-steps", 2, "--ckpt")
    stage_two = [*data("outputs/checkpoints/step_2/buffer"), "--no-buffer.from-scratch", "--ckpt"]
    command(*stage_two, "--max-steps", 2)
    command(*stage_two, "--max-steps", 3, "--ckpt.resume-step", "latest")
    assert sum(load_from_disk("outputs/checkpoints/step_3/buffer")["attempts"]) == 2 * 2 + 3 * 2


def test_stage_and_the_command_that_filter_prints_start_the_same_run(command):
    Dataset.from_dict({"prompt": TEXTS}).save_to_disk("texts")
    command(*data("texts"), "--max-steps", 3, "--ckpt")
    before = load_from_disk("outputs/checkpoints/step_3/buffer")
    unsolved = {row["problem_id"] for row in before if not row["attempts"]}
    solved = ["--drop-solved", "--solved-at", 0]

    assert "Kept 6" in rl("stage", "outputs", *solved, "--output-dir", "two", "--dry-run").succeeded().output
    assert not Path("two").exists()
    staged = rl("stage", "outputs", *solved, "--output-dir", "two", "--max-steps", 1).succeeded()
    assert "Kept 6 of 12" in staged.output and "KL reference" in staged.output
    assert set(load_from_disk("two/checkpoints/step_1/buffer")["problem_id"]) == unsolved
    assert [stage["step"] for stage in json.loads(Path("two/model/lineage.json").read_text())] == [3, 1]

    printed = rl("buffer", "filter", "outputs", "kept.jsonl", *solved).succeeded().output.splitlines()[-1]
    rl(*shlex.split(printed)[1:], "--max-steps", 1).succeeded()
    assert read_rows(Path("kept-run/rollouts/step_1.jsonl")) == read_rows(Path("two/rollouts/step_1.jsonl"))


def test_stage_needs_a_checkpoint(run):
    folder = run("plain", "--max-steps", 1).succeeded().folder
    refused = rl("stage", folder, "--output-dir", run.root / "two")
    assert (refused.status, "--ckpt" in refused.output) == (2, True)
    assert not (run.root / "two").exists()
