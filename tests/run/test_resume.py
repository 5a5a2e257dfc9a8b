"""What a resume finds, says, applies and refuses."""

import fcntl
import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support.faults import intercepting
from tests.support.models import build_model
from tests.support.runs import LETTERS, assert_twins, read_rows, rl
from tests.support.server import running_server

RESUME = ["--max-steps", 4, "--ckpt.resume-step", "latest"]


@pytest.fixture
def saved(run):
    return run("run", "--max-steps", 2, "--ckpt.interval", 1).succeeded()


def test_damage_to_any_one_file_is_named_and_latest_falls_back(run, saved):
    checkpoint = saved.folder / "checkpoints/step_2"
    files = [path for path in checkpoint.rglob("*") if path.is_file()]
    assert len(files) > 15
    for path in files:
        whole = path.read_bytes()
        for damage in (lambda file: file.write_bytes(file.read_bytes()[:-1]), Path.unlink):
            damage(path)
            refused = run("run", "--ckpt.resume-step", 2, "--dry-run")
            assert refused.status == 2
            assert path.relative_to(checkpoint).as_posix() in refused.output
            path.write_bytes(whole)

    (checkpoint / "model/model.safetensors").write_bytes(b"")
    resumed = run("run", *RESUME).succeeded()
    assert "model/model.safetensors has 0 bytes" in resumed.output
    assert_twins(resumed.folder, run("twin", "--max-steps", 4, "--ckpt").folder, 4)


