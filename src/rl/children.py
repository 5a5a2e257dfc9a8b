"""Starting one of our own modules as a process."""

import sys
from pathlib import Path


def module_command(module: str) -> list[str]:
    """The command that runs `module.main()`, whatever `rl.py` lies in the user's folder or on their path."""
    launcher = "import sys; sys.path.insert(0, sys.argv.pop(1)); import rl; del sys.path[0]; "
    launcher += f"import {module}; sys.exit({module}.main())"
    return [sys.executable, "-P", "-u", "-c", launcher, str(Path(__file__).parents[1])]
