"""The one check between a saved run, which may be a stranger's, and every command that reads it."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Self

import tomli

from ...core.errors import UserError
from ...core.text import read_text
from ...model.files.source import is_inside
from ...orchestrator.checkpoint.manifest import read_manifest
from ...orchestrator.checkpoint.store import STAGES, Checkpoint, is_checkpoint, stage_folders, store_at
from ..config import RunConfig
from ..dump import Table
from ..folder import RUN_ENTRIES
from ..lineage import read_lineage
from ..resume.plan import Resume
from ..resume.record import LaunchRecord
from ..resume.sources import digest
from . import own
from .files import Escape, escapes, unpinned_base
from .keys import DATA, REWARD, Demand, demands, demands_of_resume

_NEVER_ON_THE_HUB = re.compile(r"[/.~].*|.*\.(csv|tsv|jsonl?|parquet)(\.gz)?", re.IGNORECASE)
# What release 0.1 let a resume take from its checkpoint unasked, but for the code among it.
_RESUMED_UNASKED = (
    "log.wandb",
    "orchestrator.buffer.",
    "orchestrator.client.",
    "orchestrator.environment.args.",
    "orchestrator.offline.data",
)
_RUN_PROGRAMS = tuple(f"orchestrator.environment.args.{name}" for name in ("command", "venv"))


class Untrusted(UserError):
    def __init__(self, cause: str, findings: Iterable[object], way_out: str) -> None:
        listed = "".join(f"\n  {finding}" for finding in islice(findings, 20))
        super().__init__(f"{cause}:{listed}\nIf you trust it, pass --trust-code. {way_out}")


@dataclass(frozen=True)
class Gate:
    root: Path
    """What the user named: a run, its `checkpoints/`, or one checkpoint."""
    trust_code: bool

    @classmethod
    def open(cls, root: Path, *, trust_code: bool) -> Self:
        """Refuse a folder whose files lead out of it. Call this before reading any of them."""
        gate = cls(root, trust_code)
        if not trust_code and (found := list(gate._escapes())):
            raise Untrusted(
                f"{root} would have files outside it read or written",
                found,
                "Otherwise remove these, or put copies in their place.",
            )
        return gate

    def admit(self, saved: Path, config: RunConfig, given: Table, *, data: Collection[str] = ()) -> None:
        """Refuse what `config` demands on the word of the config.toml in `saved` alone.

        `given` holds the user's own settings, and `data` the names of further data that may be read.
        """
        asked = [each for each in demands(config) if not _supplies(given, each)]
        self._refuse(saved, [each for each in asked if not (each.key in DATA and each.value in data)])

    def admit_resume(self, resume: Resume, written: RunConfig, found: RunConfig, given: Table) -> None:
        """`found` is `written` with each moved file where the checkpoint says that it is."""
        before = {each.place: each for each in demands(written)}
        is_in_place = resume.is_own and own.was_written_in_place(self.root)
        code = written.user_code()

        def is_met(demand: Demand) -> bool:
            original = before.get(demand.place, demand)
            if _supplies(given, demand):
                return original == demand or is_in_place
            return is_in_place and original.value not in code and self._resumed_unasked(original)

        self._refuse(resume.checkpoint.path, [each for each in demands_of_resume(found) if not is_met(each)])

    def _refuse(self, saved: Path, asked: list[Demand]) -> None:
        if self.trust_code:
            return
        unmet = own.not_launched(_run_id(saved), asked)
        if unmet := [each for each in unmet if not self._is_its_own_data(each, saved)]:
            raise Untrusted(
                f"{saved / 'config.toml'} asks for code, hosts, variables or files that you have not used "
                "with this run",
                unmet,
                "Otherwise give these settings yourself, as flags or in your own TOML files.",
            )

    def _escapes(self) -> Iterator[Escape]:
        root = self.root
        if not os.path.isdir(root):  # noqa: PTH112 (Path's raises for a name that is too long)
            return
        if is_checkpoint(root):
            yield from _escapes_of_saved(root, root)
            return
        stages = stage_folders(root)
        links = [each for each in [root / STAGES, *stages] if stages and not is_inside(each, root)]
        if links and not own.was_written_in_place(root):
            yield Escape(links[0], os.path.realpath(links[0]))
            return
        for run in (root, *stages):
            yield from _escapes_of_run(run)

    def _resumed_unasked(self, demand: Demand) -> bool:
        """For a run without a note: one of release 0.1, or one that came back in a new container."""
        if demand.key in _RUN_PROGRAMS:
            return False
        if demand.key == f"{REWARD}.type" and demand.value not in ("judge", "function"):
            return False
        return demand.key.startswith(_RESUMED_UNASKED) and _holds(self._launched, demand)

    @cached_property
    def _launched(self) -> Table:
        return tomli.loads(read_text(self.root / "config.toml"))

    def _is_its_own_data(self, demand: Demand, saved: Path) -> bool:
        """Whether the data came with the run, or is what its maker had too. Neither gives anything away."""
        if demand.key not in DATA:
            return False
        with suppress(OSError, ValueError, RuntimeError, UserError):
            path = Path(demand.value).expanduser()
            if not path.exists():
                return bool(_NEVER_ON_THE_HUB.fullmatch(demand.value))
            if is_inside(path, self.root):
                return not any(escapes(path.resolve(), self.root))
            sources = LaunchRecord.of(Checkpoint(saved, read_manifest(saved))).sources.values()
            is_the_same = (path.is_file() or path.is_dir()) and digest(path) in [s.digest for s in sources]
            return is_the_same and not any(escapes(path.resolve(), path))
        return False


def _escapes_of_run(root: Path) -> Iterator[Escape]:
    store = store_at(root)
    steps = [] if stage_folders(root) else [store.path(step) for step in store.steps()]
    # People link their own run's folders to a larger disk. No run writes a link into a checkpoint.
    is_own = own.was_written_in_place(root) or any(
        own.was_launched_in(_run_id(saved), root) for saved in [*steps[-1:], root]
    )
    for entry in _entries(root, steps):
        if entry in (root / "model", *steps):
            yield from _escapes_of_saved(entry, entry if is_own else root)
        elif not is_own:
            yield from escapes(entry, root)


def _entries(root: Path, steps: list[Path]) -> Iterator[Path]:
    """What a command reads or writes in a run's folder, which may hold the user's other files too."""
    for name in (*RUN_ENTRIES, "inputs", ".lock", ".scratch", "previous"):
        path = root / name
        if path.is_symlink() or name not in ("checkpoints", "logs", ".scratch", "previous"):
            yield path
        elif name == "logs":
            # Weights & Biases keeps links to its own logs in its folder.
            yield from (each for each in path.glob("*") if each.name != "wandb" or each.is_symlink())
    yield from root.glob(".*.partial")
    yield from steps


def _escapes_of_saved(folder: Path, root: Path) -> Iterator[Escape]:
    """Of a checkpoint, or of a final model."""
    if found := list(escapes(folder, root)):
        yield from found
    elif base := unpinned_base(folder / "model" if is_checkpoint(folder) else folder):
        yield base


def _run_id(saved: Path) -> str:
    stages = read_lineage(saved / "model")
    return stages[-1].run_id if stages else ""


def _supplies(table: Any, demand: Demand) -> bool:
    """Tables merge key by key, while any other value replaces all that was below its key."""
    for name in demand.place:
        if not isinstance(table, dict):
            break
        if isinstance(name, str):
            if name not in table:
                return False
            table = table[name]
    return True


def _holds(table: Any, demand: Demand) -> bool:
    try:
        for name in demand.place:
            table = table[name]
    except (LookupError, TypeError):
        return False
    return isinstance(table, dict) if demand.value == {} else bool(table == demand.value)
