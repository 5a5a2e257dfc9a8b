"""The two ways in which a step ends early and leaves the trainer as it was."""


class StepCancelled(Exception):
    """The step was abandoned before the optimizer moved, so the trainer is as it was before it."""


class StepFailed(Exception):
    """The step broke before the optimizer moved, so the step before can still be saved. See `__cause__`."""
