"""What a launch is to do: its config, and the checkpoint that it continues from, if any."""

import logging
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ...core.config import ModelConfig
from ...core.disk import link_or_copy
from ...core.errors import UserError
from ...model.files.source import ModelSource, resolve_model
from ...orchestrator.checkpoint.config import CheckpointConfig
from ...orchestrator.checkpoint.store import Checkpoint
from ..config import RunConfig
from .choices import Choices, choices_in
from .record import LaunchRecord

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Resume:
    checkpoint: Checkpoint
    is_own: bool
    """Whether the checkpoint is one of this run folder's."""
    saved_config: RunConfig

    @cached_property
    def record(self) -> LaunchRecord:
        return LaunchRecord.of(self.checkpoint)

    @cached_property
    def choices(self) -> Choices:
        if self.record.choices is not None:
            return self.record.choices
        # Before launches chose, the sampler had only float32, and so had the trainer on a CPU.
        machine = self.record.machine
        had_no_gpu = machine.get("GPU") == "none" or machine.get("torch", "").endswith("+cpu")
        on_cpu = had_no_gpu or self.saved_config.trainer.device == "cpu"
        implied: Choices = {"inference.dtype": "float32"}
        if on_cpu:
            implied["trainer.dtype"] = "float32"
        return implied | choices_in(self.saved_config)


@dataclass(frozen=True)
class LaunchPlan:
    config: RunConfig
    resume: Resume | None
    sets_from_scratch: bool = False
    """Whether a flag or a variable sets `buffer.from_scratch`, which a resume ignores."""

    @property
    def ckpt(self) -> CheckpointConfig:
        """Also for a run without `--ckpt`, which still saves when it is stopped."""
        return self.config.ckpt or CheckpointConfig()

    @property
    def restores_data(self) -> bool:
        return self.resume is not None and not self.ckpt.skip_buffer

    @cached_property
    def teacher(self) -> ModelSource | None:
        """The one that the trainer loads, perhaps without its weights yet. A resume keeps its commit."""
        if (wanted := self.config.trainer.local_teacher) is None:
            return None
        saved, revision = self.resume and self.resume.saved_config.trainer.local_teacher, wanted.revision
        if self.resume and saved and (saved.name, saved.revision) == (wanted.name, revision):
            pin = self.resume.record.teacher_pin or ""
            revision = revision if pin.startswith("sha256:") else pin or revision
        try:
            return resolve_model(ModelConfig(name=str(wanted.name), revision=revision), weights=False)
        except UserError as error:
            raise UserError(f"Cannot load the teacher. {error}") from error


def starting_model(plan: LaunchPlan, scratch: Path | None) -> ModelSource:
    """Without `scratch`, a checkpoint that stands in for the model is read where it lies."""
    wanted, resume = plan.config.model, plan.resume
    if resume is None:
        return resolve_model(wanted)
    pin, saved = resume.record.model_pin, resume.saved_config.model
    try:
        # A branch on the hub may have moved on.
        is_on_hub = wanted == saved and not pin.startswith("sha256:")
        source = resolve_model(ModelConfig(name=wanted.name, revision=pin) if is_on_hub else wanted)
        if source.pin == pin:
            return source
        problem = f"{wanted.name} does not hold the weights that this run started from ({saved.name}, {pin})."
    except UserError as error:
        problem = str(error)
    if wanted != saved:
        raise UserError(f"{problem} A resume cannot change the model; start a new run for that.")
    trainer = plan.config.trainer
    if trainer.lora or plan.config.method.needs_reference(trainer):
        needs = f"{'LoRA' if trainer.lora else 'The loss'} needs the starting model"
        raise UserError(f"{problem} {needs}: put it back, or name its new place.")
    logger.warning("%s This run can do without it, and goes on from the checkpoint alone.", problem)
    path = _borrow(resume, scratch / "start") if scratch else resume.checkpoint.path / "model"
    return ModelSource(wanted.name, path, pin)


def _borrow(resume: Resume, folder: Path) -> Path:
    """The checkpoint's model, where retention cannot take it from a server that restarts."""
    shutil.copytree(resume.checkpoint.path / "model", folder, copy_function=link_or_copy)
    return folder.resolve()
