"""From the settings to a launch plan: the checkpoint that they name, and the config saved with it."""

import logging
import os
from dataclasses import replace
from pathlib import Path

from ...core.config import Config
from ...core.errors import UserError
from ...orchestrator.checkpoint.config import CheckpointConfig
from ...orchestrator.checkpoint.store import Checkpoint, CheckpointStore, find_checkpoint, is_checkpoint
from ...run.config import RunConfig
from ...run.dump import saved_table
from ...run.objects.check import check_objects
from ...run.resume.plan import LaunchPlan, Resume
from ...run.resume.sources import Setting, rewrite
from ...run.trust.gate import Gate
from .layers import Layer, has, leaves, read_layer
from .resolve import Layers, merge_layers, resolve_layers
from .validation import build

logger = logging.getLogger(__name__)


class RunLocation(Config):
    """The settings that say where a checkpoint is, which must be known before its config can be read."""

    output_dir: Path = RunConfig.model_fields["output_dir"].default
    ckpt: CheckpointConfig | None = None

    @classmethod
    def of(cls, layers: Layers) -> "RunLocation":
        table = {key: value for key, value in merge_layers(layers).items() if key in cls.model_fields}
        where = build(cls, table, [*layers.files, *layers.overrides])
        if where.ckpt and where.ckpt.resume_step is not None and (folder := _folder_of_config(layers)):
            return where.model_copy(update={"output_dir": folder})
        return where

    @property
    def folder(self) -> Path:
        return self.output_dir.expanduser()


def make_plan(layers: Layers, *, trust_code: bool) -> LaunchPlan:
    where = RunLocation.of(layers)
    given = Layers(
        layers.files, [*layers.overrides, Layer("--output-dir", {"output_dir": str(where.folder)})]
    )
    if (found := _find_checkpoint(where, trust_code)) is None:
        config = resolve_layers(given).config
        check_objects(config, is_resume=False)
        return LaunchPlan(config, None)
    gate, resume = found
    config = resolve_layers(replace(given, files=layers.files or [_saved_layer(resume.checkpoint)])).config
    # Before the gate, since --trust-code would not bring them back.
    check_objects(config, is_resume=True)
    if not layers.files and resume.is_own:
        _note_later_config(resume, where.folder)
    if resume.is_own and config.ckpt and config.ckpt.resume_from and config.ckpt.resume_step == "auto":
        # These were for the hand-over from the other run, and must not act again at each restart.
        own = config.ckpt.model_copy(update={"skip_buffer": False, "skip_optimizer": False})
        config = config.model_copy(update={"ckpt": own})
    moved = rewrite(config, lambda setting: _relocate(setting, resume, where.folder))
    gate.admit_resume(resume, config, moved, merge_layers(given))
    from_scratch = ("orchestrator", "buffer", "from_scratch")
    return LaunchPlan(moved, resume, any(has(each.table, from_scratch) for each in layers.overrides))


def inherit_config(checkpoint: Checkpoint) -> Layer:
    """Another run's config, as the base of a new run's. What is made of it has yet to pass the gate."""
    earlier = _resume(checkpoint, is_own=False)
    config = rewrite(earlier.saved_config, lambda setting: _relocate(setting, earlier, Path()))
    return Layer(_saved_layer(earlier.checkpoint).source, saved_table(config))


def _folder_of_config(layers: Layers) -> Path | None:
    """A run's own config.toml means that run, also after its folder was copied or moved."""
    naming = [layer for layer in [*layers.files, *layers.overrides] if "output_dir" in layer.table]
    if not naming or naming[-1] not in layers.files:
        return None
    file = Path(naming[-1].source)
    return file.parent if file.name == "config.toml" and (file.parent / "history.jsonl").exists() else None


def _note_later_config(resume: Resume, folder: Path) -> None:
    file = folder / "config.toml"
    if not file.exists():
        return
    saved, later = dict(leaves(_saved_layer(resume.checkpoint).table)), dict(leaves(read_layer(file).table))
    keys = [key for key in {**saved, **later} if saved.get(key) != later.get(key) and key != ("output_dir",)]
    if keys:
        logger.warning(
            "Using the config of step %d. A later launch had other settings, which @%s would take: %s.",
            resume.checkpoint.step,
            file,
            ", ".join(f"{'.'.join(key)} = {later.get(key, 'unset')}" for key in keys),
        )


def _find_checkpoint(where: RunLocation, trust_code: bool) -> tuple[Gate, Resume] | None:
    ckpt, store = where.ckpt, CheckpointStore(where.folder / "checkpoints")
    if ckpt is None or not ckpt.resumes:
        return None
    if isinstance(ckpt.resume_step, int) or (ckpt.resume_step is not None and store.steps()):
        gate = Gate.open(where.folder, trust_code=trust_code)
        if own := store.open(ckpt.resume_step) if isinstance(ckpt.resume_step, int) else store.latest():
            return gate, _resume(own, is_own=True)
    if ckpt.resume_step == "latest":
        raise UserError(
            f"There is no checkpoint in {store.folder}. Check --output-dir, or use --ckpt.resume-step auto "
            "to start afresh when there is none."
        )
    if ckpt.resume_from is None:
        logger.info("There is no checkpoint in %s, so this is a fresh start.", store.folder)
        return None
    given = ckpt.resume_from.expanduser()
    gate = Gate.open(given, trust_code=trust_code)
    path = given if is_checkpoint(given) else find_checkpoint(given)
    if path is None:
        raise UserError(f"--ckpt.resume-from: {given} is not a checkpoint, nor a run that has one.")
    return gate, _resume(Checkpoint.open(path), is_own=path.resolve().parent == store.folder.resolve())


def _relocate(setting: Setting, resume: Resume, folder: Path) -> str:
    """Find a file of the saved run again, after a move or from another working folder."""
    saved = resume.record.sources.get(setting.key)
    if saved is None or saved.text != setting.text or not saved.path:
        return setting.text
    is_copy = saved.path.startswith("inputs/")
    if setting.exists and not is_copy:
        return setting.text
    run = folder if resume.is_own else resume.checkpoint.path.resolve().parents[1]
    moved = run / saved.path if is_copy else Path(os.path.normpath(run.resolve() / saved.path))
    is_module = not setting.exists and moved.suffix == ".py" and setting.path.suffix != ".py"
    return setting.at(moved) if moved.exists() and not is_module else setting.text


def _resume(checkpoint: Checkpoint, *, is_own: bool) -> Resume:
    return Resume(checkpoint, is_own, resolve_layers(Layers([_saved_layer(checkpoint)], [])).config)


def _saved_layer(checkpoint: Checkpoint) -> Layer:
    layer = read_layer(checkpoint.path / "config.toml")
    # The folder may have moved since.
    return Layer(layer.source, {key: value for key, value in layer.table.items() if key != "output_dir"})
