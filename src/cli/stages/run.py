"""Running a plan. Each stage is an ordinary run in `stages/N`, with a process of its own."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...core.disk import files_under, link_or_copy, sync, writing
from ...core.text import command_line
from ...orchestrator.checkpoint.store import store_at
from ...run.dump import to_toml
from ...run.folder import RunFolder
from ...run.lineage import read_lineage
from ...run.ranks import Ranks, follow_under_torchrun, torchrun_rank
from ..launching import Stopped, Supervisor, launch_run
from ..report.curves import HELD_OUT, Curves
from ..report.run_files import RunFiles
from ..settings.resolve import Layers
from ..settings.resume import RunLocation
from ..settings.schema import Table
from ..view.logs import Logs
from ..view.summary import as_argument
from .checks import check_deeply
from .next_stage import filter_buffer, graders_of
from .progress import read_progress
from .settings import PlannedStage, StagePlan, about, listed_stages, read_plan

logger = logging.getLogger(__name__)


def run_plan(layers: Layers, logs: Logs, *, trust_code: bool) -> int:
    """Under torchrun the ranks meet once for the checks and once for each stage, even a finished one."""
    try:
        if follow_under_torchrun():
            with Supervisor() as supervisor:
                for _ in listed_stages(layers):
                    supervisor.run(_follow)
        else:
            _lead(layers, logs, trust_code)
    except Stopped as stop:
        return stop.status
    return 0


def _lead(layers: Layers, logs: Logs, trust_code: bool) -> None:
    arguments: dict[str, Any] = {"layers": asdict(layers), "trust_code": trust_code}
    with Supervisor() as supervisor, RunFolder(RunLocation.of(layers).folder) as folder:
        with Ranks() as ranks:
            plan = read_plan(layers)
            if plan.ckpt.resume_step is not None:
                # Once before the lock is made, since the folder may be a stranger's.
                read_progress(plan, trust_code=trust_code)
            folder.lock()
            progress = read_progress(plan, trust_code=trust_code)
            logs.show_progress(plan.stages[0].config.log.level)
            if progress.begun < len(plan.stages):
                logger.info("Checking the stages.")
                supervisor.run(_check, **arguments)
            last = plan.stages[-1].folder / "model"
            if progress.finished < len(plan.stages) or read_lineage(last) != read_lineage(folder.model):
                folder.rewind_plan(progress.begun)
                folder.record_launch(to_toml(plan.table), {"finished_stages": progress.finished})
            ranks.status = 0
        for stage in plan.stages:
            if stage.number > progress.finished:
                logger.info("%s", plan.describe(stage))
                with about(f"Stage {stage.number}"), _telling_how_to_resume(folder, stage):
                    resume = progress.resume_of(stage)
                    supervisor.run(_run_stage, number=stage.number, resume=resume, **arguments)
            elif torchrun_rank():
                with Ranks() as ranks:
                    ranks.status = 0
        if folder.model.exists():
            logger.warning("This plan is already finished. To train on, add a stage or lengthen the last.")
        else:
            _publish(last, folder)
        logger.info("%s", _summary(plan))


@contextmanager
def _telling_how_to_resume(folder: RunFolder, stage: PlannedStage) -> Iterator[None]:
    """A stage that has a checkpoint tells that itself."""
    try:
        yield
    except Stopped:
        if stage.number > 1 and not store_at(stage.folder).steps():
            args = [f"@{folder.config}", "--output-dir", str(folder.path), "--ckpt.resume-step", "latest"]
            logger.warning("Stopped after stage %d. To resume:\n  %s", stage.number - 1, command_line(args))
        raise


def _follow(logs: Logs) -> int:
    follow_under_torchrun()
    return 0


def _check(logs: Logs, layers: Table, trust_code: bool) -> int:
    # Each stage gives its own notices when it starts.
    logs.show_progress("error")
    check_deeply(logs, Layers.from_json(layers), trust_code)
    return 0


def _run_stage(logs: Logs, layers: Table, number: int, resume: Table, trust_code: bool) -> int:
    # The plan's notices have been given.
    logging.disable(logging.WARNING)
    stages = read_plan(Layers.from_json(layers)).stages
    logging.disable(logging.NOTSET)
    stage = stages[number - 1]

    def hand_over() -> None:
        if number > 1 and not resume:
            logs.show_progress(stage.config.log.level)
            _hand_over(stages[number - 2], stage, trust_code)

    return launch_run(stage.layers(resume), logs, trust_code=trust_code, prepare=hand_over)


def _hand_over(earlier: PlannedStage, stage: PlannedStage, trust_code: bool) -> None:
    """The stage's folder is empty, and is emptied again if it is killed before its first checkpoint."""
    if stage.takes_buffer:
        store = store_at(earlier.folder)
        # By its step: an older checkpoint must not stand in for a damaged last one.
        last = str(store.path(store.steps()[-1]))
        stage.problems.parent.mkdir(parents=True, exist_ok=True)
        graders = graders_of(stage.config)
        filtered = filter_buffer(
            last, stage.problems, stage.conditions, trust_code=trust_code, graders=graders
        )
        logger.info("%s", filtered.summary())
    if stage.merges_adapter:
        from ...run.export import export_model

        logger.info("Merging the adapter of stage %d into %s.", earlier.number, stage.merged_model)
        export_model(earlier.folder / "model", stage.merged_model, "float32")
    for file in files_under(stage.folder / "inputs"):
        sync(file)


def _publish(model: Path, folder: RunFolder) -> None:
    staging = folder.scratch / "model"
    with writing(folder.model):
        shutil.copytree(model, staging, copy_function=link_or_copy)
        for file in files_under(staging):
            sync(file)
        staging.rename(folder.model)


def _summary(plan: StagePlan) -> str:
    lines = [f"Finished the plan. The model is in {plan.folder / 'model'}."]
    for stage in plan.stages:
        curves = Curves(RunFiles(stage.folder).metrics())
        figures = {"held-out reward": HELD_OUT, "training reward": "reward/mean", "training loss": "loss"}
        trends = (f"{label} {trend}" for label, name in figures.items() if (trend := curves.trend(name)))
        lines.append(f"  Stage {stage.number}  {stage.config.algorithm:<7}  {next(trends, '')}")
    commands = [
        ["report", as_argument(plan.folder), "--out", as_argument(plan.folder / "report.html")],
        ["serve", "--model-name", as_argument(plan.folder / "model")],
    ]
    return "\n".join([*lines, "Next:", *(f"  {command_line(args)}" for args in commands)])
