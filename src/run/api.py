"""`rl.train`: the command, called from Python.

The run gets a process of its own. A notebook's event loop, signal handlers, thread counts and seeds then
cannot touch it, an interrupt cannot take the notebook down, and its memory is free when it returns.
"""

import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

from ..core.errors import RunError, UserError
from ..core.processes import Child
from .objects.packing import Packer

_SAVE_SECONDS = 24 * 3600
"""For a run whose caller has died. Its own deadlines end it long before."""

_SHORT_KEYWORDS = {"loss": "trainer.loss.type", "advantage": "orchestrator.advantage_type"}


def train(*args: str | os.PathLike[str], **settings: Any) -> Path:
    """Train as `rl` does, and return the run's folder.

    `args` are the command's words, such as "@run.toml". Each keyword is a flag, and a dict is a table:

        rl.train("@run.toml", max_steps=20, ckpt=True, trainer={"optim": {"lr": 1e-5}})

    `data` may be a `datasets.Dataset`, a list of dicts or a data frame, and `reward`, `loss` and `advantage`
    may be functions. The run gets copies and does not store them, so give them again to resume it.

    Raises `UserError` for a mistake in the settings or inputs, and `RunError` if the run fails.
    An interrupt saves a checkpoint, as Ctrl-C does, and then raises `KeyboardInterrupt`.
    """
    words = [os.fspath(word) for word in args]
    with Packer() as packer:
        for name, value in settings.items():
            key = _SHORT_KEYWORDS.get(name, name)
            words.append(_flag(key, packer.replace(value, tuple(key.replace("-", "_").split(".")))))
        child = Child(
            "rl.cli.train:train_for_caller",
            {"args": words, "import_path": sys.path},
            grace=_SAVE_SECONDS,
            takes_signals=True,
            objects=packer.objects,
            # A notebook shows only what goes through sys.stdout, and a terminal can have the live view.
            on_output=None if sys.stdout is sys.__stdout__ else lambda line: print(line, end="", flush=True),
        )
    _wait(child)
    if child.error is not None:
        raise child.error
    status, folder = child.result or (child.process.returncode, "")
    if status == 0 and folder:
        return Path(folder)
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
    if hasattr(value, "tolist"):  # A number out of numpy, as a sweep makes them.
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be saved in a run's config.")


def _wait(child: Child) -> None:
    interrupted = False
    while child.wait(0) is None:
        try:
            child.wait(None)
        except KeyboardInterrupt:
            interrupted = True
            child.process.send_signal(signal.SIGINT)
    child.release()
    if interrupted:
        raise KeyboardInterrupt
