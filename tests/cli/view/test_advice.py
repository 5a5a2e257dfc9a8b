import re
import shutil
from types import SimpleNamespace

import pytest

from tests.support.runs import rl
from tests.support.watching import batch_of, row_of, write_rows


def notes(capsys):
    return capsys.readouterr().err.splitlines()


def feed(watch, steps, **changes):
    for step in steps:
        watch.on_step(batch_of(step), row_of(step, **changes))


@pytest.mark.parametrize(
    ("trouble", "setting"),
    [
        ({"reward__no_spread_share": 0.7}, "--orchestrator.rollouts-per-example (now 8)"),
        ({"completion__truncated_share": 0.7}, "--orchestrator.sampling.max-tokens (now 9)"),
        ({"entropy": 0.05}, "--trainer.loss.entropy-coef"),
        ({"mismatch_kl": 0.05}, "--orchestrator.sampling.temperature"),
        ({"mismatch_kl": 0.3, "policy_lag__max": 1}, "--async-level (now 1)"),
        ({"mismatch_kl": 0.3, "policy_lag__max": 5, "buffer__replayed": 2}, "--no-buffer.replay"),
    ],
)
def test_lasting_trouble_is_named_once_with_a_real_setting(watching, capsys, trouble, setting):
    buffer = "guided" if "buffer__replayed" in trouble else "simple"
    with watching("--orchestrator.sampling.max-tokens", 9, "--buffer.type", buffer) as watch:
        feed(watch, range(1, 12))
        feed(watch, [12], **trouble)
        feed(watch, range(13, 25))
        assert notes(capsys) == []
        feed(watch, range(25, 60), **trouble)
    (note,) = notes(capsys)
    assert setting in note
    for flag in re.findall(r" (--[\w.-]*\w)", note):
        assert flag in rl("--complete", flag).output.split()


@pytest.mark.parametrize(("algorithm", "count"), [("grpo", 1), ("rloo", 1), ("ppo", 0)])
def test_equal_rewards_are_named_where_the_baseline_is_the_groups(watching, capsys, algorithm, count):
    with watching("--algorithm", algorithm) as watch:
        feed(watch, range(1, 5), reward__no_spread_share=1)
    assert ["got the same reward" in note for note in notes(capsys)] == [True] * count


def test_a_resume_is_not_warned_about_the_steps_before_it(watching, capsys, tmp_path):
    rows = [row_of(step, completion__truncated_share=1) for step in range(1, 21)]
    write_rows(tmp_path / "metrics.jsonl", rows)
    with watching(step=20) as watch:
        feed(watch, range(21, 40))
    assert notes(capsys) == []


def test_a_short_disk_is_named_before_the_first_checkpoint(watching, run, tiny_model, capsys, monkeypatch):
    folder = run("real", "--max-steps", 1, "--ckpt").succeeded().folder
    saved = [*folder.glob("checkpoints/**/*.safetensors"), *folder.glob("model/*.safetensors")]
    size = sum(path.stat().st_size for path in saved)
    for share, count in ((1.1, 0), (0.9, 1)):
        monkeypatch.setattr(
            shutil, "disk_usage", lambda _, free=size * share: SimpleNamespace(free=int(free))
        )
        with watching("--model-name", tiny_model, "--ckpt") as watch:
            assert ["--ckpt.keep" in note for note in notes(capsys)] == [True] * count
            feed(watch, [1, 2])
        assert notes(capsys) == []


def test_the_disk_is_checked_against_the_last_checkpoints_size(watching, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=4000))
    (tmp_path / "step_1").mkdir()
    (tmp_path / "step_1/buffer").write_bytes(bytes(5000))
    with watching("--ckpt") as watch:
        watch.on_save(tmp_path / "step_1")
    (note,) = notes(capsys)
    assert "has 4.0 kB free" in note
    assert "about 5.0 kB" in note
