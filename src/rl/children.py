"""Starting one of our own modules as a process, which can tell when its parent has gone."""

import os
import select
import sys
from pathlib import Path


def module_command(module: str) -> list[str]:
    """The command that runs `module.main()`, whatever `rl.py` lies in the user's folder or on their path."""
    launcher = "import sys; sys.path.insert(0, sys.argv.pop(1)); import rl; del sys.path[0]; "
    launcher += f"import {module}; sys.exit({module}.main())"
    return [sys.executable, "-P", "-u", "-c", launcher, str(Path(__file__).parents[1])]


def wait_for_end_of(parent: int) -> None:
    # The pipe on stdin closes at once, unless a fork of the parent still holds it.
    while not select.select([sys.stdin], [], [], 1.0)[0] and os.getppid() == parent:
        pass
