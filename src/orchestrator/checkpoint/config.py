"""The `[ckpt]` table."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from ...core.config import Config

RESUME_KEYS = frozenset({"resume_step", "resume_from", "skip_buffer", "skip_optimizer"})
"""These describe one launch, not the run, so a saved config leaves them out."""


class CheckpointConfig(Config):
    interval: int = Field(50, ge=1, description="Save every this many steps, and always at the last.")
    interval_minutes: float | None = Field(
        None, gt=0, description="Also save once this long has passed since the last save."
    )
    grace: float = Field(
        20.0, ge=0, description="Seconds that a stop signal waits for the step to end before saving anyway."
    )
    timeout: float = Field(3600.0, gt=0, description="Seconds after which an unfinished save has failed.")
    keep: int | None = Field(
        None,
        ge=1,
        description="Keep the latest this many. Unset keeps all, or 1 beside keep_every and keep_best.",
    )
    keep_every: int | None = Field(None, ge=1, description="Also keep steps that are multiples of this.")
    keep_best: int | None = Field(
        None, ge=1, description="Also keep this many by held-out reward. Saves at every evaluation."
    )
    resume_step: NonNegativeInt | Literal["latest", "auto"] | None = Field(
        None, description="Resume from step N, latest, or auto (latest if there is one, else a fresh start)."
    )
    resume_from: Path | None = Field(None, description="Resume from a checkpoint folder of another run.")
    skip_buffer: bool = Field(False, description="At a resume, start a new buffer and drop queued batches.")
    skip_optimizer: bool = Field(False, description="At a resume, start a new optimizer.")

    @property
    def resumes(self) -> bool:
        return self.resume_step is not None or self.resume_from is not None

    @model_validator(mode="after")
    def _check_resume_keys(self) -> Self:
        if self.resume_from is not None and self.resume_step not in (None, "auto"):
            raise ValueError("resume_from names its own step, so it goes only with resume_step = auto")
        skips = self.skip_buffer or self.skip_optimizer
        if skips and not self.resumes:
            raise ValueError("skip_buffer and skip_optimizer need resume_step or resume_from")
        if skips and self.resume_step == "auto" and self.resume_from is None:
            raise ValueError(
                "with resume_step = auto, a skip would discard that state again at every restart; "
                "skip once, with resume_step = latest"
            )
        return self