def test_a_rewind_sets_later_work_aside_and_logs_each_step_and_evaluation_once(run):
    flags = ["--ckpt.interval", 5, "--eval.interval", 2]
    first = run("run", "--max-steps", 8, *flags).succeeded()
    with (first.folder / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 9, "cut sho')
    resumed = run("run", "--max-steps", 10, *flags, "--ckpt.resume-step", 5).succeeded()
    assert [row["step"] for row in resumed.metrics] == list(range(11))
    assert [row["step"] for row in resumed.metrics if "eval/reward/mean" in row] == [0, 2, 4, 6, 8, 10]
    (aside,) = resumed.folder.glob("previous/*")
    assert (aside / "checkpoints/step_8/manifest.json").exists()
    assert len((aside / "metrics.jsonl").read_text().splitlines()) == 4
    assert [row["step"] for row in read_rows(resumed.folder / "history.jsonl")] == [0, 5]


def test_a_new_learning_rate_takes_effect_and_is_shown_before_and_after(run, saved):
    resumed = run("run", *RESUME, "--trainer.optim.lr", 0).succeeded()
    assert "trainer.optim.lr: 0.003 -> 0.0" in resumed.output
    weights = [
        (saved.folder / f"checkpoints/step_{step}/model/model.safetensors").read_bytes() for step in (2, 4)
    ]
    assert weights[0] == weights[1]
    assert {"key": "max_steps", "before": 2, "after": 4} in read_rows(saved.folder / "history.jsonl")[-1][
        "changes"
    ]


def test_a_new_max_steps_announces_the_new_curve(run):
    run("run", "--max-steps", 2, "--ckpt", "--trainer.scheduler.type", "linear").succeeded()
    resumed = run("run", *RESUME, "--trainer.scheduler.type", "linear").succeeded()
    assert "new curve. At step 3: 0 -> 0.0015" in resumed.output
    assert resumed.metrics[2]["lr"] == pytest.approx(0.0015)


def test_edits_to_the_data_and_the_grader_are_reported_and_the_saved_problems_stay(run):
    data, grader = run.root / "data.jsonl", run.root / "grade.py"
    data.write_text('{"prompt": "old"}\n')
    grader.write_text("def grade(completion):\n    return len(set(completion))\n")
    task = ["--data", data, "--reward", f"{grader}:grade"]
    run("run", *task, "--max-steps", 1, "--ckpt").succeeded()
    data.write_text('{"prompt": "new"}\n')
    grader.write_text("def grade(completion):\n    return -1.0\n")

    resumed = run("run", *task, *RESUME).succeeded()
    for words in (f"content of {data}", f"content of {grader}", "--ckpt.skip-buffer"):
        assert words in resumed.output
    assert "old" in json.dumps(resumed.rollouts(4)[0]["prompt"])
    assert resumed.metrics[-1]["reward/mean"] == -1


def test_a_moved_run_resumes_from_its_own_config(run, saved):
    moved = saved.folder.rename(run.root / "moved")
    rl("--output-dir", moved, *RESUME).succeeded()
    assert_twins(moved, run("twin", "--max-steps", 4, "--ckpt").folder, 4)


def test_a_run_that_starts_from_its_own_folders_model_resumes_with_the_same_command(run, saved):
    shutil.copytree(saved.folder / "model", run.root / "start")
    flags = ["--ckpt", "--trainer.loss.kl-coef", 0.1]
    twin = run("twin", *flags, "--model-name", run.root / "start", "--max-steps", 4).succeeded()
    run("run", *flags, "--model-name", saved.folder / "model", "--max-steps", 2).succeeded()
    run("run", *flags, "--model-name", saved.folder / "model", "--max-steps", 3, *RESUME[2:]).succeeded()
    moved = saved.folder.rename(run.root / "moved")
    rl("--output-dir", moved, *RESUME).succeeded()
    assert read_rows(moved / "metrics.jsonl")[-1]["kl"] == twin.metrics[-1]["kl"] > 0


def test_a_lost_starting_model_matters_only_to_the_kl_penalty(run, tiny_model):
    start = shutil.copytree(tiny_model, run.root / "start")
    run("run", "--model-name", start, "--max-steps", 2, "--ckpt").succeeded()
    build_model(start, seed=1)
    refused = run("run", "--model-name", start, *RESUME, "--trainer.loss.kl-coef", 0.1)
    assert (refused.status, "The loss needs the starting model" in refused.output) == (2, True)
    shutil.rmtree(start)
    resumed = run("run", "--model-name", start, *RESUME, "--ckpt.keep", 1).succeeded()
    twin = run("twin", "--max-steps", 4).succeeded()
    weights = "model/model.safetensors"
    assert (resumed.folder / weights).read_bytes() == (twin.folder / weights).read_bytes()


def test_what_cannot_work_is_refused_before_anything_moves(run, saved):
    for flags, words in [
        (["--model-name", build_model(run.root / "other", seed=1)], "cannot change the model"),
        (["--trainer.optim.type", "sgd"], "--ckpt.skip-optimizer"),
        (["--orchestrator.environment.id", "reverse-text"], "--ckpt.skip-buffer"),
        (["--eval.holdout", 0.3], "--ckpt.skip-buffer"),
        (["--ckpt.resume-step", 3], "It has steps 1, 2"),
    ]:
        refused = run("run", *RESUME, *flags)
        assert (refused.status, words in refused.output) == (2, True), refused.output
    assert not (saved.folder / "previous").exists()


def test_skip_buffer_counts_the_dropped_queue_and_skip_optimizer_starts_afresh(run, saved):
    flags = ["--ckpt.skip-buffer", "--ckpt.skip-optimizer", "--orchestrator.environment.id", "reverse-text"]
    resumed = run("run", *RESUME, *flags, "--orchestrator.sampling.max-tokens", 16).succeeded()
    assert resumed.saved(4, "progress.json")["groups_dropped"] == {"skip_buffer": 2}
    assert {(row["policy_version"], row["draw"]) for row in resumed.rollouts(3)} == {(2, 6), (2, 7)}
    state = load_file(resumed.folder / "checkpoints/step_4/state/optimizer/optimizer.safetensors")
    assert {float(value) for name, value in state.items() if name.endswith(".step")} == {2}


def test_queued_batches_train_as_sampled_under_a_new_level_size_and_buffer(runner_for, tiny_model):
    requests = []

    async def note(body, app):
        requests.append(body["seed"])

    with running_server(tiny_model, wrap=intercepting(note)) as base_url:
        run = runner_for(base_url)
        run("run", "--max-steps", 1, "--async-level", 2, "--ckpt").succeeded()
        changes = ["--async-level", 0, "--orchestrator.batch-size", 4, "--buffer.type", "difficulty-pool"]
        resumed = run("run", *RESUME, *changes).succeeded()
    assert [len(resumed.rollouts(step)) for step in (2, 3, 4)] == [8, 8, 4]
    assert [resumed.rollouts(step)[0]["policy_version"] for step in (2, 3, 4)] == [0, 0, 3]
    assert len(requests) == len(set(requests)) == 3 * 8 + 4


def test_resume_from_continues_another_run_and_leaves_it_alone(run, saved):
    flags = ["--max-steps", 4, "--ckpt.resume-from", saved.folder / "checkpoints/step_1"]
    branch, twin = run("branch", *flags).succeeded(), run("twin", "--max-steps", 4).succeeded()
    assert [row["loss"] for row in branch.metrics] == [row["loss"] for row in twin.metrics[1:]]
    assert saved.saved_steps == [1, 2]


def test_resuming_a_finished_run_says_so_and_changes_nothing(run, saved):
    resumed = run("run", "--max-steps", 2, "--ckpt.resume-step", "auto").succeeded()
    assert "already finished" in resumed.output and "changes" not in resumed.output
    assert len(read_rows(saved.folder / "history.jsonl")) == 1
    shutil.rmtree(saved.folder / "model")
    run("run", "--max-steps", 2, "--ckpt.resume-step", "auto").succeeded()
    assert (saved.folder / "model/model.safetensors").exists()


def test_a_finished_run_lists_the_changes_that_it_did_not_use(run, tmp_path):
    task = Path(shutil.copy(LETTERS, tmp_path))
    flags = ["--max-steps", 1, "--ckpt.resume-step", "auto", "--orchestrator.environment.id", task]
    run("run", *flags).succeeded()
    task.write_text(task.read_text() + "# Edited.\n")
    output = run("run", *flags, "--trainer.optim.lr", 0.001).succeeded().output
    expected = [
        "Nothing was trained",
        "trainer.optim.lr: 0.003 -> 0.001",
        f"content of {task}",
        "--output-dir",
    ]
    assert [part for part in expected if part not in output] == []


def test_a_folder_has_one_writer(run, saved):
    with (saved.folder / ".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        refused = run("run", *RESUME)
    assert (refused.status, "Another run" in refused.output) == (2, True)


def test_a_copied_runs_config_resumes_the_copy(run, saved):
    copy = shutil.copytree(saved.folder, run.root / "copy")
    rl(f"@{copy / 'config.toml'}", "--max-steps", 3, "--ckpt.resume-step", 1).succeeded()
    assert (copy / "checkpoints/step_3").exists()
    assert saved.saved_steps == [1, 2]


def test_a_resume_without_files_points_out_a_later_launchs_settings(run, saved):
    run("run", *RESUME, "--trainer.optim.lr", 0.5).succeeded()
    resumed = rl("--output-dir", saved.folder, "--ckpt.resume-step", 1, "--dry-run").succeeded()
    assert "trainer.optim.lr = 0.5" in resumed.output


def test_checkpoints_that_are_linked_to_another_disk_stay_there(run):
    disk = run.root / "disk"
    disk.mkdir()
    (run.root / "run").mkdir()
    (run.root / "run/checkpoints").symlink_to(disk)
    assert "Set aside" not in run("run", "--max-steps", 2, "--ckpt").succeeded().output
    again = run("run", "--max-steps", 1, "--ckpt").succeeded()
    assert sorted(path.name for path in disk.iterdir()) == ["previous", "step_1"]
    (aside,) = again.folder.glob("previous/*/checkpoints/step_2")
    assert aside.resolve().is_relative_to(disk) and (aside / "manifest.json").exists()


def test_a_resume_on_another_kind_of_cpu_says_that_the_bits_may_differ(run, saved, monkeypatch):
    assert "bits may differ" not in run("run", "--max-steps", 3, *RESUME[2:]).succeeded().output
    monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", lambda: "ZVECTOR")
    assert "with ZVECTOR, so the bits may differ" in run("run", *RESUME).succeeded().output
