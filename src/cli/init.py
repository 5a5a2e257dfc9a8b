"""`rl init`: a small working project to start from."""

import os
import shlex
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from ..core.errors import UserError
from ..core.text import command_name
from .terminal import show

_FILES = {
    "train.toml": "the model, the optimizer and checkpoints",
    "orch.toml": "the task, the batch and evaluation",
    "problems.jsonl": "a prompt and an answer on each line",
    "reward.py": "grades a completion",
}


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write. It is made if need be.")],
) -> None:
    """Write a small project that trains on a CPU. No existing file is overwritten."""
    folder = folder.expanduser()
    if taken := [name for name in _FILES if os.path.lexists(folder / name)]:
        raise UserError(f"{folder} already has {', '.join(taken)}. Nothing was written; name another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in _FILES:
            with (folder / name).open("xb") as file:
                file.write((files(__package__) / "starter" / name).read_bytes())
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}.") from None
    show(f"Wrote to {folder}:")
    for name, purpose in _FILES.items():
        show(f"  {name:<16}{purpose}")
    show("To train, or to go on after a stop:")
    if not folder.samefile(Path.cwd()):
        show(f"  cd {shlex.quote(f'./{folder}' if str(folder).startswith('-') else str(folder))}")
    show(f"  {_from_anywhere()} --trainer @train.toml --orchestrator @orch.toml")


def _from_anywhere() -> str:
    """A relative path such as scripts/rl would not survive the `cd`."""
    (name,) = shlex.split(command_name())
    return shlex.quote(str(Path(name).absolute()) if os.sep in name else name)
