"""Functions for tests to run as a `Child`."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from rl import UserError


def fail(**_):
    raise OSError("no network")


def hang(**_):
    time.sleep(300)


def echo(text):
    print(text[:20])
    return len(text)


def refuse(text):
    raise UserError(text)


def linger(folder, saves=False):
    """Starts a program, writes down both ids, and stays. With `saves`, SIGTERM gets a second of last work."""

    def save(*_):
        time.sleep(1)
        Path(folder, "saved").touch()
        sys.exit()

    if saves:
        signal.signal(signal.SIGTERM, save)
    Path(folder, "draft").write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '300']).pid}")
    Path(folder, "draft").rename(Path(folder, "pids"))
    time.sleep(300)
