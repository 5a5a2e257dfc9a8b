"""Which runs are the user's own: each launch leaves a note in the user's state folder.

The note is named by a hash of all the config's demands. Nothing in a run's folder vouches for the run, so
there is nothing to forge and no secret to keep: a config that matches a note asks for exactly the code,
hosts and files that the user has already run together.
"""

import hashlib
import json
import logging
import os
from contextlib import suppress
from pathlib import Path

from ...orchestrator.checkpoint.config import RESUME_KEYS
from ..config import RunConfig
from .keys import demands

logger = logging.getLogger(__name__)


def remember(config: RunConfig) -> None:
    """Note a launch of the config that is about to be saved. A run never fails for the lack of a note."""
    try:
        # The saved form, which is what will be looked up.
        ckpt = config.ckpt and type(config.ckpt)(**config.ckpt.model_dump(exclude=set(RESUME_KEYS)))
        _write(_note_of_config(config.model_copy(update={"ckpt": ckpt})), Path.cwd())
        for entry in config.output_dir.iterdir():
            if entry.is_symlink():
                _write(_note_of_link(entry), entry.resolve())
    except (OSError, RuntimeError) as error:
        logger.debug("Cannot note that this run is yours, so its config may need --trust-code: %s", error)


def launched_from(config: RunConfig) -> list[Path]:
    """The working folders in which the user has launched a config with these demands."""
    with suppress(OSError, RuntimeError):
        return _read(_note_of_config(config))
    return []


def is_own_link(link: Path) -> bool:
    """Whether a run of the user's has written through this link, as to checkpoints on another disk."""
    with suppress(OSError, RuntimeError):
        return link.resolve() in _read(_note_of_link(link))
    return False


def _note_of_config(config: RunConfig) -> Path:
    return _note(sorted(json.dumps([each.place, each.value], default=str) for each in demands(config)))


def _note_of_link(link: Path) -> Path:
    return _note(str(link.parent.resolve() / link.name))


def _note(subject: object) -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    # A relative one could lie in a stranger's folder, and XDG says to ignore it.
    root = state if state.is_absolute() else Path.home() / ".local" / "state"
    return root / "rl" / "own" / _hash(subject)


def _write(note: Path, path: Path) -> None:
    """A file for each path, so that launches on several hosts need no lock."""
    if not note.is_dir() or path not in _read(note):
        note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        note.mkdir(exist_ok=True)
        (note / _hash(str(path))).write_bytes(bytes(path))


def _read(note: Path) -> list[Path]:
    paths = {file.name: os.fsdecode(file.read_bytes()) for file in note.iterdir()}
    return [Path(path) for name, path in paths.items() if name == _hash(path)]


def _hash(subject: object) -> str:
    return hashlib.sha256(json.dumps(subject).encode()).hexdigest()
