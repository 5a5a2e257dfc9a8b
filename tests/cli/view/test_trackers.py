import shutil
import sys

import psutil
import pytest

from rl.cli.view import trackers, watch
from rl.core.errors import UserError
from rl.run.checks import check_trackers
from rl.run.config import LogConfig
from tests.support.runs import PLUGINS
from tests.support.watching import batch_of, row_of, write_rows


def launch(watching, *flags, start, stop, loss):
    with watching(*flags, step=start) as observer:
        if start == 0:
            observer.on_evaluation(0, {"eval/reward/mean": 0.5})
        for step in range(start + 1, stop + 1):
            observer.on_step(batch_of(step), row_of(step, loss=loss, entropy=float("nan")))
        observer.on_finish(stop)


def scalars(folder, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder / "logs/tensorboard")).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]


def test_tensorboard_shows_each_step_once_after_a_rewind(watching, tmp_path, capsys):
    launch(watching, "--log.tensorboard", start=0, stop=5, loss=1)
    launch(watching, "--log.tensorboard", start=2, stop=4, loss=2)
    assert scalars(tmp_path, "loss") == [(1, 1), (2, 1), (3, 2), (4, 2)]
    assert scalars(tmp_path, "eval/reward/mean") == [(0, 0.5)]
    assert capsys.readouterr().err == ""


def test_a_tracker_that_joins_at_a_resume_gets_the_earlier_steps(watching, tmp_path):
    write_rows(tmp_path / "metrics.jsonl", [row_of(1, loss=1)])
    launch(watching, "--log.tensorboard", start=1, stop=2, loss=2)
    assert scalars(tmp_path, "loss") == [(1, 1), (2, 2)]


def test_fingerprints_are_no_curves(watching, tmp_path):
    write_rows(tmp_path / "metrics.jsonl", [row_of(1, grader=7)])
    with watching("--log.tensorboard", step=1) as observer:
        observer.on_step(batch_of(2), row_of(2, grader__batch=7))
        observer.on_finish(2)
    assert len(scalars(tmp_path, "loss")) == 2
    for name in ("grader", "grader/batch"):
        with pytest.raises(KeyError):
            scalars(tmp_path, name)


def test_wandb_continues_the_same_run_and_takes_repeated_steps(watching, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    names, logged = [], []
    for start, loss in ((0, 0.125), (1, 0.375)):
        launch(watching, "--log.wandb.offline", start=start, stop=2, loss=loss)
        (file,) = tmp_path.glob("logs/wandb/offline-run-*/*.wandb")
        names.append(file.name)
        logged.append(file.read_bytes())
        shutil.rmtree(file.parent)
    assert capsys.readouterr().err == ""
    assert names[0] == names[1]
    assert (b"0.125" in logged[0], b"0.375" in logged[1], b"rollouts_per_example" in logged[0]) == (True,) * 3


@pytest.mark.parametrize(
    ("fault", "notice"),
    [("fail", "has failed"), ("hang", "has not finished")],
)
def test_a_tracker_that_fails_or_hangs_costs_one_notice(watching, monkeypatch, capsys, fault, notice):
    monkeypatch.setenv("PYTHONPATH", str(PLUGINS))
    monkeypatch.setattr(trackers, "_ENTRY", f"children:{fault}")
    monkeypatch.setattr(watch, "_FINISH_SECONDS", 0.2 if fault == "hang" else 60)
    before = set(psutil.Process().children())
    # More than a pipe holds.
    launch(watching, "--log.tensorboard", start=0, stop=400, loss=1)
    output = capsys.readouterr()
    (note,) = output.err.splitlines()
    assert notice in note
    assert "Finished at step 400." in output.out
    assert set(psutil.Process().children()) <= before


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    check_trackers(LogConfig())
    with pytest.raises(UserError, match=r"pip install 'rl-orchestrator\[wandb\]'"):
        check_trackers(LogConfig(wandb={}))
