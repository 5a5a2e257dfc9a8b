"""All that a rank needs to build the same trainer as the others."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from policy.source import ModelSource, resolve_model
from rlcore.config import ModelConfig
from rlcore.errors import UserError
from trainer.config import Algorithm, TrainerConfig


class Setup(BaseModel, frozen=True):
    """Rank 0 sends it, so no other rank reads a config file or runs the user's code."""

    config: TrainerConfig
    source: ModelSource
    max_steps: int | None
    seed: int
    micro_batch_size: int | None
    algorithm: Algorithm
    threads: int
    landmark: Path
    """A file that rank 0 has just made in the run's folder."""

    def trainer_arguments(self) -> dict[str, Any]:
        names = ("config", "max_steps", "seed", "micro_batch_size", "algorithm")
        return {"source": self._source_here(), **{name: getattr(self, name) for name in names}}

    def _source_here(self) -> ModelSource:
        """A host may have a cache of its own for models from the hub."""
        source = self.source
        if source.path.is_dir():
            return source
        if source.is_folder:
            raise UserError(
                f"This host cannot see the model in {source.path}. Put it on a shared file system."
            )
        return replace(source, path=resolve_model(ModelConfig(name=source.name, revision=source.pin)).path)
