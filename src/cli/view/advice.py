"""Signs that a run is wasting its time, each with the setting to change."""

import logging
from collections.abc import Callable, Sequence
from statistics import fmean, median

from ...run.config import RunConfig
from ..report.curves import Curves

logger = logging.getLogger(__name__)

_FEW_STEPS = 3
_MANY_STEPS = 10
_COLLAPSED_ENTROPY = 0.1
"""As a share of the run's first steps."""
_MISMATCH_WITH_LAG = 0.1
_MISMATCH_WITHOUT_LAG = 0.02
"""Well above what a server in bfloat16 gives."""


class Advisor:
    """Gives each warning once in a launch."""

    def __init__(self, config: RunConfig, curves: Curves) -> None:
        self._config, self._curves = config, curves
        self._checks: list[Callable[[RunConfig, Curves], str | None]] = [
            _no_spread,
            _cut_off,
            _entropy_collapse,
            _mismatch,
        ]
        self._steps = 0

    def on_step(self) -> None:
        self._steps += 1
        # The launch may have changed the very setting, and its first batches were sampled before that.
        is_resumed = len(self._curves["time/step"]) > self._steps
        if is_resumed and self._steps < _MANY_STEPS:
            return
        for check in list(self._checks):
            if advice := check(self._config, self._curves):
                logger.warning("%s", advice)
                self._checks.remove(check)


def _no_spread(config: RunConfig, curves: Curves) -> str | None:
    if config.learns_from_ties or (share := _most(curves["reward/no_spread_share"])) is None:
        return None
    settings = config.orchestrator
    fix = f"Raise --orchestrator.rollouts-per-example (now {settings.rollouts_per_example})"
    if settings.buffer.type == "online-difficulty":
        fix += ", or narrow --buffer.min-reward and --buffer.max-reward"
    elif settings.buffer.type != "guided":
        fix += ", or pass over such problems with --buffer.type guided or online-difficulty"
    reward = fmean(curves["reward/mean"][-_FEW_STEPS:] or [0.0])
    return (
        f"In {share:.0%} of recent groups all rollouts got the same reward, so they teach nothing "
        f"(the mean reward is {reward:.2f}). {fix}."
    )


def _cut_off(config: RunConfig, curves: Curves) -> str | None:
    if (share := _most(curves["completion/truncated_share"])) is None:
        return None
    settings = config.orchestrator
    limits = f"--orchestrator.seq-len (now {settings.seq_len})"
    if max_tokens := settings.sampling.max_tokens:
        limits = f"--orchestrator.sampling.max-tokens (now {max_tokens}), within {limits}"
    return f"{share:.0%} of recent completions were cut off before they ended. Raise {limits}."


def _entropy_collapse(config: RunConfig, curves: Curves) -> str | None:
    values = curves["entropy"]
    # Training on fixed examples explores nothing, and is meant to grow sure of them.
    # A student is meant to grow as sure as its teacher.
    if config.is_offline or config.trainer.teacher or len(values) < 2 * _FEW_STEPS:
        return None
    first, latest = median(values[:_FEW_STEPS]), max(values[-_FEW_STEPS:])
    if latest >= first * _COLLAPSED_ENTROPY:
        return None
    return (
        f"Entropy has fallen from {first:.2g} to {latest:.2g}, so the model has almost stopped exploring. "
        f"If the reward should still rise, lower --trainer.optim.lr (now {config.trainer.optim.lr:g}) "
        f"or raise --trainer.loss.entropy-coef (now {config.trainer.loss.entropy_coef:g})."
    )


def _mismatch(config: RunConfig, curves: Curves) -> str | None:
    values = curves["mismatch_kl"][-_FEW_STEPS:]
    lag = max(curves["policy_lag/max"][-_MANY_STEPS:], default=0)
    if len(values) < _FEW_STEPS or min(values) <= (_MISMATCH_WITH_LAG if lag else _MISMATCH_WITHOUT_LAG):
        return None
    if config.orchestrator.buffer.type == "guided" and any(curves["buffer/replayed"][-_FEW_STEPS:]):
        fix = "Pass --no-buffer.replay, or lower --trainer.optim.lr."
    elif lag and config.async_level:
        fix = f"Lower --async-level (now {config.async_level}) or --trainer.optim.lr."
    elif lag:
        fix = "Lower --buffer.max-age or --trainer.optim.lr."
    else:
        fix = (
            "Both hold the same weights, so check the server's precision, and that its logprobs are taken "
            "after --orchestrator.sampling.temperature (in vLLM, `--logprobs-mode processed_logprobs`)."
        )
    return f"The sampler and the trainer disagree: mismatch_kl is {median(values):.2g}. {fix}"


def _most(shares: Sequence[float]) -> float | None:
    """The recent share, if it is nearly all over a few steps or more than half over many."""
    for steps, threshold in ((_FEW_STEPS, 0.9), (_MANY_STEPS, 0.5)):
        if len(shares) >= steps and (share := fmean(shares[-steps:])) > threshold:
            return share
    return None
