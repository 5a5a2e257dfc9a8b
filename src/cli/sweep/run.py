"""Running a sweep: one run after another, each in a process of its own."""

import json
import logging
import shlex
from dataclasses import asdict

from ...core.disk import replace_file
from ...core.errors import RunError, UserError
from ...core.memory import heavy_imports
from ...core.text import command_name
from ...run.dump import to_toml
from ...run.folder import RunFolder
from ...run.ranks import torchrun_rank
from ...run.trust.gate import Gate, Untrusted
from ..launching import Stopped, Supervisor
from ..settings.dry_run import checked_plan
from ..settings.layers import leaves, read_layer
from ..settings.resolve import Layers
from ..settings.schema import Table
from ..stages.checks import check_deeply, check_lightly
from ..stages.settings import about, listed_stages
from ..terminal import show
from ..train import start_from
from ..view.logs import Logs
from ..view.summary import as_argument
from .grid import Grid
from .results import is_finished, read_results, table

logger = logging.getLogger(__name__)

_SETTINGS, _RESULTS = "sweep.toml", "results.jsonl"
_MAY_CHANGE = [
    ("log",),
    ("check_memory",),
    ("orchestrator", "client"),
    *(("trainer", name) for name in ("device", "threads", "workers")),
    *(("inference", name) for name in ("device", "threads", "gpus")),
]
"""A sweep that is stopped may go on on another machine."""


def list_runs(grid: Grid, *, trust_code: bool) -> None:
    _check_folder(grid, trust_code)
    for label, layers in _to_check(grid).items():
        with about(label):
            (checked_plan if listed_stages(layers) is None else check_lightly)(layers, trust_code=trust_code)
    for trial in grid.trials:
        show(f"{trial.folder}{'  (finished)' * is_finished(trial)}")


def run_sweep(grid: Grid, logs: Logs, *, trust_code: bool) -> int:
    if torchrun_rank():
        raise UserError("A sweep does not run under torchrun. For several GPUs, give --trainer.workers.")
    _check_folder(grid, trust_code)
    logs.show_progress("info")
    status, failed = 0, []
    with Supervisor() as supervisor, RunFolder(grid.folder) as folder:
        folder.lock()
        try:
            if left := {label: asdict(layers) for label, layers in _to_check(grid).items()}:
                logger.info("Checking the settings.")
                supervisor.run(_check, runs=left, trust_code=trust_code)
                replace_file(grid.folder / _SETTINGS, to_toml(grid.base))
            for number, trial in enumerate(grid.trials, 1):
                if is_finished(trial):
                    continue
                logger.info("Run %d of %d: %s.", number, len(grid.trials), trial)
                try:
                    supervisor.run(_train, layers=asdict(trial.layers), trust_code=trust_code)
                # One learning rate that diverges must not cost the night.
                except (RunError, UserError) as error:
                    logger.error("%s: %s", trial, error)
                    failed.append(trial)
        except Stopped as stop:
            status = stop.status
        if any(map(is_finished, grid.trials)):
            _show_results(grid)
    if status:
        logger.warning("The sweep is stopped. The same command continues it.")
    elif failed:
        raise RunError(
            f"These runs failed, and the same command tries them again: {'; '.join(map(str, failed))}."
        )
    return status


def _to_check(grid: Grid) -> dict[str, Layers]:
    """One run that is left of each setting."""
    return {trial.setting: trial.layers for trial in grid.trials if not is_finished(trial)}


def _check(logs: Logs, runs: dict[str, Table], trust_code: bool) -> int:
    logs.show_progress("error")
    with heavy_imports():
        from ...run.preview.preview import rehearse

    for label, sent in runs.items():
        with about(label):
            if listed_stages(layers := Layers.from_json(sent)) is None:
                rehearse(checked_plan(layers, trust_code=trust_code), logs)
            else:
                check_deeply(logs, layers, trust_code)
    return 0


def _train(logs: Logs, layers: Table, trust_code: bool) -> int:
    return start_from(Layers.from_json(layers), logs, dry_run=False, trust_code=trust_code)


def _check_folder(grid: Grid, trust_code: bool) -> None:
    if (grid.folder / "history.jsonl").exists():
        raise UserError(f"{grid.folder} holds a run. Give the sweep an --output-dir of its own.")
    Gate.open(grid.folder, trust_code=trust_code)
    for trial in grid.trials:
        if not (trust_code or trial.folder.resolve().is_relative_to(grid.folder.resolve())):
            raise Untrusted(f"{grid.folder} has a link that leads out of it", [trial.folder], "Or remove it.")
        Gate.open(trial.folder, trust_code=trust_code)
    saved = grid.folder / _SETTINGS
    if not (saved.is_file() and any(grid.folder.glob("*/seed_*/history.jsonl"))):
        return
    before, after = (
        {
            key: value
            for key, value in leaves(each)
            if not any(key[: len(free)] == free for free in _MAY_CHANGE)
        }
        for each in (read_layer(saved).table, grid.base)
    )
    if changed := [".".join(key) for key in before | after if before.get(key) != after.get(key)]:
        raise UserError(
            f"The runs in {grid.folder} had other settings, so new ones could not be compared with them: "
            f"{', '.join(changed)}. Undo that ({saved} has the earlier ones), or give another --output-dir."
        )


def _show_results(grid: Grid) -> None:
    results = read_results(grid)
    replace_file(grid.folder / _RESULTS, "".join(json.dumps(each.as_record()) + "\n" for each in results))
    show("\n" + "\n".join(table(results)))
    folder = shlex.quote(as_argument(grid.folder))
    show(f"Next:\n  {command_name()} report {folder}/*/seed_* --out {folder}/report.html")
