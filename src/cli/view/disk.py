"""Warns when the run's disk will not hold what is still to be saved."""

import logging
import math
import shutil
from contextlib import suppress
from pathlib import Path

from rich.filesize import decimal
from safetensors import SafetensorError, safe_open

from ...core.config import ModelConfig
from ...core.disk import files_under
from ...core.errors import UserError
from ...model.files.source import weight_files
from ...run.config import RunConfig

logger = logging.getLogger(__name__)


class DiskWatch:
    def __init__(self, config: RunConfig, checkpoint: Path | None) -> None:
        self._config = config
        self._model_bytes = _weight_bytes(config)
        optim = config.trainer.optim
        moments = 2 if optim.type == "adamw" else int(optim.momentum > 0)
        self._checkpoint_bytes = self._model_bytes * (1 + moments)
        self._has_warned = False
        if checkpoint is not None:
            self.on_save(checkpoint)

    def on_save(self, checkpoint: Path) -> None:
        """A real checkpoint's size replaces the estimate."""
        with suppress(OSError):
            size = sum(path.stat().st_size for path in files_under(checkpoint))
            self._checkpoint_bytes = size or self._checkpoint_bytes

    def check(self) -> None:
        config, folder = self._config, self._config.output_dir
        # A save in progress has taken its room already, and may free an older checkpoint's.
        if self._has_warned or any(folder.glob("checkpoints/.*-step_*")):
            return
        needed = self._model_bytes + (self._checkpoint_bytes if config.ckpt else 0)
        with suppress(OSError):
            if (free := shutil.disk_usage(folder).free) < needed:
                self._has_warned = True
                logger.warning("%s has %s free, but %s", folder, decimal(free), self._advice(needed))

    def _advice(self, needed: int) -> str:
        if self._config.ckpt is None:
            return f"the final model needs about {decimal(needed)}. Make room, or change --output-dir."
        return (
            f"the next checkpoint and the final model need about {decimal(needed)}. "
            "Make room, keep fewer with --ckpt.keep, or change --output-dir."
        )


def _weight_bytes(config: RunConfig) -> int:
    """Of what is trained, in float32. 0 if the starting model is gone, as a resume allows."""
    shapes: dict[str, list[int]] = {}
    with suppress(OSError, ValueError, UserError, SafetensorError):
        for path in weight_files(_folder_of(config.model)):
            with safe_open(path, framework="numpy") as file:
                names = file.keys()
                shapes |= {name: file.get_slice(name).get_shape() for name in names}
    if lora := config.trainer.lora:
        return 4 * sum(lora.rank * sum(shape) for shape in shapes.values() if len(shape) == 2)
    return 4 * sum(map(math.prod, shapes.values()))


def _folder_of(model: ModelConfig) -> Path:
    folder = Path(model.name).expanduser()
    if folder.is_dir():
        return folder
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(model.name, "config.json", revision=model.revision)
    return Path(cached).parent if isinstance(cached, str) else folder
