"""Hooks into the loop, for the user's own code and for early stopping."""

import json
import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

from ..core.errors import RunError, UserError, suggest
from ..core.plugins import describe_error, load_plugin
from ..core.stateful import Slot, Snapshot, json_snapshot, read_json_snapshot
from .batches.batch import Batch
from .config import CallbackConfig, EarlyStoppingConfig

logger = logging.getLogger(__name__)

Phase = Literal["sampling", "sampling and training", "training", "evaluating", "saving"]

CUSTOM = "custom/"
"""How the names of the user's own metrics begin."""


class RunControl:
    """What a callback sees of the run, and can ask of it."""

    def __init__(self, *, max_steps: int, output_dir: Path) -> None:
        self.step = 0
        self.max_steps = max_steps
        self.output_dir = output_dir
        self.save_requested = False
        self.stop_reason: str | None = None
        self._logged: dict[str, float] | None = None

    def log_metric(self, name: str, value: float) -> None:
        """Add `custom/NAME` to this step's metrics, from `on_step_end` or `on_evaluation`."""
        if self._logged is None:
            raise ValueError(
                "log_metric works only in on_step_end and on_evaluation, which have a step's row"
            )
        if not (isinstance(name, str) and name.isprintable() and name):
            raise ValueError(f"{name!r:.60} cannot be the name of a metric")
        if not hasattr(value, "__float__"):
            raise TypeError(f"the metric {name} must be a number, not {value!r:.60}")
        if math.isfinite(number := float(value)):
            self._logged[CUSTOM + name.removeprefix(CUSTOM)] = number

    def request_save(self) -> None:
        """Save at the next step boundary, with or without `--ckpt`."""
        self.save_requested = True

    def request_stop(self, reason: str = "a callback asked for it") -> None:
        """End the run at the next step boundary, as if this were its last step."""
        self.stop_reason = reason


def is_over(run: RunControl) -> bool:
    return run.step >= run.max_steps or run.stop_reason is not None


