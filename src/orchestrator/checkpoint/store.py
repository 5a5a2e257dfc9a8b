"""The `checkpoints/` folder: finding, committing and deleting its steps."""

import logging
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Self

from ...core.disk import sync
from ...core.errors import UserError
from .manifest import MANIFEST, DamagedCheckpoint, Manifest, Summary, verify, write_manifest

logger = logging.getLogger(__name__)

STAGES = "stages"

_STEP = re.compile(r"step_(0|[1-9][0-9]*)")


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose every file has been checked."""

    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: Path) -> Self:
        return cls(path, verify(path))

    @property
    def step(self) -> int:
        return self.manifest.step


@dataclass(frozen=True)
class CheckpointStore:
    folder: Path

    def path(self, step: int) -> Path:
        return self.folder / f"step_{step}"

    def steps(self) -> list[int]:
        matches = (_STEP.fullmatch(path.name) for path in self.folder.glob("step_*") if path.is_dir())
        return sorted(int(match[1]) for match in matches if match)

    def summaries(self) -> list[Manifest]:
        """The steps whose files are all there at their full size, oldest first."""
        found = []
        for step in self.steps():
            try:
                manifest = verify(self.path(step), checksums=False)
            except UserError as error:
                logger.debug("%s", error)
                continue
            if manifest.step == step:
                found.append(manifest)
        return found

    def open(self, step: int) -> Checkpoint:
        if step not in (steps := self.steps()):
            others = f"It has steps {', '.join(map(str, steps))}." if steps else "It has no checkpoints."
            raise UserError(f"There is no checkpoint of step {step} in {self.folder}. {others}")
        checkpoint = Checkpoint.open(self.path(step))
        if checkpoint.step != step:
            raise DamagedCheckpoint(checkpoint.path, f"its {MANIFEST} is that of step {checkpoint.step}")
        return checkpoint

    def latest(self) -> Checkpoint | None:
        """The newest whole checkpoint, or None if none was ever committed."""
        steps = self.steps()
        for step in reversed(steps):
            try:
                return self.open(step)
            except DamagedCheckpoint as error:
                if step == steps[0]:
                    raise UserError(f"{error} There is no earlier one to fall back to.") from None
                logger.warning("%s Falling back to an earlier one.", error)
        return None

    def best(self) -> Checkpoint:
        """The checkpoint with the highest held-out reward by the latest grader."""
        if not (rankings := rank_by_reward(self.summaries())):
            raise UserError(f"No checkpoint in {self.folder} has a held-out reward. Train with [eval].")
        if len(rankings) > 1:
            logger.info("The grader changed during the run, so only the latest grader's steps are compared.")
        return self.open(rankings[0][0].step)

    def commit(self, summary: Summary, write: Callable[[Path], None]) -> Path:
        """Make a step appear whole or not at all: stage, fsync, manifest, rename."""
        staging = self.folder / f".staging-step_{summary.step}"
        shutil.rmtree(staging, ignore_errors=True)
        try:
            staging.mkdir(parents=True)
            write(staging)
            for path in staging.rglob("*"):
                sync(path)
            write_manifest(staging, summary)
            sync(staging / MANIFEST)
            sync(staging)
            committed = staging.rename(self.path(summary.step))
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)
            raise
        sync(self.folder)
        sync(self.folder.parent)
        return committed

    def delete(self, step: int) -> None:
        # Renamed first, so that a kill cannot leave half a checkpoint under a step's name.
        shutil.rmtree(self.path(step).rename(self.folder / f".deleting-step_{step}"))

    def sweep(self) -> None:
        """Remove what a killed save or deletion left behind."""
        for leftover in [*self.folder.glob(".staging-step_*"), *self.folder.glob(".deleting-step_*")]:
            shutil.rmtree(leftover, ignore_errors=True)


def rank_by_reward(summaries: list[Manifest]) -> list[list[Manifest]]:
    """For each grader, the latest first: the steps that it scored, best first, and of equals the later."""
    by_grader: dict[int | None, list[Manifest]] = {}
    for summary in reversed(summaries):
        if summary.eval_reward is not None:
            by_grader.setdefault(summary.grader, []).append(summary)
    return [sorted(own, key=lambda summary: -(summary.eval_reward or 0)) for own in by_grader.values()]


def is_checkpoint(path: Path) -> bool:
    """Whether `path` is meant to be a checkpoint, whole or not."""
    return (path / MANIFEST).is_file() or (path / "progress.json").is_file()


def stage_folders(path: Path) -> list[Path]:
    """The run folders of the plan in `path`, in order. Empty for any other folder."""
    is_a_run = (path / "metrics.jsonl").exists() or CheckpointStore(path / "checkpoints").steps()
    if is_a_run or not (path / "history.jsonl").is_file():
        return []
    return list(takewhile(os.path.lexists, (path / STAGES / str(number) for number in count(1))))


def plan_folder(run: Path) -> Path | None:
    """That of the plan of which `run` is a stage."""
    return run.parent.parent if run in stage_folders(run.parent.parent) else None


def store_at(path: Path) -> CheckpointStore:
    """The store of a run folder, or of its `checkpoints/` folder. A plan's is that of its latest stage."""
    for stage in reversed(stage_folders(path)):
        if (store := CheckpointStore(stage / "checkpoints")).steps():
            return store
    return CheckpointStore(path / "checkpoints" if (path / "checkpoints").is_dir() else path)


def find_checkpoint(path: Path) -> Path | None:
    """The verified checkpoint that `path` is, or the latest of the run that it is. None if it is neither."""
    if is_checkpoint(path):
        return Checkpoint.open(path).path
    latest = store_at(path).latest()
    return latest.path if latest else None
