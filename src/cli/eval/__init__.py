"""`rl eval`: measure a model, a run, a checkpoint or an endpoint on a task."""

import json
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from ...core.errors import RunError
from ..options import By, TrustCode
from ..terminal import show


def evaluate(
    ctx: typer.Context,
    base_url: Annotated[
        str | None, typer.Option(help="Evaluate this OpenAI-compatible endpoint, through chat completions.")
    ] = None,
    api_key_var: Annotated[
        str | None, typer.Option(help="The environment variable that holds the endpoint's key.")
    ] = None,
    split: Annotated[
        Literal["held-out", "train"] | None,
        typer.Option(help="By default held-out; train with --out, or if nothing is held out."),
    ] = None,
    samples: Annotated[Path | None, typer.Option(help="Write every rollout to this JSONL file.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="Write the problems and their rewards as a buffer dataset.")
    ] = None,
    by: By = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the metrics as JSON.")] = False,
    trust_code: TrustCode = False,
) -> None:
    """Measure a model, a run, a checkpoint or an endpoint on a task.

    rl eval [MODEL | RUN | CHECKPOINT] [@file.toml ...] [a run's flags, such as --data, --reward and --eval.*]

    A run or a checkpoint brings its own task, which files and flags override.
    """
    from .settings import resolve_eval_settings

    client = {"base-url": base_url, "api-key-var": api_key_var}
    flags = [f"--orchestrator.client.{key}={value}" for key, value in client.items() if value is not None]
    settings = resolve_eval_settings([*ctx.args, *flags], trust_code=trust_code)

    from .run import Outputs, run_evaluation

    evaluation = run_evaluation(settings, split, Outputs(samples, out), by or ())
    if as_json:
        sys.stdout.write(json.dumps(evaluation.metrics) + "\n")
    else:
        show(evaluation.summary())
    rollouts = [rollout for group in evaluation.groups for rollout in group.rollouts]
    errors = [rollout.error for rollout in rollouts if rollout.error]
    limit = settings.config.orchestrator.max_failure_rate
    if evaluation.reward is None or len(errors) > limit * len(rollouts):
        raise RunError(
            f"{len(errors)} of {len(rollouts)} rollouts got no reward. The last: {errors[-1].message}"
        )


eval = evaluate
"""The command line finds a command's function by the command's name."""
