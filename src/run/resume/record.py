"""What a checkpoint keeps about the launch that wrote it: the config, and the identity of its inputs."""

import datetime
import importlib.metadata
import os
import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from ...core.objects import given_objects
from ...core.stateful import Slot, Snapshot, json_snapshot, read_json_snapshot
from ...orchestrator.checkpoint.store import Checkpoint
from ...orchestrator.progress import Progress
from ..config import RunConfig
from ..cores import Threads
from ..dump import saved_table, to_toml
from ..lineage import Stage, write_lineage
from ..objects.check import named_objects
from .choices import Choices
from .sources import MODEL_KEY, digest, source_file, texts

PART = "launch"


class Source(BaseModel):
    text: str
    """As the config spells it."""
    path: str
    """Relative to the run's folder, so that it holds from any working folder and after a move.

    Empty for an object that was given to `rl.train`.
    """
    digest: str


class LaunchRecord(BaseModel):
    run_id: str
    model_pin: str
    earlier_stages: list[Stage]
    sources: dict[str, Source]
    machine: dict[str, str]
    """What else the bits depend on."""
    date: datetime.date | None = None
    """The day that the run began, which is today for its chat template."""
    choices: Choices | None = None
    """The settings that a launch may choose, as they were in effect. Release bd49dfd has none."""
    grader: int | None = None
    teacher_pin: str | None = None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "LaunchRecord":
        return cls.model_validate_json(read_json_snapshot(Slot(checkpoint.path, PART)))


def read_sources(config: RunConfig, model_pin: str) -> dict[str, Source]:
    objects = {
        key: Source(text=spec, path="", digest=given_objects[spec].digest)
        for key, spec in named_objects(config).items()
    }
    return objects | {
        setting.key: Source(
            text=setting.text,
            path=os.path.relpath(path.resolve(), config.output_dir.resolve()),
            digest=model_pin if setting.key == MODEL_KEY else digest(path),
        )
        for setting in texts(config)
        if (path := source_file(setting, config))
    }


def describe_machine(threads: Threads, workers: int) -> dict[str, str]:
    versions = {name: importlib.metadata.version(name) for name in ("torch", "transformers")}
    chips = {"CPU": _cpu(), "GPU": _gpus()}
    counts = {
        "trainer workers": workers,
        "trainer threads": threads.trainer,
        "server threads": threads.server,
    }
    return {**versions, **chips, **{name: str(count) for name, count in counts.items()}}


def _cpu() -> str:
    """Kernels are chosen by maker and vector width, and a preempted job often comes back on another host."""
    import torch

    name = platform.machine()
    with suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text(encoding="utf-8"))[0]
    return f"{name} with {torch.backends.cpu.get_cpu_capability()}"


def _gpus() -> str:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return ", ".join(sorted({torch.cuda.get_device_name(index) for index in range(count)})) or "none"


@dataclass(frozen=True)
class LaunchPart:
    config: RunConfig
    record: LaunchRecord
    progress: Progress

    def lineage(self) -> list[Stage]:
        progress = self.progress
        stage = Stage(
            run_id=self.record.run_id,
            started_from=_without_folders(self.config.model.name, self.record.model_pin),
            pin=self.record.model_pin,
            algorithm=self.config.algorithm,
            environments=[each.name or Path(each.id).name for each in self.config.orchestrator.environments],
            step=progress.step,
            eval_reward=progress.present_reward,
            dtype=str((self.record.choices or {}).get("trainer.dtype", "float32")),
        )
        return [*self.record.earlier_stages, stage]

    def snapshot(self) -> Snapshot:
        lineage = self.lineage()

        def write(slot: Slot) -> None:
            (slot.root / "config.toml").write_text(to_toml(saved_table(self.config)), encoding="utf-8")
            write_lineage(slot.root / "model", lineage)
            json_snapshot(self.record.model_dump_json(indent=1))(slot)

        return write

    def restore(self, slot: Slot) -> None:
        """The record is read before any part is built, and each launch writes its own."""


def _without_folders(name: str, pin: str) -> str:
    """A model card gets published, and should not show the folders of the machine that made it."""
    return Path(name).name if pin.startswith("sha256:") else name
