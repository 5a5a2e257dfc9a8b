"""Each program here is bounded, so that a broken limit fails a test and not the machine."""

import asyncio
import os
import signal
import socket
import sys

import psutil
import pytest

import rl
from rl.model.chat.turns import ToolCall
from rl.orchestrator.environments.task import Task
from rl.orchestrator.environments.tools import Toolbox
from rl.orchestrator.sandbox.config import Limits
from rl.orchestrator.sandbox.sandbox import Sandbox, SandboxFailed
from tests.support.runs import is_gone, wait_for

FORKS = """
import os, time
for started in range(200):
    try:
        if os.fork() == 0:
            time.sleep(20)
            os._exit(0)
    except OSError:
        break
print(started)
"""
HUNGRY_TOGETHER = """
import os, time
for _ in range(6):
    if os.fork() == 0:
        held = b"x" * 60_000_000
        break
time.sleep(20)
"""
FILLS = "import time\nfor n in range(300): open(f'{}/{{n}}', 'wb').write(bytes(10**6))\ntime.sleep(20)"
ENDLESS = "import time\nstart = time.time()\nwhile time.time() < start + 20: pass"


@pytest.fixture(scope="module")
def sandbox():
    return Sandbox(Limits(memory_mb=128, processes=8, output_mb=1), "")


def run(sandbox, program, **limits):
    with sandbox.session(sandbox.limits.model_copy(update=limits)) as session:
        return session.run(program, as_console=True)


@pytest.mark.parametrize(
    ("program", "ending"),
    [
        (ENDLESS, "time"),
        ("import time; time.sleep(20)", "time"),
        (f"import os, signal; signal.signal(signal.SIGXCPU, signal.SIG_IGN); os.fork()\n{ENDLESS}", "time"),
        (HUNGRY_TOGETHER, "memory"),
        (FILLS.format("/tmp"), "memory"),
        (FILLS.format("/dev/shm"), "memory"),
        ("for _ in range(10**5): print('x' * 100)", "output"),
    ],
)
def test_a_program_is_stopped_at_each_limit(sandbox, program, ending):
    outcome = run(sandbox, program, timeout=0.2 if ending == "time" else 5)
    assert (outcome.ending, len(outcome.output) <= 2**20) == (ending, True)


def test_the_kernel_refuses_memory_and_processes_beyond_the_limit_and_none_is_left(sandbox):
    hungry = run(sandbox, "held = [bytearray(10**8) for _ in range(20)]")
    assert (hungry.status, hungry.output.splitlines()[-1]) == (1, "MemoryError")
    before = set(psutil.Process().children())
    with sandbox.session() as session:
        # The second finds the first one's children gone.
        assert [session.run(FORKS).output for _ in range(2)] == ["7\n", "7\n"]
        (bubblewrap,) = set(psutil.Process().children()) - before
        (supervisor,) = bubblewrap.children(recursive=True)
    wait_for(lambda: is_gone(supervisor), 10)


def test_a_program_has_none_of_the_users_files_variables_or_network(sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "secret")
    (mine := tmp_path / "mine.txt").write_text("secret")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        attempts = {
            f"open({str(mine)!r}).read()": "FileNotFoundError",
            f"open({__file__!r}).read()": "FileNotFoundError",
            "open('/written', 'w')": "Error: [Errno",
            "import os; os.environ['MY_TOKEN']": "KeyError",
            f"import socket; socket.create_connection({listener.getsockname()}, 2)": "PermissionError",
            "import os; os.setsid()": "PermissionError",
            "import os; os.memfd_create('more')": "PermissionError",
            "import resource as r; r.setrlimit(r.RLIMIT_AS, (-1, -1))": "ValueError",
            "open('/proc/1/mem', 'rb')": "PermissionError",
        }
        with sandbox.session() as session:
            for program, error in attempts.items():
                assert error in session.run(program, as_console=True).output.splitlines()[-1], program
            assert session.run("print(open('/proc/net/dev').read().count(':'))").output == "1\n"
            assert session.run("import os; print(os.getuid() != 0)").output == "True\n"
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_ordinary_programs_work(sandbox):
    program = """
import asyncio, atexit, multiprocessing, subprocess, sys, threading, numpy
atexit.register(print, "last")
open("notes", "w").write("kept")
def square(x): return x * x
with multiprocessing.Pool(2) as pool:
    print(pool.map(square, [2, 3]), asyncio.run(asyncio.sleep(0, 1)), numpy.arange(4).sum(), *open("notes"))
print(subprocess.check_output([sys.executable, "-S", "-c", "print('é')"], text=True), end="")
threading.Timer(0.01, print, ["late"]).start()
"""
    assert run(sandbox, program, memory_mb=1024).output == "[4, 9] 1 6 kept\né\nlate\nlast\n"


def test_a_program_ends_when_its_grader_is_killed():
    code = f"import rl; rl.python_tool(timeout=60)({FORKS + 'time.sleep(20)'!r})"
    grader = psutil.Popen([sys.executable, "-c", code])
    try:
        started = wait_for(lambda: len(found := grader.children(recursive=True)) > 10 and found)
    finally:
        grader.kill()
        grader.wait(30)
    wait_for(lambda: all(map(is_gone, started)), 10)


def test_a_sandbox_that_dies_is_a_failure_and_no_outcome(sandbox):
    before = set(psutil.Process().children())
    with pytest.raises(SandboxFailed), sandbox.session() as session:
        session.run("pass")
        (bubblewrap,) = set(psutil.Process().children()) - before
        os.kill(bubblewrap.children()[0].pid, signal.SIGKILL)
        session.run("pass")


def test_without_a_working_sandbox_the_user_must_opt_out_by_name(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(rl.UserError, match=r'not installed.*apt-get install bubblewrap.*sandbox="none"'):
        rl.python_tool()
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to make a namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(rl.UserError, match="no working one: bwrap: No permissions"):
        rl.python_tool()

    python = rl.python_tool(sandbox="none", timeout=0.3)
    assert python(f"import os; os.path.exists({__file__!r})") == "True"
    assert python(ENDLESS) == "The program was stopped, because it ran for more than 0.3 s."
    child = python("import subprocess; subprocess.Popen(['sleep', '20']).pid")
    wait_for(lambda: not psutil.pid_exists(int(child)) or is_gone(psutil.Process(int(child))), 10)


def test_a_task_with_the_tool_is_not_exact():
    environment = rl.Environment()
    assert Task({None: environment}, None, None).inexact_reason is None
    environment.tools = (rl.python_tool(sandbox="none"),)
    assert "Python tool" in Task({None: environment}, None, None).inexact_reason


def test_the_tool_answers_as_a_console_would():
    python = rl.python_tool(max_characters=200)
    call = ToolCall("python", {"code": "x = 6\nprint('then')\nx * 7"})
    (answer,) = asyncio.run(Toolbox([python]).answer([call], rl.Episode(rl.Problem("1", "Multiply."))))
    assert answer["content"] == "then\n42"
    assert python("x").endswith("NameError: name 'x' is not defined")
    assert python("print(1)\n1 / 0").startswith(
        '1\nTraceback (most recent call last):\n  File "program.py", line 2'
    )
    assert "SyntaxError" in python("def (")
    assert python("pass") == "The program printed nothing, and exited with status 0."
    assert python("print('a' * 500 + 'z')") == f"{'a' * 100}\n[301 characters are left out]\n{'a' * 99}z"
    unordered = "import random; random.random(), set('abcdefgh')"
    assert python(unordered) == python(unordered)
    with pytest.raises(rl.UserError, match="time_limit"):
        rl.python_tool(time_limit=1)
