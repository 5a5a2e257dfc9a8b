import asyncio
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import tomli

import rl
from tests.support.runs import assert_twins, wait_for


def test_train_inside_an_event_loop_gives_the_commands_run(run, tmp_path, capsys):
    async def cell():
        return rl.train(f"@{run.config}", output_dir=tmp_path / "api", max_steps=2, ckpt=True)

    folder = asyncio.run(cell())
    assert "Finished at step 2." in capsys.readouterr().out
    assert_twins(folder, run("command", "--max-steps", 2, "--ckpt").succeeded().folder, 2)


def test_keywords_are_flags(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a b.csv").write_text("prompt,answer\n1+1,2\n")
    trainer = {"optim": {"lr": np.float32(0.5)}}
    rl.train(model_name="007", data=Path("a b.csv"), trainer=trainer, ckpt=False, eval=None, dry_run=True)
    config = tomli.loads(capsys.readouterr().out)
    assert (config["model"]["name"], config["trainer"]["optim"]["lr"], "ckpt" in config) == (
        "007",
        0.5,
        False,
    )
    assert config["orchestrator"]["environment"]["args"]["dataset_name"] == "a b.csv"


def test_a_mistake_is_raised_and_not_printed(capsys):
    with pytest.raises(rl.UserError, match="Did you mean --max-steps"):
        rl.train(model_name="m", max_step=2)
    with pytest.raises(rl.UserError, match="seed: a set cannot be saved"):
        rl.train(model_name="m", seed={1})
    assert capsys.readouterr() == ("", "")


def test_a_failed_run_is_raised(run, tmp_path):
    broken = {"environment": {"args": {"failing": 1.0}}}
    with pytest.raises(rl.RunError, match="the grader broke"):
        rl.train(f"@{run.config}", output_dir=tmp_path / "run", orchestrator=broken)


def test_an_interrupt_saves_before_it_is_raised(run, tmp_path):
    def interrupt():
        wait_for((tmp_path / "run/metrics.jsonl").exists)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            rl.train(f"@{run.config}", output_dir=tmp_path / "run", max_steps=100_000)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert len(list(tmp_path.glob("run/checkpoints/step_*/manifest.json"))) == 1


def test_the_run_saves_and_ends_when_its_caller_is_killed(run, tmp_path):
    code = "import rl, sys; rl.train(*sys.argv[1:])"
    caller = subprocess.Popen([sys.executable, "-c", code, *run.args("run", "--max-steps", 100_000)])
    try:
        wait_for((tmp_path / "run/metrics.jsonl").exists)
        (child,) = psutil.Process(caller.pid).children()
    finally:
        os.kill(caller.pid, signal.SIGKILL)
        caller.wait(30)

    def has_ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(has_ended)
    assert len(list(tmp_path.glob("run/checkpoints/step_*/manifest.json"))) == 1