class Callback:
    """Override any of these. They run between steps, in the order of the config."""

    def on_run_start(self, run: RunControl) -> None:
        """At each launch, after the state has been restored."""

    def on_evaluation(self, run: RunControl, metrics: Mapping[str, float]) -> None:
        """After each evaluation, with its `eval/` metrics."""

    def on_step_end(self, run: RunControl, metrics: Mapping[str, float]) -> None:
        """After each step and its evaluation, before its checkpoint, with its row of metrics."""

    def on_save(self, run: RunControl, path: Path) -> None:
        """At the first step boundary after a checkpoint is committed. Timing decides which that is."""

    def on_run_end(self, run: RunControl) -> None:
        """When the launch ends: finished, stopped or failed."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint should keep, as JSON values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""


class EarlyStopping(Callback):
    def __init__(self, config: EarlyStoppingConfig, grader: int | None) -> None:
        self._config, self._grader = config, grader
        self._best: float | None = None
        self._misses = 0

    def on_run_start(self, run: RunControl) -> None:
        self._stop_if_stalled(run)

    def on_step_end(self, run: RunControl, metrics: Mapping[str, float]) -> None:
        name = self._config.metric
        if name not in metrics:
            is_expected = not name.startswith("eval/") or "eval/reward/mean" in metrics
            if name.startswith(CUSTOM):  # A callback may log it at any steps.
                return self._note_absence(run, metrics)
            had_only_help = "help/reward/mean" in metrics and "reward/mean" not in metrics
            if is_expected and self._best is None and not had_only_help:
                raise UserError(f"Early stopping watches {name}, which is no metric.{suggest(name, metrics)}")
            return
        # A batch that was sampled ahead keeps the rewards of the grader before.
        if not name.startswith("eval/") and metrics.get("grader/batch", self._grader) != self._grader:
            return
        sign = 1 if self._config.mode == "max" else -1
        if self._best is None or sign * (metrics[name] - self._best) > self._config.min_delta:
            self._best, self._misses = metrics[name], 0
        else:
            self._misses += 1
        self._stop_if_stalled(run)

    def _note_absence(self, run: RunControl, metrics: Mapping[str, float]) -> None:
        if self._best is None and run.step == 1:
            logger.warning(
                "Early stopping watches %s, which no callback before it in the list has logged yet.%s",
                *(self._config.metric, suggest(self._config.metric, metrics)),
            )

    def state_dict(self) -> dict[str, Any]:
        return {
            "watches": [self._config.metric, self._config.mode],
            "grader": self._grader,
            "best": self._best,
            "misses": self._misses,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        is_comparable = state.get("grader", self._grader) == self._grader
        if is_comparable and state["watches"] == [self._config.metric, self._config.mode]:
            self._best, self._misses = state["best"], state["misses"]

    def _stop_if_stalled(self, run: RunControl) -> None:
        if self._misses >= self._config.patience:
            run.request_stop(
                f"{self._config.metric} did not improve on {self._best:.4g} "
                f"in its last {self._misses} values (early-stopping's patience)"
            )


class Callbacks:
    """A run's callbacks, as one stateful part."""

    def __init__(self, configs: Sequence[CallbackConfig], grader: int | None = None) -> None:
        # Keyed by class, not by file or position, so that state survives a move and a longer list.
        seen: Counter[str] = Counter()
        self._callbacks: dict[str, Callback] = {}
        for callback in (_build(config, grader) for config in configs):
            name = type(callback).__name__
            seen[name] += 1
            self._callbacks[name if seen[name] == 1 else f"{name}#{seen[name]}"] = callback
        # State that cannot be saved should fail now, not at the first checkpoint.
        try:
            self.snapshot()
        except RunError as error:
            raise UserError(str(error)) from None

    def call(self, hook: str, *arguments: object) -> None:
        for name in self._callbacks:
            self._call(name, hook, *arguments)

    def call_with_metrics(self, hook: str, run: RunControl, metrics: Mapping[str, float]) -> dict[str, float]:
        """The metrics that the callbacks add. Each sees those of the ones before it."""
        logged = run._logged = {}
        try:
            for name in self._callbacks:
                self._call(name, hook, run, {**metrics, **logged})
        finally:
            run._logged = None
        return logged

    def snapshot(self) -> Snapshot:
        states = {name: self._call(name, "state_dict") for name in self._callbacks}
        for name, state in states.items():
            try:
                json.dumps(state)
            except (TypeError, ValueError) as error:
                raise RunError(f"The state of the callback {name} is not JSON: {error}.") from None
        return json_snapshot(json.dumps(states))

    def restore(self, slot: Slot) -> None:
        states = json.loads(read_json_snapshot(slot))
        for name in self._callbacks:
            if name in states:
                self._call(name, "load_state_dict", states[name])

    def _call(self, name: str, hook: str, *arguments: object) -> Any:
        try:
            return getattr(self._callbacks[name], hook)(*arguments)
        except UserError:
            raise
        except Exception as error:
            logger.debug("The callback's traceback:", exc_info=True)
            raise RunError(f"The callback {name} failed in {hook}: {describe_error(error)}") from error


def _build(config: CallbackConfig, grader: int | None) -> Callback:
    if isinstance(config, EarlyStoppingConfig):
        return EarlyStopping(config, grader)
    found = load_plugin(config.type, group="rl.callbacks")
    if isinstance(found, Callback) and not config.model_extra:
        return found
    if not (isinstance(found, type) and issubclass(found, Callback)):
        raise UserError(f"{config.type} must be a subclass of rl.Callback.")
    try:
        return found(**(config.model_extra or {}))
    except Exception as error:
        raise UserError(f"Cannot make the callback {config.type}: {describe_error(error)}") from error


class Observer(Protocol):
    def on_phase(self, phase: Phase) -> None:
        """What the loop waits for from now on."""

    def on_step(self, batch: Batch, metrics: Mapping[str, float]) -> None:
        """A step's row of metrics, as it was logged."""

    def on_more_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """What the callbacks then added to that row."""

    def on_eval_progress(self, done: int, total: int) -> None:
        """In problems."""

    def on_evaluation(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def on_save(self, path: Path) -> None: ...
