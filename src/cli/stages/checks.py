"""Checking the stages that are still to run, before any of them does."""

import sys
from collections.abc import Iterator
from pathlib import Path

from ...core.errors import UserError
from ...core.memory import heavy_imports
from ...orchestrator.checkpoint.store import Checkpoint
from ...run.checks import check_plan
from ...run.dump import saved_table, to_toml
from ...run.resume.plan import LaunchPlan
from ...run.resume.sources import texts
from ..settings.dry_run import checked_plan
from ..settings.layers import Layer, merge, without
from ..settings.resolve import Layers
from ..settings.schema import Shape
from ..view.logs import Logs
from .progress import Progress, read_progress
from .settings import FILTER_KEYS, PlannedStage, StagePlan, about, read_plan


def launches(
    plan: StagePlan, progress: Progress, *, trust_code: bool
) -> Iterator[tuple[PlannedStage, LaunchPlan | None]]:
    """Each stage that is left, checked without a model, and with a launch that stands in for its own.

    A later stage stands in with the first model and the unfiltered data. It has no such launch if it reads
    something else that an earlier stage has yet to write.
    """
    for stage in plan.stages[progress.finished :]:
        with about(f"Stage {stage.number}"):
            launch = None
            if stage.number <= max(progress.begun, 1):
                launch = checked_plan(stage.layers(progress.resume_of(stage)), trust_code=trust_code)
                if launch.resume and not launch.resume.is_own:
                    _require_steps_left(launch.resume.checkpoint, stage)
            elif _reads_an_earlier_stage(plan, stage):
                check_plan(LaunchPlan(stage.config, None))
            else:
                table = stage.table
                if progress.finished:
                    # The first model may be gone by now.
                    latest = str(plan.stages[progress.finished - 1].folder.absolute() / "model")
                    table = merge(table, {"model": {"name": latest, "revision": None}}, Shape(()))
                launch = checked_plan(Layers([Layer("[[stages]]", table)], []), trust_code=trust_code)
        yield stage, launch


def check_deeply(logs: Logs, layers: Layers, trust_code: bool) -> None:
    """Also read each stage's data and estimate its memory. The one that resumes will check itself."""
    plan = read_plan(layers)
    progress = read_progress(plan, trust_code=trust_code)
    left = list(launches(plan, progress, trust_code=trust_code))
    with heavy_imports():
        from ...run.preview.preview import rehearse

    for stage, launch in left:
        if launch and stage.number > progress.begun:
            with about(f"Stage {stage.number}"):
                rehearse(launch, logs, tasks=stage.conditions.task)


def check_lightly(layers: Layers, *, trust_code: bool) -> StagePlan:
    plan = read_plan(layers)
    list(launches(plan, read_progress(plan, trust_code=trust_code), trust_code=trust_code))
    return plan


def print_plan(layers: Layers, *, trust_code: bool) -> None:
    """For `--dry-run`. Each stage has all its settings spelled out."""
    plan = check_lightly(layers, trust_code=trust_code)
    shared = [("model", "name"), ("model", "revision"), ("output_dir",)]
    stages = [
        {name: stage.own[name] for name in FILTER_KEYS if name in stage.own}
        | without(saved_table(stage.config), shared)
        for stage in plan.stages
    ]
    sys.stdout.write(to_toml(plan.table | {"stages": stages}))


def _require_steps_left(checkpoint: Checkpoint, stage: PlannedStage) -> None:
    if checkpoint.step >= stage.config.max_steps:
        raise UserError(
            f"It has no step left after {checkpoint.path}. Raise its max_steps, or start the plan from those "
            f"weights with --model-name {checkpoint.path / 'model'}."
        )


def _reads_an_earlier_stage(plan: StagePlan, stage: PlannedStage) -> bool:
    offline = stage.config.orchestrator.offline
    paths = [each.path for each in texts(stage.config)] + ([Path(offline.data)] if offline else [])
    earlier = [each.folder.resolve() for each in plan.stages[: stage.number - 1]]
    return any(path.expanduser().resolve().is_relative_to(each) for path in paths for each in earlier)
