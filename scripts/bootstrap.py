"""Lets a script start under any Python, and go on in the checkout's own environment."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def enter_venv(extras: str) -> None:
    venv = ROOT / ".venv"
    if sys.prefix == sys.base_prefix:
        if status := subprocess.run([ROOT / "scripts" / "setup", extras], check=False).returncode:
            sys.exit(status)
        os.execv(venv / "bin" / "python", [str(venv / "bin" / "python"), *sys.argv])
    # For the tiny models and the run helpers of tests/support.
    sys.path.append(str(ROOT))
