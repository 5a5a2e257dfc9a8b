"""Which runs are the user's own. Nothing that can be copied with a run's folder counts as evidence.

Each launch leaves a note of its demands in the user's state folder, under the run's id. The id is no secret:
whoever copies it can only ask for code, hosts and files that the user has already run together.
"""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from ...core.plugins import split_spec
from ..resume.plan import LaunchPlan
from .keys import DATA, REWARD, Demand, demands, demands_of_resume

logger = logging.getLogger(__name__)

_SAME_FROM_ANY_FOLDER = ("orchestrator.client.", "log.wandb.", f"{REWARD}.")
_LAUNCH_SECONDS = 3


def remember(plan: LaunchPlan, run_id: str) -> None:
    """Note a launch. A run never fails for the lack of a note."""
    config = plan.config
    try:
        used = demands_of_resume(config) if plan.resume else demands(config)
        marks = {mark for demand in used for mark in _marks(demand)}
        text = " ".join(sorted({*marks, _hash(config.output_dir.resolve())}))
        notes = _notes_of(run_id)
        notes.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        notes.mkdir(exist_ok=True)
        # Named by its content, so that launches on several hosts need no lock.
        (notes / _hash(text)).write_text(text, encoding="ascii")
    except (OSError, RuntimeError) as error:
        logger.debug("Cannot note that this run is yours, so its config may need --trust-code: %s", error)


def not_launched(run_id: str, wanted: Sequence[Demand]) -> list[Demand]:
    """What `wanted` asks beyond the nearest launch. Launches do not add up: a key belongs to one host."""
    beyond = ([each for each in wanted if note.isdisjoint(_marks(each))] for note in _read(run_id))
    return min(beyond, key=len, default=list(wanted))


def was_launched_in(run_id: str, folder: Path) -> bool:
    return any(_hash(folder.resolve()) in note for note in _read(run_id))


def was_written_in_place(folder: Path) -> bool:
    """Whether this user's last launch wrote the run's config.toml here. This needs no note.

    The system stamps a file's ctime when it is copied, unpacked or downloaded, and no archive can set it.
    """
    with suppress(OSError, ValueError, LookupError, TypeError):
        status = (folder / "config.toml").lstat()
        if status.st_uid == os.getuid() and (folder / "history.jsonl").is_file():
            launch = json.loads((folder / "history.jsonl").read_bytes().splitlines()[-1])
            return abs(datetime.fromisoformat(launch["time"]).timestamp() - status.st_ctime) < _LAUNCH_SECONDS
    return False


def _marks(demand: Demand) -> list[str]:
    """Hashes that are equal only where a demand means the same. `reward.py` in another folder does not."""
    # A stage evaluates on what its first stage named as training data.
    place, value = "data" if demand.key in DATA else demand.place, demand.value
    if not isinstance(value, str):
        return [_hash(place, value)]
    marks = [_hash(place, value, Path.cwd())]
    source, name = (value, None) if demand.key in DATA else split_spec(value)
    with suppress(OSError, ValueError, RuntimeError):
        if (path := Path(source).expanduser()).is_file() or (demand.key in DATA and path.is_dir()):
            return [*marks, _hash(place, [path.resolve(), name])]
    is_code = demand.key == f"{REWARD}.function"
    if demand.key in DATA or (demand.key.startswith(_SAME_FROM_ANY_FOLDER) and not is_code):
        marks.append(_hash(place, value))
    return marks


def _notes_of(run_id: str) -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    # A relative one could lie in a stranger's folder, and XDG says to ignore it.
    root = state if state.is_absolute() else Path.home() / ".local" / "state"
    return root / "rl" / "runs" / _hash(run_id)


def _read(run_id: str) -> list[set[str]]:
    with suppress(OSError, RuntimeError, ValueError):
        return [set(note.read_text(encoding="ascii").split()) for note in _notes_of(run_id).iterdir()]
    return []


def _hash(*subject: object) -> str:
    return hashlib.sha256(json.dumps(subject, default=str).encode()).hexdigest()
