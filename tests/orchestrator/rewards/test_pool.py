import asyncio
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from rl.orchestrator.rewards.functions import Attempt
from tests.support.tables import grade, open_rubric, write_grader

UNRULY = """
import os, pathlib, re, subprocess, sys

def grade(completion):
    print("noise")
    if completion == "spin":
        child = subprocess.Popen(["sleep", "100"], process_group=0)
        orphan = subprocess.getoutput("env -i setsid sleep 100 >/dev/null 2>&1 & echo $!")
        draft = pathlib.Path(__file__).with_name("draft")
        draft.write_text(f"{os.getpid()} {child.pid} {orphan}")
        draft.rename(draft.with_name("pids"))
        re.match("(a+)+b", "a" * 100)  # It never lets go of the GIL.
    if completion == "crash":
        os.kill(os.getpid(), 9)
    if completion == "exit":
        sys.exit(1)
    return os.getpid() if completion == "pid" else float(completion)
"""


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_spinner_ends(folder):
    pids = (folder / "pids").read_text().split()
    wait_until(lambda: all(map(is_gone, pids)))


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_spinning_call_is_stopped_and_harms_no_other(tmp_path, kind):
    with open_rubric(write_grader(tmp_path, UNRULY.replace("def", kind)), timeout=1.5) as rubric:
        before, spun, *after = grade(rubric, "1", "spin", "2", "3")
        assert (before, after) == (1, [2, 3])
        assert "was stopped after 1.5 s" in spun
        assert_spinner_ends(tmp_path)
        assert grade(rubric, "4") == [4]


def test_stopping_one_worker_spares_the_programs_of_another(tmp_path):
    source = """
        import subprocess
        def grade(): return subprocess.Popen(["sleep", "100"], start_new_session=True).pid
    """
    with open_rubric(write_grader(tmp_path, source)) as staying:
        (spared,) = grade(staying, "")
        with open_rubric(write_grader(tmp_path, source)) as leaving:
            (ended,) = grade(leaving, "")
        wait_until(lambda: is_gone(ended))
        assert not is_gone(spared)
    wait_until(lambda: is_gone(spared))


def test_the_loop_runs_during_a_call_and_can_cancel_it(tmp_path):
    async def cancel_while_spinning(rubric):
        call = asyncio.create_task(rubric.score([Attempt("Why?", "spin")]))
        while not (tmp_path / "pids").exists():
            await asyncio.sleep(0.01)
        assert call.cancel()
        await asyncio.wait([call])

    with open_rubric(write_grader(tmp_path, UNRULY)) as rubric:
        asyncio.run(cancel_while_spinning(rubric))
        assert_spinner_ends(tmp_path)


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_crash_fails_one_call_and_the_first_traceback_is_logged(tmp_path, kind, caplog, capfd):
    with open_rubric(write_grader(tmp_path, UNRULY.replace("def", kind)), workers=1) as rubric:
        raised, crashed, exited, fine = grade(rubric, "oops", "crash", "exit", "1")
    assert "ValueError" in raised and "grader.py, line 17" in raised
    assert "signal 9" in crashed and "SystemExit" in exited and fine == 1
    assert caplog.text.count("Traceback") == 1 and "float(completion)" in caplog.text
    assert capfd.readouterr().out == ""


def test_a_worker_outlasts_stop_signals_and_is_replaced_if_killed_while_idle(tmp_path):
    with open_rubric(write_grader(tmp_path, UNRULY)) as rubric:
        (pid,) = grade(rubric, "pid")
        assert os.getpgid(int(pid)) != os.getpgid(0)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
            os.killpg(int(pid), number)
        assert grade(rubric, "pid") == [pid]
        os.kill(int(pid), signal.SIGKILL)
        wait_until(lambda: is_gone(pid))
        assert grade(rubric, "1") == [1]
        (last,) = grade(rubric, "pid")
    assert is_gone(last)


def test_a_spinning_worker_dies_with_a_killed_run(tmp_path):
    script = """
import asyncio, sys
from rl.orchestrator.rewards.pool import WorkerPool
pool = WorkerPool("grade", {"type": "function", "function": sys.argv[1]}, workers=1, timeout=100)
asyncio.run(pool.call({"completion": "spin"}))
"""
    with subprocess.Popen([sys.executable, "-c", script, write_grader(tmp_path, UNRULY)]) as run:
        try:
            wait_until((tmp_path / "pids").exists)
        finally:
            run.kill()
    assert_spinner_ends(tmp_path)


def test_async_calls_run_at_once_beyond_the_number_of_workers(tmp_path):
    source = """
        import asyncio
        everyone = asyncio.Barrier(20)
        async def grade(completion):
            await everyone.wait()
            return len(completion)
    """
    with open_rubric(write_grader(tmp_path, source), workers=1) as rubric:
        assert grade(rubric, *["é" * 300_000] * 20) == [300_000] * 20


def test_workers_are_light_and_the_working_folder_shadows_nothing_and_is_not_shadowed(tmp_path, monkeypatch):
    for name in ("rl", "json"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    for name in ("trainer", "buffers"):
        (tmp_path / f"{name}.py").write_text("HEAVY = {'torch', 'datasets', 'pydantic'}")
    write_grader(
        tmp_path,
        "import sys, buffers, trainer\n"
        "def grade(): return len(trainer.HEAVY & buffers.HEAVY & set(sys.modules))",
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with open_rubric("grader:grade") as rubric:
        assert grade(rubric, "") == [0]


def test_a_grader_that_is_edited_during_a_run_is_announced(tmp_path, caplog):
    with open_rubric(write_grader(tmp_path, UNRULY), workers=1) as rubric:
        write_grader(tmp_path, UNRULY + "# edited")
        grade(rubric, "crash", "1")
    assert "has changed" in caplog.text
