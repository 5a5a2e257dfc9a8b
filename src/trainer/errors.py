"""The ways in which a step ends early."""

import torch

from ..core.errors import RunError
from ..core.plugins import describe_error
from ..model.devices import describe_shortage


class StepCancelled(Exception):
    """The step was abandoned before the optimizer moved, so the trainer is as it was before it."""


class StepFailed(Exception):
    """The step broke before the optimizer moved, so the step before can still be saved. See `__cause__`."""


class LossFailed(RunError):
    """The user's own loss gave no usable result. Every rank has left the step before the optimizer moved."""


class Diverged(RunError):
    """The weights are no use any more, so they must not be saved."""


def describe_failure(error: BaseException) -> str:
    """Why a step failed, and what to do if that was for want of memory."""
    cause = error.__cause__ or error if isinstance(error, StepFailed) else error
    if not isinstance(cause, torch.OutOfMemoryError):
        return describe_error(cause)
    advice = "Lower --trainer.micro-batch-tokens, or pass --trainer.activation-checkpointing."
    return f"{describe_shortage(cause)} {advice}"
