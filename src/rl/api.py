"""`rl.train`: the command, called from Python.

The run gets a process of its own. A notebook's event loop, signal handlers, thread counts and seeds then
cannot touch it, an interrupt cannot take the notebook down, and its memory is free when it returns.
"""

import codecs
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from rl.children import module_command
from rlcore.errors import RunError, UserError

_DRAIN_SECONDS = 5.0


def train(*args: str | os.PathLike[str], **settings: Any) -> Path:
    """Train as `rl` does, and return the run's folder.

    `args` are the command's words, such as "@run.toml". Each keyword is a flag, and a dict is a table:

        rl.train("@run.toml", max_steps=20, ckpt=True, trainer={"optim": {"lr": 1e-5}})

    Raises `UserError` for a mistake in the settings or inputs, and `RunError` if the run fails.
    An interrupt saves a checkpoint, as Ctrl-C does, and then raises `KeyboardInterrupt`.
    """
    words = [os.fspath(word) for word in args] + [_flag(name, value) for name, value in settings.items()]
    with tempfile.TemporaryDirectory(prefix="rl-") as scratch:
        outcome_path = Path(scratch) / "outcome.json"
        status = _run_child({"args": words, "path": sys.path, "outcome": str(outcome_path)})
        outcome = json.loads(outcome_path.read_bytes()) if outcome_path.exists() else {}
    if status == 0 and "folder" in outcome:
        return Path(outcome["folder"])
    if "error" in outcome:
        raise (UserError if status == 2 else RunError)(outcome["error"])
    number = -status if status < 0 else status - 128
    cause = signal.Signals(number).name if number in set(signal.Signals) else f"exit status {status}"
    raise RunError(f"The run was ended by {cause}.")


def _flag(name: str, value: Any) -> str:
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    if isinstance(value, str | os.PathLike):
        return f"--{flag}={os.fspath(value)}"
    try:
        return f"--{flag}={json.dumps(value, default=_plain)}"
    except (TypeError, ValueError) as error:
        raise UserError(f"{name}: {error}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # A number out of numpy, as a sweep makes them.
        return value.tolist()
    raise TypeError(
        f"a {type(value).__name__} cannot be saved in a run's config. Name code as 'my_file.py:name'."
    )


def _run_child(orders: Mapping[str, Any]) -> int:
    # A notebook shows only what goes through sys.stdout, and a terminal can have the live view.
    output = None if sys.stdout is sys.__stdout__ else subprocess.PIPE
    child = subprocess.Popen(
        module_command("rl.api_child"),
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=subprocess.STDOUT if output else None,
        bufsize=0,
        # So that an interrupt reaches it once, from us.
        start_new_session=True,
    )
    relay = threading.Thread(target=_relay, args=(child.stdout,), daemon=True)
    relay.start()
    assert child.stdin is not None
    with child.stdin:  # The child stops and saves when this closes, however we end.
        with suppress(BrokenPipeError):
            child.stdin.write(json.dumps(orders, default=str).encode() + b"\n")
        try:
            return _wait(child)
        finally:
            relay.join(_DRAIN_SECONDS)


def _wait(child: subprocess.Popen[bytes]) -> int:
    interrupted = False
    while child.poll() is None:
        try:
            child.wait()
        except KeyboardInterrupt:
            interrupted = True
            child.send_signal(signal.SIGINT)
    if interrupted:
        raise KeyboardInterrupt
    return child.returncode


def _relay(output: IO[bytes] | None) -> None:
    if output is None:
        return
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    with output:
        while chunk := output.read(1 << 16):
            with suppress(OSError, ValueError):
                sys.stdout.write(decoder.decode(chunk))
                sys.stdout.flush()
