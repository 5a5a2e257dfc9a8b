"""The model that a run started from. A checkpoint pins it, because it is the KL reference."""

import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path

from policy.source import ModelSource, resolve_model
from rl.run.plan import Plan, Resume
from rlcore.config import ModelConfig
from rlcore.errors import UserError

logger = logging.getLogger(__name__)


def starting_model(plan: Plan, scratch: Path) -> ModelSource:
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
    if trainer.lora or trainer.kl_coef(plan.config.algorithm):
        needs = f"{'LoRA' if trainer.lora else 'The KL penalty'} needs the starting model"
        raise UserError(f"{problem} {needs}: put it back, or name its new place.")
    logger.warning("%s This run can do without it, and goes on from the checkpoint alone.", problem)
    return ModelSource(wanted.name, _borrow(resume, scratch / "start"), pin)


def _borrow(resume: Resume, folder: Path) -> Path:
    """The checkpoint's model, where retention cannot take it from a server that restarts."""

    def link_or_copy(source: str, target: str) -> None:
        with suppress(OSError):
            return os.link(source, target)
        shutil.copyfile(source, target)

    shutil.copytree(resume.checkpoint.path / "model", folder, copy_function=link_or_copy)
    return folder.resolve()
