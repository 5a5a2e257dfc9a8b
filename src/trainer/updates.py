"""Taking a step's gradients to the optimizer, and what is reported of that."""

import math
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from .communicator import Communicator
from .errors import StepCancelled, StepFailed
from .objectives.base import Gradient, GradientReport
from .optimizer import Optimizer

SKIP_REASONS = ("no_tokens", "no_signal", "non_finite")


@dataclass(frozen=True)
class Update:
    report: GradientReport
    gradient_norm: float
    skip_reason: str | None
    seconds: float
    """In the optimizer."""


def apply_gradients(
    gradients: Iterable[Gradient],
    optimizer: Optimizer,
    team: Communicator,
    lr: float,
    cancelled: threading.Event,
) -> list[Update]:
    """Make all the updates or, with `StepCancelled` or `StepFailed`, none."""
    updates, is_untouched = [], True
    try:
        for gradient in gradients:
            optimizer.zero_gradients()
            report = gradient(cancelled)
            report.pool(team)
            norm = optimizer.finish_gradient() if report.trained_tokens else 0.0
            if cancelled.is_set():
                raise StepCancelled
            # From here on there is no way back, short of keeping a copy of the weights and the optimizer.
            cancelled, is_untouched = threading.Event(), False
            started, reason = time.perf_counter(), _skip_reason(report, norm)
            if reason is None:
                optimizer.update(lr, norm)
            updates.append(Update(report, norm, reason, time.perf_counter() - started))
    except Exception as error:
        if not is_untouched or isinstance(error, StepCancelled):
            raise
        # The failed pass's activations would otherwise stay in memory while the run saves.
        traceback.clear_frames(error.__traceback__)
        raise StepFailed(f"{type(error).__name__}: {error}") from error
    return updates


def summarise(updates: Sequence[Update]) -> dict[str, float]:
    """Token counts are sums over the updates, and the other figures are means."""
    reports = [update.report for update in updates]
    found: defaultdict[str, list[float]] = defaultdict(list)
    for update in updates:
        report = update.report
        measured = {"loss": report.loss, "grad_norm": update.gradient_norm, **report.token_means}
        for name, value in {**measured, **report.metrics}.items():
            if math.isfinite(value):
                found[name].append(value)
    return {
        "loss": 0.0,
        "grad_norm": 0.0,
        **{name: fmean(values) for name, values in found.items()},
        "tokens/trainable": sum(report.trainable_tokens for report in reports),
        "tokens/trained": sum(report.trained_tokens for report in reports),
        "tokens/computed": sum(report.computed_tokens for report in reports),
        "skipped": int(all(update.skip_reason for update in updates)),
    }


def _skip_reason(report: GradientReport, gradient_norm: float) -> str | None:
    if not report.trainable_tokens:
        return "no_tokens"
    if not report.trained_tokens:
        # An update on a zero gradient would move the weights on old momentum alone, and shrink Adam's
        # second moment, which inflates the next real update.
        return "no_signal"
    return None if math.isfinite(gradient_norm) and math.isfinite(report.loss) else "non_finite"
