"""From the config to a task: environments built, rows checked, split and joined."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow.compute as pc
from datasets import Dataset

from buffers.problems import ENVIRONMENT_COLUMN, ProblemSet
from orchestrator.environments.base import Environment
from orchestrator.environments.calls import call_at_start
from orchestrator.environments.columns import check_problems
from orchestrator.environments.config import EnvironmentConfig
from orchestrator.environments.factory import build_environment, environment_name
from orchestrator.environments.holdout import is_held_out, select
from orchestrator.environments.mixing import USERS_ENVIRONMENT_COLUMN, local_ids, mix, own_rows
from orchestrator.environments.rows import as_dataset
from orchestrator.environments.task import Task, close_all
from rlcore.errors import UserError
from rlcore.records import Problem

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Part:
    """One environment's share of a task."""

    name: str
    weight: float
    environment: Environment
    rows: Dataset
    """Before `holdout` is taken away."""
    held_out: Dataset | None


def load_task(config: EnvironmentConfig | Sequence[EnvironmentConfig], *, holdout: float | None) -> Task:
    configs = list(config) if isinstance(config, Sequence) else [config]
    names = [environment_name(each) for each in configs]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(f"Two environments are called {repeated[0]}. Give each a name of its own.")
    built: list[Environment] = []
    try:
        parts = []
        for name, each in zip(names, configs, strict=True):
            built.append(build_environment(each))
            parts.append(_load_part(name, each.weight, built[-1], holdout))
        return _single(parts[0], holdout) if len(parts) == 1 else _mixed(parts, holdout)
    except BaseException:
        close_all(built)
        raise


def _single(part: _Part, holdout: float | None) -> Task:
    read = partial(_read, part.environment)
    held_out = None if part.held_out is None else ProblemSet(part.held_out, read)
    return Task({None: part.environment}, ProblemSet(_without(part.rows, holdout), read), held_out)


def _mixed(parts: Sequence[_Part], holdout: float | None) -> Task:
    def join(datasets: Mapping[str, Dataset], fraction: float | None) -> ProblemSet:
        columns = {name: frozenset(dataset.column_names) for name, dataset in datasets.items()}
        shares = {part.name: part.weight for part in parts if part.name in datasets}
        return ProblemSet(
            _without(mix(datasets), fraction), partial(_read_mixed, environments, columns), shares
        )

    environments: dict[str | None, Environment] = {part.name: part.environment for part in parts}
    held_out = {part.name: part.held_out for part in parts if part.held_out is not None}
    train = join({part.name: part.rows for part in parts}, holdout)
    return Task(environments, train, join(held_out, None) if held_out else None)


def _without(dataset: Dataset, holdout: float | None) -> Dataset:
    return dataset if holdout is None else select(dataset, ~is_held_out(dataset, holdout))


def _load_part(name: str, weight: float, environment: Environment, holdout: float | None) -> _Part:
    if type(environment).dataset is Environment.dataset:
        raise UserError(f"The environment {name} has no dataset method.")
    rows = _rows(name, environment, "dataset")
    if rows is None:
        raise UserError(f"The dataset() of {name} returned None instead of its problems.")
    own = _rows(name, environment, "eval_dataset")
    return _Part(
        name, weight, environment, rows, own if holdout is None else _held_out(name, rows, own, holdout)
    )


def _held_out(name: str, rows: Dataset, own: Dataset | None, fraction: float) -> Dataset | None:
    chosen = is_held_out(rows, fraction)
    if chosen.all():
        raise UserError(f"--orchestrator.eval.holdout {fraction:g} leaves {name} no problem to train on.")
    if chosen.any():
        if own is not None:
            logger.info("%s is evaluated on eval.holdout, instead of on its own held-out problems.", name)
        return select(rows, chosen)
    # A buffer lacks what its stage held out, so a later stage names the whole file for evaluation.
    if own is not None and pc.any(pc.is_in(local_ids(own), local_ids(rows).combine_chunks())).as_py():
        chosen = is_held_out(own, fraction)
        own = select(own, chosen) if chosen.any() else None
    if own is None:
        logger.warning(
            "None of the %d problems of %s falls in --orchestrator.eval.holdout %g. Raise it; or, if they "
            "are an earlier stage's buffer, give that stage's file as the environment's eval_dataset_name.",
            len(rows),
            name,
            fraction,
        )
    return own


def _rows(name: str, environment: Environment, method: str) -> Dataset | None:
    source = f"The {method}() of {name}"
    given = call_at_start(source, getattr(environment, method))
    if given is None:
        return None
    dataset = own_rows(call_at_start(source, lambda: as_dataset(given, source)), name)
    if not len(dataset):
        raise UserError(f"{source} has no rows.")
    if type(environment).problem is Environment.problem:
        check_problems(dataset, source)
    _read(environment, "1", dataset[0])
    return dataset


def _read(environment: Environment, problem_id: str, row: Mapping[str, Any]) -> Problem:
    problem = call_at_start(f"Reading problem {problem_id}", lambda: environment.problem(problem_id, row))
    if not isinstance(problem, Problem):
        raise UserError(f"problem() must return an rl.Problem, not a {type(problem).__name__}.")
    return problem if problem.id == problem_id else replace(problem, id=problem_id)


def _read_mixed(
    environments: Mapping[str | None, Environment],
    columns: Mapping[str, frozenset[str]],
    problem_id: str,
    row: Mapping[str, Any],
) -> Problem:
    """Show the environment its row as it gave it: without the label, and without the others' columns."""
    name = row.get(ENVIRONMENT_COLUMN, "")
    if name not in columns:
        raise UserError(
            f"Problem {problem_id} belongs to none of this run's environments ({', '.join(columns)}). "
            "To resume with other environments, pass --ckpt.skip-buffer."
        )
    own = {
        ENVIRONMENT_COLUMN if key == USERS_ENVIRONMENT_COLUMN else key: value
        for key, value in row.items()
        if key != ENVIRONMENT_COLUMN and (value is not None or key in columns[name])
    }
    return replace(_read(environments[name], problem_id, own), environment=name)
