import os
import signal
import subprocess
import sys

import psutil
import pytest

from rl.core.errors import UserError
from rl.core.processes import STOP_SIGNALS, Child
from tests.support.runs import PLUGINS, is_gone, wait_for


@pytest.fixture(autouse=True)
def children_on_the_path(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PLUGINS))


def lingering(folder):
    wait_for((folder / "pids").exists, 30)
    return [psutil.Process(int(pid)) for pid in (folder / "pids").read_text().split()]


def test_large_arguments_go_in_and_the_result_and_the_output_come_back():
    lines = []
    child = Child("children:echo", {"text": "é" * 1_000_000}, on_output=lines.append)
    assert child.wait(30) == 0
    child.stop()
    assert (child.result, child.error, lines) == (1_000_000, None, ["é" * 20 + "\n"])


def test_a_users_mistake_comes_back_as_one_however_long_it_is():
    child = Child("children:refuse", {"text": "😀" * 1_000_000 + " That is why."})
    assert child.wait(30) == 2
    child.stop()
    assert isinstance(child.error, UserError) and str(child.error).endswith("That is why.")


def test_a_child_outlasts_stop_signals_and_stop_ends_all_that_it_started(tmp_path):
    child = Child("children:linger", {"folder": tmp_path})
    processes = lingering(tmp_path)
    for number in STOP_SIGNALS:
        os.killpg(child.process.pid, number)
    assert child.wait(0.3) is None
    child.stop()
    assert child.ending.startswith("was killed by signal 9")
    wait_for(lambda: all(map(is_gone, processes)), 30)


@pytest.mark.parametrize("grace", [0, 20])
def test_a_child_ends_with_a_killed_parent_even_if_a_fork_of_the_parent_lives(tmp_path, grace):
    script = f"""
import os, sys
from rl.core.processes import Child
child = Child("children:linger", dict(folder=sys.argv[1], saves={bool(grace)}), grace={grace})
os.fork()
sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdin=subprocess.PIPE) as parent:
        processes = lingering(tmp_path)
        parent.send_signal(signal.SIGKILL)
        wait_for(lambda: all(map(is_gone, processes)), 30)
    assert (tmp_path / "saved").exists() == bool(grace)


def test_a_child_runs_this_copy_of_rl_whatever_is_on_its_path(tmp_path, monkeypatch):
    (tmp_path / "rl.py").write_text("raise SystemExit('shadowed')")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{PLUGINS}")
    child = Child("children:echo", {"text": "ok"})
    assert (child.wait(30), child.result) == (0, 2)
