"""How a step ends when it is told to stop."""


class StepCancelled(Exception):
    """The step was abandoned before the optimizer moved, so the trainer is as it was before it."""
