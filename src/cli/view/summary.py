"""The end of a run: what improved, where the model is, and what to run next."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

from ...core.text import command_line
from ...orchestrator.checkpoint.store import store_at
from ...run.config import RunConfig
from ..report.paired import compare
from ..report.run_files import RunFiles
from .curves import Curves


def summary(config: RunConfig, curves: Curves, step: int) -> str:
    folder = config.output_dir
    return "\n".join(
        [
            f"Finished at step {step}. The model is in {folder / 'model'}.",
            *_training(curves),
            *_held_out(RunFiles(folder)),
            "Next:",
            *(f"  {command_line(args)}" for args in _next_commands(config, step)),
        ]
    )


def _training(curves: Curves) -> Iterator[str]:
    # A buffer that filters by reward holds the mean of what it trains on steady, however much is learnt.
    rewards = curves["reward/sampled_mean"] or curves["reward/mean"]
    label, values = ("Training reward", rewards) if rewards else ("Training loss", curves["loss"])
    if len(values) > 1:
        yield f"  {label:<16} {_first_and_last(values)}"


def _first_and_last(values: Sequence[float]) -> str:
    count = min(max(len(values) // 5, 1), 20)
    steps = "step" if count == 1 else f"{count} steps"
    return f"{fmean(values[:count]):.3f} -> {fmean(values[-count:]):.3f} (first and last {steps})"


def _held_out(files: RunFiles) -> Iterator[str]:
    steps = files.eval_steps()
    if len(steps) < 2:
        return
    first, last = steps[0], steps[-1]
    if change := compare(files.held_out_rewards(first), files.held_out_rewards(last)):
        yield f"  Held-out reward  {change.before:.3f} -> {change.after:.3f} (steps {first} and {last})"
        yield f"  Held-out change  {change}"


def _next_commands(config: RunConfig, step: int) -> Iterator[list[str]]:
    folder = config.output_dir
    yield ["report", _argument(folder), "--out", _argument(folder / "report.html")]
    if step in store_at(folder).steps():
        # An early stop would only recur.
        if step == config.max_steps:
            resume = ["--ckpt.resume-step", "latest", "--max-steps", str(2 * step)]
            yield [f"@{folder / 'config.toml'}", "--output-dir", _argument(folder), *resume]
        if not config.is_offline:
            yield ["buffer", "stats", _argument(folder)]
    yield ["serve", "--model-name", _argument(folder / "model")]


def _argument(path: Path) -> str:
    return f"./{path}" if str(path).startswith(("-", "@")) else str(path)
