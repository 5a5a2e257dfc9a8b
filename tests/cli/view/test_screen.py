"""The live view in a real terminal, fed with made-up steps."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.browser import require_program
from tests.support.runs import wait_for

DRIVER = """
import sys, time
from pathlib import Path
from rl.cli.view.logs import capture_logs
from rl.run.signals import StopSignals
from rl.cli.settings.resolve import resolve_settings
from rl.cli.view.watch import watch_run
from tests.support.watching import AWKWARD, batch_of, row_of

def pause(name):
    deadline = time.monotonic() + 120
    while not Path(name).exists() and time.monotonic() < deadline:
        time.sleep(0.01)

with capture_logs() as logs, StopSignals() as signals:
    logs.show_run("info")
    pause("download")
    print("\\rDownloading 50%", end="", file=sys.stderr)
    time.sleep(0.6)
    print(" and done", file=sys.stderr)
    signals.arm(lambda received: Path("stopping").touch())
    with watch_run(resolve_settings(["--model-name", "./m"]).config, logs, run_id="", step=0) as watch:
        for step in (1, 2, 3):
            watch.on_step(batch_of(step, (AWKWARD, "日本語" * 40)), row_of(step))
            time.sleep(0.3)
            print(f"[plug-in] {step}")
        pause("finish")
        watch.on_finish(3)
"""


class Terminal:
    def __init__(self, folder):
        self.folder = folder
        self._tmux = [require_program("tmux"), "-u", "-f", os.devnull, "-S", "tmux.sock"]

    def tmux(self, *args):
        return subprocess.check_output([*self._tmux, *args], cwd=self.folder, encoding="utf-8", timeout=30)

    def once_it_shows(self, text):
        """The screen, with what has scrolled off it."""

        def capture():
            screen = self.tmux("capture-pane", "-p", "-S", "-")
            return text in screen and screen

        return wait_for(capture, 60)


@pytest.fixture
def terminal(tmp_path):
    terminal = Terminal(tmp_path)
    (tmp_path / "driver.py").write_text(DRIVER)
    python = ["env", f"PYTHONPATH={Path(__file__).parents[3]}", "PYTHONUTF8=1", sys.executable, "driver.py"]
    script = f'trap : INT; {shlex.join(python)}; echo "status $?"; sleep 120'
    terminal.tmux("new-session", "-d", "-x", "80", "-y", "24", "sh", "-c", script)
    try:
        terminal.once_it_shows("Loading the model")
        (tmp_path / "download").touch()
        yield terminal
    finally:
        terminal.tmux("kill-session")


def test_messages_scroll_above_the_view_which_leaves_nothing_behind(terminal):
    terminal.once_it_shows("[plug-in] 3")
    screen = terminal.once_it_shows("Step 3/100")
    assert r"Best  1.00 [bold red]x[/] [/nope] \x1b[2J\x1b]0;title\x07" in screen
    assert screen.count("Worst") == 1
    (terminal.folder / "finish").touch()
    lines = terminal.once_it_shows("status 0").splitlines()
    assert lines[0] == "Downloading 50% and done"
    assert [line.split()[0] for line in lines[1:8]] == ["Step", "[plug-in]"] * 3 + ["Finished"]


def test_the_second_ctrl_c_leaves_the_terminal_usable(terminal):
    terminal.once_it_shows("Step 3/100")
    terminal.tmux("send-keys", "C-c")
    wait_for((terminal.folder / "stopping").exists)
    terminal.tmux("send-keys", "C-c")
    lines = terminal.once_it_shows("status 130").rstrip().splitlines()
    assert lines[-2].lstrip("^C") == "Stopped by SIGINT, without saving."
    assert terminal.tmux("display", "-p", "#{cursor_flag} #{wrap_flag} #{alternate_on}") == "1 1 0\n"
