"""The end of a run: what improved, where the model is, and what to run next."""

from collections.abc import Iterator
from pathlib import Path

from ...core.text import command_line
from ...orchestrator.checkpoint.store import plan_folder, store_at
from ...run.config import RunConfig
from ...run.objects.check import named_objects
from ..report.curves import HELD_OUT, Curves
from ..report.paired import compare
from ..report.run_files import RunFiles


def summary(config: RunConfig, curves: Curves, step: int) -> str:
    folder, files = config.output_dir, RunFiles(config.output_dir)
    trained, sampled = curves.trend("reward/mean"), curves.trend("reward/sampled_mean")
    figures = {
        "Training reward": trained,
        # A buffer that filters by reward holds the mean of what it trains on steady, however much is learnt.
        "Sampled reward": sampled if sampled != trained else None,
        "Teacher KL": curves.trend("teacher_kl"),
        "Training loss": None if trained or curves["teacher_kl"] else curves.trend("loss"),
        "Held-out reward": curves.trend(HELD_OUT),
        "Held-out change": _held_out_change(curves, files),
    }
    commands = (f"  {command_line(args)}" for args in _next_commands(config, step))
    return "\n".join(
        [
            f"Finished at step {step}. The model is in {folder / 'model'}.",
            *(f"  {label:<16} {text}" for label, text in figures.items() if text),
            *(f"  {note}" for note in (files.branch_note(), curves.grader_note()) if note),
            *([] if plan_folder(folder) else ["Next:", *commands]),
        ]
    )


def _held_out_change(curves: Curves, files: RunFiles) -> str | None:
    steps = curves.steps(HELD_OUT)
    if len(steps) < 2 or not {steps[0], steps[-1]} <= files.eval_files().keys():
        return None
    change = compare(files.held_out_rewards(int(steps[0])), files.held_out_rewards(int(steps[-1])))
    return str(change or "unknown: the two evaluations have no problem in common")


def _next_commands(config: RunConfig, step: int) -> Iterator[list[str]]:
    folder = config.output_dir
    yield ["report", as_argument(folder), "--out", as_argument(folder / "report.html")]
    if step in store_at(folder).steps():
        # An early stop would only recur, and the command has no objects to give.
        if step == config.max_steps and not named_objects(config):
            resume = ["--ckpt.resume-step", "latest", "--max-steps", str(2 * step)]
            yield [f"@{folder / 'config.toml'}", "--output-dir", as_argument(folder), *resume]
        if not config.is_offline:
            yield ["buffer", "stats", as_argument(folder)]
    yield ["serve", "--model-name", as_argument(folder / "model")]


def as_argument(path: Path) -> str:
    return f"./{path}" if str(path).startswith(("-", "@")) else str(path)
