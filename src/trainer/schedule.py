"""The learning rate as a pure function of the step, so that there is no scheduler state to save."""

import math

from rlcore.errors import UserError
from trainer.config import SchedulerConfig, TrainerConfig


def check_schedule(scheduler: SchedulerConfig, max_steps: int | None) -> None:
    """Refuse a decay that has no end to aim at."""
    if scheduler.type != "constant" and scheduler.decay_steps is None and max_steps is None:
        raise UserError(f"A {scheduler.type} scheduler needs --max-steps or --trainer.scheduler.decay-steps.")


def learning_rate(config: TrainerConfig, step: int, max_steps: int | None) -> float:
    """The rate of `step`, counted from 1. No step of a run is wasted on a rate of zero.

    Warm-up reaches the peak on its last step. The decay leaves the peak after its first step, and
    reaches `min_lr` just after its last.
    """
    scheduler, peak = config.scheduler, config.optim.lr
    if step <= scheduler.warmup_steps:
        return peak * step / scheduler.warmup_steps
    if scheduler.type == "constant":
        return peak
    decay_steps = scheduler.decay_steps or max((max_steps or 0) - scheduler.warmup_steps, 1)
    first_decay_step = max(scheduler.warmup_steps, (max_steps or 0) - decay_steps) + 1
    progress = min(max((step - first_decay_step) / decay_steps, 0.0), 1.0)
    share = 1 - progress if scheduler.type == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return scheduler.min_lr + (peak - scheduler.min_lr) * share
