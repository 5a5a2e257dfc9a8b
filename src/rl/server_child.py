"""The process behind a `ServerProcess`. It takes its orders on stdin, and ends when stdin does."""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from rl.children import wait_for_end_of
from rlcore.errors import UserError
from rlcore.heap import collector_paused, tune_memory
from rlcore.signals import STOP_SIGNALS


def main() -> int:
    tune_memory()
    # A scheduler signals every process of a job, and the launcher needs its server in order to stop well.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    orders = json.loads(sys.stdin.readline() or sys.exit())
    threading.Thread(target=_exit_with, args=(orders["parent"],), daemon=True).start()
    return _stand_by(orders["command"]) if "command" in orders else _serve(orders)


def _stand_by(command: list[str]) -> int:
    """Run a program that would not notice the launcher's death by itself."""
    try:
        status = subprocess.call(command, stdin=subprocess.DEVNULL)
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}.", file=sys.stderr)
        return 2
    return 128 - status if status < 0 else status


def _serve(orders: dict[str, Any]) -> int:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("inference").setLevel(logging.INFO)

    with collector_paused():
        from inference.config import InferenceConfig
        from inference.server import create_app, serve
        from policy.source import ModelSource

    source = ModelSource(orders["name"], Path(orders["path"]), orders["pin"])
    try:
        app = create_app(source, InferenceConfig.model_validate(orders["config"]), token=orders["token"])
    except UserError as error:
        print(" ".join(str(error).splitlines()), file=sys.stderr)
        return 2
    serve(app, socket.socket(fileno=orders["socket"]), handle_signals=False)
    return 1


def _exit_with(parent: int) -> None:
    wait_for_end_of(parent)
    # This process leads a group of its own, which holds all that the server has started.
    os.killpg(os.getpid(), signal.SIGKILL)
