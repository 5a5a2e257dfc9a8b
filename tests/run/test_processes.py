"""Real processes and real signals, with the embedded server as a child."""

import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import Result, assert_twins, callbacks, is_gone, launched, rl, server_of, wait_for

FLAGS = ["--max-steps", 5, "--trainer.threads", 1, "--inference.threads", 1]


@pytest.fixture
def embedded(runner_for):
    return runner_for(None)


def pause(folder):
    wait_for((folder / "paused").exists)
    return folder / "paused"


def finish_beside_the_twin(run, hooks):
    """The server in a thread gives the same bits as a child, so one launch a test is enough."""
    resumed = run("run", *FLAGS[:2], *hooks, "--ckpt.resume-step", "latest").succeeded()
    assert_twins(resumed.folder, run("twin", *FLAGS[:2], *hooks, "--ckpt").folder, 5)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_every_process_saves_without_ckpt_and_prints_the_command(embedded, run, number):
    log, folder = embedded.root / "log", embedded.root / "run"
    (embedded.root / "trainer.py").write_text("raise SystemExit('shadowed')")
    (embedded.root / "inference.py").write_text("raise SystemExit('shadowed')")
    args = embedded.args("run", *FLAGS, *callbacks(("PauseAt", {"steps": [2]})))
    with launched(
        args, log, cwd=embedded.root, env={**os.environ, "PYTHONPATH": str(embedded.root)}
    ) as process:
        paused = pause(folder)
        server = server_of(process)
        server.send_signal(number)
        os.killpg(process.pid, number)
        paused.unlink()
        assert process.wait(60) == 128 + number
    assert is_gone(server)
    assert "Restart" not in log.read_text()
    assert Result(0, "", folder).saved_steps == [2]
    printed = shlex.split(log.read_text().splitlines()[-1])
    assert "resume_step" in rl(*printed[1:], "--dry-run").succeeded().output
    finish_beside_the_twin(run, callbacks(("PauseAt", {})))


def test_sigkill_leaves_no_child_no_lock_and_no_shared_memory_and_resumes_exactly(embedded, run):
    log, folder = embedded.root / "log", embedded.root / "run"
    args = embedded.args("run", *FLAGS, "--ckpt.interval", 2, *callbacks(("PauseAt", {"steps": [3]})))
    with launched(args, log) as process:
        paused = pause(folder)
        wait_for((folder / "checkpoints/step_2").exists)
        server = server_of(process)
        (weights,) = folder.glob(".scratch/weights_*/model.safetensors")
        opened = [
            str(link.readlink()) for link in Path(f"/proc/{process.pid}/fd").iterdir() if link.is_file()
        ]
        # One copy, which the mapping holds open once more.
        assert (weights.stat().st_nlink, sum("memfd:rl-weights" in name for name in opened)) == (0, 2)
        process.kill()
    wait_for(lambda: is_gone(server), 30)
    assert not weights.exists()
    paused.unlink()
    finish_beside_the_twin(run, callbacks(("PauseAt", {})))


def test_a_second_ctrl_c_quits_at_once_and_leaves_the_users_server_alone(run):
    log, folder = run.root / "log", run.root / "run"
    with launched(run.args("run", *FLAGS[:2], *callbacks(("PauseAt", {"steps": [1]}))), log) as process:
        pause(folder)
        # Repeated, since two signals that arrive together count as one.
        wait_for(lambda: process.send_signal(signal.SIGINT) or process.poll() is not None, 30)
    assert process.returncode == 128 + signal.SIGINT
    assert (folder / "paused").exists()
    assert Result(0, "", folder).saved_steps == []
    run("other", "--max-steps", 1).succeeded()


def test_a_dead_server_is_restarted_with_the_right_weights_up_to_the_limit(embedded, run):
    log, folder = embedded.root / "log", embedded.root / "run"
    flags = [*FLAGS, "--async-level", 0, "--orchestrator.client.max-restarts", 1]
    with launched(embedded.args("run", *flags, *callbacks(("PauseAt", {"steps": [1, 3]}))), log) as process:
        for _ in range(2):
            paused = pause(folder)
            server_of(process).kill()
            paused.unlink()
        assert process.wait(120) == 1
    assert re.search(
        r"Restart 1 of 1.*killed by signal 9.*last log lines.*resume from step 3", log.read_text(), re.S
    )
    flags = [*FLAGS[:2], "--async-level", 0, *callbacks(("PauseAt", {}))]
    resumed = run("run", *flags, "--ckpt.resume-step", 3).succeeded()
    assert_twins(resumed.folder, run("twin", *flags, "--ckpt").folder, 5)


def test_a_short_round_of_chaos_finds_no_difference():
    script = Path(__file__).parents[2] / "scripts" / "chaos.py"
    done = subprocess.run(
        [sys.executable, script, "--faults", "3", "--seed", "1"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "3 faults, no difference" in done.stdout
