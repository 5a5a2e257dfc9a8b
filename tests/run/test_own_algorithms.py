"""A user's own loss and advantage, through the command."""

import shutil
from pathlib import Path

import pytest

from tests.support.runs import PLUGINS, rl

EXAMPLE = Path(__file__).parents[2] / "examples/my_algorithm.py"
OWN = PLUGINS / "own_algorithms.py"
LOSS, ADVANTAGE = "--trainer.loss.type", "--orchestrator.advantage-type"


def test_a_copy_of_the_defaults_trains_the_same_weights_and_an_edit_is_reported_at_a_resume(run, tmp_path):
    file = Path(shutil.copy(EXAMPLE, tmp_path))
    flags = [LOSS, f"{file}:loss", ADVANTAGE, f"{file}:advantage", "--ckpt"]
    runs = [run("built-in", "--max-steps", 3), run("own", "--max-steps", 3, *flags)]
    theirs, ours = ((each.succeeded().folder / "model/model.safetensors").read_bytes() for each in runs)
    assert ours == theirs
    assert all(row["grad_norm"] > 0 and "custom/capped" in row for row in runs[1].metrics)

    file.write_text(file.read_text().replace("cap=4.0", "cap=2.0"))
    resumed = run("own", "--max-steps", 4, *flags, "--ckpt.resume-step", 3).succeeded()
    assert f"content of {file}:loss (trainer.loss.type)" in resumed.output
    assert f"content of {file}:advantage (orchestrator.advantage_type)" in resumed.output


def test_an_advantage_that_fails_in_mid_run_loses_no_group(run, tmp_path):
    file = tmp_path / "mine.py"
    text = "def fn(rewards, rollouts):\n    return [r - 0.2 for r in rewards], {'best': max(rewards)}\n"
    flags = [ADVANTAGE, f"{file}:fn", "--max-steps", 3, "--async-level", 0, "--ckpt"]
    file.write_text(text)
    twin = run("twin", *flags).succeeded()
    assert twin.metrics[0]["custom/best"] >= twin.metrics[0]["reward/mean"]

    file.write_text(
        text.replace("    return", "    assert rollouts[0].origin.policy_version < 1\n    return")
    )
    failed = run("run", *flags)
    assert (failed.status, "mine.py, line 2" in failed.output, failed.saved_steps) == (1, True, [1])
    file.write_text(text)
    resumed = run("run", *flags, "--ckpt.resume-step", "latest").succeeded()
    assert [resumed.rollouts(step) for step in (2, 3)] == [twin.rollouts(step) for step in (2, 3)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([LOSS, "clipp"], "Did you mean clip"),
        ([LOSS, "nowhere.py:fn"], "There is no file nowhere.py"),
        ([LOSS, f"{OWN}:detached"], "has no gradient"),
        (["--trainer.loss.args.cap", 2], "trainer.loss.args"),
        ([ADVANTAGE, "grp"], "Did you mean grpo"),
        ([ADVANTAGE, f"{OWN}:one_number"], "must return a list of 8 numbers, but returned 1.0"),
        ([ADVANTAGE, f"{OWN}:z_scores"], "returned nan"),
        ([ADVANTAGE, f"{OWN}:misspelt"], "can only be given rewards, rollouts"),
        (["--orchestrator.length-penalty"], "needs its limit"),
        (["--orchestrator.length-penalty", '{"limit": 8, "margin": 9}'], "is over its limit"),
        (["--orchestrator.length-penalty.limit", 9000], "would never apply"),
        (["--orchestrator.length-penalty.limit", 9, ADVANTAGE, "maxrl"], "maxrl cannot take"),
        (["--orchestrator.length-penalty.limit", 9, "--algorithm", "sft"], "would ignore"),
    ],
)
def test_a_mistake_is_refused_without_a_model(flags, message):
    result = rl("--model-name", "any", "--dry-run", *flags)
    assert (result.status, message in result.output) == (2, True), result.output
