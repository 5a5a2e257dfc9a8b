"""What the live view says. The loop's thread only sets fields, and the screen's thread lays them out."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from rich.text import Text

from ...core.records import Rollout
from ...orchestrator.batches.batch import Batch
from ...orchestrator.callbacks import Phase
from ...run.config import RunConfig
from ..report.curves import HELD_OUT, Curves, custom_metrics, reward_parts
from ..report.run_files import question
from .widgets import Activity, bar, chart, cut, duration, one_line

_PHASES = {
    "sampling": "Sampling; the trainer waits",
    "sampling and training": "Sampling ahead of the trainer",
    "training": "Training; the sampler waits",
}
_OFFLINE_PHASES = {"sampling": "Reading examples", "sampling and training": "Training"}
_CHARTS = {
    "reward/mean": ("Reward", "green"),
    "teacher_kl": ("Teacher KL", "cyan"),
    "pairs/accuracy": ("Accuracy", "cyan"),
    "loss": ("Loss", "magenta"),
}
_POOLS = ("easy", "normal", "hard")
_RECENT_STEPS = 20
_LABEL = 11


@dataclass(frozen=True)
class Facts:
    step: int
    row: Mapping[str, float]
    """The latest row of metrics."""
    evaluation: Mapping[str, float]
    """The latest row with a held-out reward."""
    checkpoint: Path | None = None
    best: Rollout | None = None
    worst: Rollout | None = None


class Dashboard:
    def __init__(self, config: RunConfig, curves: Curves, facts: Facts) -> None:
        self._config, self._curves, self._facts = config, curves, facts
        self._max_steps = config.max_steps
        self._started = time.monotonic()
        self._activity = Activity("Starting")
        self._evaluated: tuple[int, int] | None = None
        self._laid_out: tuple[Facts, int, int] | None = None
        self._body: list[Text] = []

    def on_phase(self, phase: Phase) -> None:
        label = (_OFFLINE_PHASES if self._config.is_offline else _PHASES).get(phase, phase.capitalize())
        self._activity, self._evaluated = Activity(label), None

    def on_step(self, batch: Batch, metrics: Mapping[str, float]) -> None:
        scored = [entry.rollout for entry in batch.entries if entry.rollout.reward is not None]
        scored = [rollout for rollout in scored if not rollout.help_tokens]
        scored.sort(key=lambda rollout: rollout.reward or 0.0)
        best, worst = (scored[-1], scored[0]) if scored else (None, None)
        self._facts = replace(self._facts, step=batch.step, row=metrics, best=best, worst=worst)

    def on_more_metrics(self, metrics: Mapping[str, float]) -> None:
        self._facts = replace(self._facts, row={**self._facts.row, **metrics})

    def on_eval_progress(self, done: int, total: int) -> None:
        self._evaluated = done, total

    def on_evaluation(self, row: Mapping[str, float]) -> None:
        self._facts = replace(self._facts, evaluation=row)

    def on_save(self, path: Path) -> None:
        self._facts = replace(self._facts, checkpoint=path)

    def __call__(self, width: int, height: int) -> list[Text]:
        facts = self._facts
        head = [cut(self._progress(facts.step, width), width), cut(self._status(), width)]
        if self._laid_out != (facts, width, height):
            # A few rows are left to the messages above.
            room = max(height - 3 - height // 6, 0)
            self._body = [cut(line, width) for line in self._lay_out(facts, width, room)]
            self._laid_out = facts, width, height
        return [Text(), *head, *self._body] if height > 2 else head[:height]

    def _progress(self, step: int, width: int) -> Text:
        count = f"Step {step}/{self._max_steps} "
        times = f" {duration(time.monotonic() - self._started)}"
        if step < self._max_steps and self._curves["time/step"]:
            times += f", {duration(self._seconds_left(step))} left"
        room = max(min(width - len(count) - 29, 50), 0)
        return Text.assemble((count, "bold"), bar(step / self._max_steps, room), times)

    def _seconds_left(self, step: int) -> float:
        seconds = (self._max_steps - step) * self._recent("time/step")
        if evaluation := self._config.orchestrator.eval:
            interval = evaluation.interval
            evaluations = -(-self._max_steps // interval) - step // interval
            seconds += evaluations * self._recent("time/eval")
        return seconds

    def _status(self) -> Text:
        line = self._activity.line()
        if evaluated := self._evaluated:
            done, total = evaluated
            line += Text.assemble("  ", bar(done / total, 20), f" {done}/{total} problems")
        return line

    def _lay_out(self, facts: Facts, width: int, room: int) -> list[Text]:
        """In a short terminal the prompts go first, then the curves, then the last lines."""
        figures = [_field(label, text) for label, text in self._figures(facts).items() if text]
        samples = _samples(facts, with_prompts=room >= len(figures) + 8)
        rows = min(room - len(figures) - len(samples) - 1, 5)
        return [*(self._charts(width, rows) if rows >= 2 else []), *figures, *samples][:room]

    def _charts(self, width: int, rows: int) -> list[Text]:
        # Copies, since the loop's thread adds to them.
        curves = {name: self._curves[name][:] for name in _CHARTS}
        names = [name for name in _CHARTS if curves[name]][: max(1, width // 30)]
        lines = [Text() for _ in range(rows + 1)] if names else []
        for name in names:
            (title, style), values, room = _CHARTS[name], curves[name], width // len(names)
            heading = Text.assemble((f"{title:>8}", "bold"), f" {values[-1]:.3f}")
            for line, part in zip(lines, [heading, *chart(values, room, rows, style)], strict=True):
                part.truncate(room, pad=True)
                line.append(part)
        return lines

    def _figures(self, facts: Facts) -> dict[str, str]:
        return {
            "Parts": _parts(facts.row, held_out=False),
            "Custom": describe_custom({**facts.evaluation, **facts.row}),
            "Speed": self._speed(),
            "Idle": self._idle(),
            "Buffer": _buffer(facts.row),
            "Held-out": self._held_out(facts.evaluation),
            "  parts": _parts(facts.evaluation, held_out=True),
            "Grader": self._curves.grader_change() or "",
            "Checkpoint": one_line(str(facts.checkpoint or "none yet")),
        }

    def _speed(self) -> str:
        if not (seconds := self._recent("time/step")):
            return ""
        tokens = self._recent("tokens/trainable") / seconds
        return f"{seconds:.1f} s a step" + (f", {tokens:,.0f} completion tokens/s" if tokens else "")

    def _idle(self) -> str:
        seconds = self._recent("time/step")
        if not seconds or self._config.is_offline:
            return ""
        trainer, sampler = (
            max(0, 1 - self._recent(f"time/{part}") / seconds) for part in ("train", "sample")
        )
        return f"trainer {trainer:.0%} of the time, sampler {sampler:.0%}"

    def _held_out(self, row: Mapping[str, float]) -> str:
        if not row:
            return ""
        rewards, steps = self._curves[HELD_OUT][:2], self._curves.steps(HELD_OUT)
        since = f", from {rewards[0]:.3f} at step {steps[0]:.0f}" if len(rewards) > 1 else ""
        return f"{row[HELD_OUT]:.3f} at step {row['step']}{since}"

    def _recent(self, name: str) -> float:
        return fmean(self._curves[name][-_RECENT_STEPS:] or [0.0])


def describe_custom(row: Mapping[str, float]) -> str:
    return one_line(", ".join(f"{label} {row[name]:.4g}" for name, label in custom_metrics(row).items()))


def _parts(row: Mapping[str, float], *, held_out: bool) -> str:
    parts = reward_parts(row, held_out=held_out)
    return one_line(", ".join(f"{label} {row[name]:.3f}" for name, label in parts.items()))


def _buffer(row: Mapping[str, float]) -> str:
    if "buffer/pool/easy" in row:
        parts = [f"{row.get(f'buffer/pool/{name}', 0):,.0f} {name}" for name in _POOLS]
    else:
        parts = [f"{row['buffer/tried']:,.0f} problems tried"] if "buffer/tried" in row else []
    if dropped := row.get("buffer/dropped"):
        parts.append(f"{dropped:.0f} of {row.get('buffer/drawn', 0):.0f} draws dropped")
    return ", ".join(parts)


def _samples(facts: Facts, *, with_prompts: bool) -> Sequence[Text]:
    lines = []
    for label, style, rollout in (("Best", "green", facts.best), ("Worst", "red", facts.worst)):
        if rollout is None:
            continue
        reward = f"{label:<5} {rollout.reward:.2f}"
        completion = one_line(rollout.completion) or "(empty)"
        lines.append(Text.assemble((f"{reward:<{_LABEL - 1}} ", style), completion))
        if with_prompts:
            lines.append(_field("  prompt", one_line(question(rollout.prompt)), "dim"))
    return lines


def _field(label: str, text: str, style: str = "") -> Text:
    return Text.assemble((f"{label:<{_LABEL}}", "dim"), (text, style))
