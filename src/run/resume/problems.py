"""Which of a checkpoint's problems a resume takes in place of the data's."""

from functools import partial
from pathlib import Path

from ...orchestrator.checkpoint.problems import read_held_out, read_rows
from ...orchestrator.environments.task import SavedProblems
from ..config import RunConfig
from .plan import LaunchPlan
from .record import LaunchRecord


def saved_problems(plan: LaunchPlan, record: LaunchRecord) -> SavedProblems | None:
    if plan.resume is None or not plan.restores_data:
        return None
    path, before = plan.resume.checkpoint.path, plan.resume.record
    # A new grader that refuses the same data has found a fault, which the saved rows share.
    blames_the_grader = before.grader not in (None, record.grader) and _data(before) == _data(record)
    wants_others = _evaluated_on(plan.config) - _evaluated_on(plan.resume.saved_config)
    return SavedProblems(
        rows=None if blames_the_grader else read_rows(path / "buffer"),
        held_out=(lambda name: None) if wants_others else partial(read_held_out, path),
    )


def _data(record: LaunchRecord) -> dict[str, str]:
    return {key: source.digest for key, source in record.sources.items() if key.endswith("dataset_name")}


def _evaluated_on(config: RunConfig) -> set[tuple[int, str, str]]:
    """Without folders, since a file may have moved."""
    return {
        (position, key, Path(str(value)).name)
        for position, each in enumerate(config.orchestrator.environments)
        for key, value in dict(each.args).items()
        if key.startswith("eval_") and value is not None
    }
