import shutil

import pytest

from rl.cli.report.branch import copy_parent_history
from rl.cli.report.contents import contents
from rl.cli.report.run_files import RunFiles
from tests.support.watching import write_regraded_run


def test_a_branch_shows_its_parents_history_even_once_the_parent_is_gone(run):
    parent = run("parent", "--max-steps", 3, "--ckpt.interval", 1, "--eval.interval", 1).succeeded()
    flags = [
        "--max-steps",
        4,
        "--eval.interval",
        4,
        "--ckpt.resume-from",
        parent.folder / "checkpoints/step_2",
    ]
    branch = run("branch", *flags, "--trainer.optim.lr", 0.01).succeeded()
    rows = parent.metrics[:3] + branch.metrics
    shutil.rmtree(parent.folder)
    report = contents([branch.folder])
    (shown,) = report["runs"]
    assert shown["curves"]["reward/mean"]["x"] == [1, 2, 3, 4]
    assert shown["curves"]["reward/mean"]["y"] == pytest.approx(
        [row["reward/mean"] for row in rows[1:]], rel=1e-5
    )
    assert [(row["base"], row["other"]) for row in report["comparisons"]] == [
        ("branch, step 0", "branch, step 4"),
        ("branch, step 2", "branch, step 4"),
    ]
    first, last = (rows[index]["eval/reward/mean"] for index in (0, -1))
    assert f"Held-out reward  {first:.3f} -> {last:.3f} (steps 0 and 4)" in branch.output
    note = "Steps up to 2 are those of the run that this one branched from."
    assert shown["notes"] == [note] and note in branch.output


def test_a_branch_of_a_lone_checkpoint_says_that_it_lacks_the_earlier_steps(run, tmp_path):
    parent = run("parent", "--max-steps", 1, "--ckpt").succeeded()
    lone = shutil.move(parent.folder / "checkpoints/step_1", tmp_path / "lone")
    branch = run("branch", "--max-steps", 2, "--ckpt.resume-from", lone).succeeded()
    assert "started from a checkpoint of step 1, and has no record of earlier steps" in branch.output


def test_only_the_evaluations_that_get_compared_are_copied(tmp_path):
    write_regraded_run(tmp_path / "parent")
    copy_parent_history(tmp_path / "parent/checkpoints/step_7", 7, tmp_path / "branch")
    files = RunFiles(tmp_path / "branch")
    assert (files.eval_steps(), files.metrics()[-1]["step"]) == ([0, 4, 6], 7)


def test_a_link_that_leads_out_of_the_parent_is_not_copied(tmp_path, caplog):
    write_regraded_run(tmp_path / "parent")
    (tmp_path / "private.jsonl").write_text('{"prompt": "private"}\n')
    link = tmp_path / "parent/evals/step_0.jsonl"
    link.unlink()
    link.symlink_to(tmp_path / "private.jsonl")
    copy_parent_history(tmp_path / "parent/checkpoints/step_4", 4, tmp_path / "branch")
    assert RunFiles(tmp_path / "branch").eval_steps() == [2, 4]
    assert f"{link} leads out of that run's folder" in caplog.text
