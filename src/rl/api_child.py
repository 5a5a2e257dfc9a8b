"""The process behind `rl.train`. It takes its orders on stdin, and stops when stdin ends."""

import json
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from pathlib import Path

from rl.children import wait_for_end_of
from rl.cli import prepare_process, survive_closed_pipes
from rl.commands.train import start
from rl.logs import capture_logs
from rl.run.plan import Whereabouts
from rl.settings.resolve import read_layers
from rlcore.errors import RunError, UserError

_SWITCHES = ("--dry-run", "--no-dry-run", "--trust-code", "--no-trust-code")


def main() -> int:
    orders = json.loads(sys.stdin.readline() or sys.exit(1))
    threading.Thread(target=_stop_with, args=(os.getppid(),), daemon=True).start()
    # So that a plug-in named as a module is found where the caller would find it.
    sys.path += [entry for entry in orders["path"] if entry not in sys.path]
    prepare_process()
    try:
        status, outcome = _train(orders["args"])
    except (UserError, RunError, OSError) as error:
        status, outcome = 2 if isinstance(error, UserError) else 1, {"error": str(error)}
    except KeyboardInterrupt:
        status, outcome = 128 + signal.SIGINT, {}
    except Exception:
        status, outcome = 1, {"error": f"rl failed unexpectedly.\n{traceback.format_exc()}"}
    if Path(orders["outcome"]).parent.exists():
        Path(orders["outcome"]).write_text(json.dumps(outcome), encoding="utf-8")
    survive_closed_pipes()
    return status


def _train(args: Sequence[str]) -> tuple[int, dict[str, str]]:
    words = [word for word in args if word not in _SWITCHES]
    # The run reads the settings again, and gives their notices then.
    logging.disable()
    folder = Whereabouts.of(read_layers(words)).folder.absolute()
    logging.disable(logging.NOTSET)
    with capture_logs() as logs:
        status = start(words, logs, dry_run="--dry-run" in args, trust_code="--trust-code" in args)
    return status, {"folder": str(folder)}


def _stop_with(parent: int) -> None:
    wait_for_end_of(parent)
    os.kill(os.getpid(), signal.SIGTERM)
