"""From the config to a task: environments built, rows checked, split and joined."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow.compute as pc
from datasets import Dataset

from ...core.concurrency import call_and_wait
from ...core.errors import UserError
from ...core.plugins import describe_error
from ...core.records import Problem
from ...data.columns import check_problems
from ...data.holdout import is_held_out, select
from ...data.mixing import labels_in, local_ids, mix, own_columns, own_rows, unlabelled
from ...data.notices import give_notices
from ...data.problems import ENVIRONMENT_COLUMN, ProblemSet
from ...data.rows import as_dataset
from ...data.tables import read_table
from ..rewards.config import CodeReward, JudgeReward
from .base import Environment
from .config import EnvironmentConfig, QAConfig
from .factory import build_environment, call_at_start, environment_name, without_stand_in
from .graders import fingerprint
from .players import Player, player_for
from .reverse_text import ReverseText

logger = logging.getLogger(__name__)


_CLOSE_SECONDS = 10.0
_INEXACT: dict[type, str] = {
    JudgeReward: "a judge may score the same reply differently another time",
    CodeReward: "a program that is near a limit, or reads the clock, may score differently another time",
}


class EnvironmentSet:
    """Who answers for each problem. The only environment of a run goes by None."""

    def __init__(self, environments: Mapping[str | None, Environment]) -> None:
        self._environments = dict(environments)
        self._players = {name: player_for(environment) for name, environment in environments.items()}

    def environment(self, problem: Problem) -> Environment:
        return self._environments[self._name(problem)]

    def player(self, problem: Problem) -> Player:
        return self._players[self._name(problem)]

    def _name(self, problem: Problem) -> str | None:
        return None if None in self._environments else problem.environment


class Task(EnvironmentSet):
    def __init__(
        self,
        environments: Mapping[str | None, Environment],
        train: ProblemSet,
        held_out: ProblemSet | None,
        held_out_rows: Mapping[str | None, Dataset] | None = None,
    ) -> None:
        super().__init__(environments)
        self.train = train
        self.held_out = held_out
        self.held_out_rows = held_out_rows or {}
        """`held_out` as each environment gave it."""

    @property
    def inexact_reason(self) -> str | None:
        """Why a built-in tool may not give the same result twice."""
        tools = (tool for environment in self._environments.values() for tool in environment.tools)
        return next(filter(None, (getattr(tool, "inexact_reason", None) for tool in tools)), None)

    def close(self) -> None:
        close_all(self._environments.values())


def close_all(environments: Iterable[Environment]) -> None:
    """A `close` that fails or hangs costs a warning, never the run's result."""
    for environment in environments:
        name = type(environment).__name__
        try:
            call_and_wait(environment.close, _CLOSE_SECONDS)
        except TimeoutError:
            logger.warning("%s did not close within %g s.", name, _CLOSE_SECONDS)
        except Exception as error:
            logger.warning("%s did not close cleanly: %s", name, describe_error(error))


@dataclass(frozen=True)
class _Share:
    """One environment's share of a task."""

    name: str
    weight: float
    grader: int
    environment: Environment
    rows: Dataset
    """Before `holdout` is taken away."""
    held_out: Dataset | None


@dataclass(frozen=True)
class SavedProblems:
    """What a checkpoint has in place of the data."""

    rows: Dataset | None
    """They stand in for data that cannot be read."""
    held_out: Callable[[str | None], Dataset | None]
    """By environment. They win over the data's."""


def inexact_grading(config: EnvironmentConfig | Sequence[EnvironmentConfig]) -> str | None:
    """Why a built-in grader may not give the same score twice."""
    rewards = (
        reward for each in _listed(config) if isinstance(each, QAConfig) for reward in each.args.reward
    )
    return next((_INEXACT[type(reward)] for reward in rewards if type(reward) in _INEXACT), None)


def _listed(config: EnvironmentConfig | Sequence[EnvironmentConfig]) -> list[EnvironmentConfig]:
    return list(config) if isinstance(config, Sequence) else [config]


def load_task(
    config: EnvironmentConfig | Sequence[EnvironmentConfig],
    *,
    holdout: float | None,
    saved: SavedProblems | None = None,
) -> Task:
    configs = _listed(config)
    names = [environment_name(each) for each in configs]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(f"Two environments are called {repeated[0]}. Give each a name of its own.")
    built: list[Environment] = []
    try:
        parts = []
        for name, (each, stand_in) in zip(names, map(without_stand_in, configs), strict=True):
            built.append(build_environment(each))
            split = partial(_split, name, built[-1], stand_in, holdout)
            rows = _resumed(name, built[-1], split, saved, len(names) > 1) if saved else split()
            parts.append(_Share(name, each.weight, fingerprint(each), built[-1], *rows))
        return _single(parts[0], holdout) if len(parts) == 1 else _mixed(parts, holdout)
    except BaseException:
        close_all(built)
        raise


def _resumed(
    name: str,
    environment: Environment,
    split: Callable[[], tuple[Dataset, Dataset | None]],
    saved: SavedProblems,
    is_one_of_several: bool,
) -> tuple[Dataset, Dataset | None]:
    kept = saved.held_out(name if is_one_of_several else None)
    try:
        rows, held_out = split()
    except UserError as error:
        stand_in = _rows(name, environment, "The checkpoint", lambda: saved.rows or kept)
        if stand_in is None:
            raise
        logger.warning("%s The run goes on with the problems in its checkpoint.", error)
        return stand_in, kept
    if kept is not None and (held_out is None or not local_ids(held_out).equals(local_ids(kept))):
        logger.warning("The held-out problems of %s have changed. The run keeps those that it had.", name)
    return rows, held_out if kept is None else kept


def _single(part: _Share, holdout: float | None) -> Task:
    def reader(dataset: Dataset) -> Callable[[str, Mapping[str, Any]], Problem]:
        return partial(_read_single, part, labels_in(dataset), _names(dataset))

    graders = {"": part.grader}
    train = ProblemSet(_without(part.rows, holdout), reader(part.rows), graders=graders)
    if part.held_out is None:
        return Task({None: part.environment}, train, None)
    held_out = ProblemSet(part.held_out, reader(part.held_out), graders=graders)
    return Task({None: part.environment}, train, held_out, {None: part.held_out})


def _mixed(parts: Sequence[_Share], holdout: float | None) -> Task:
    def join(datasets: Mapping[str, Dataset], fraction: float | None) -> ProblemSet:
        columns = {name: _names(dataset) for name, dataset in datasets.items()}
        shares = {part.name: part.weight for part in parts if part.name in datasets}
        read, graders = partial(_read_mixed, environments, columns), {p.name: p.grader for p in parts}
        return ProblemSet(_without(mix(datasets), fraction), read, shares, graders)

    environments: dict[str | None, Environment] = {part.name: part.environment for part in parts}
    for part in parts:
        # A filter left it nothing, and it must not be handed another's problems instead.
        if others := [name for name in labels_in(part.rows) if name != part.name and name in environments]:
            raise UserError(
                f"The dataset of {part.name} is a buffer with problems of {others[0]} alone. "
                f"Leave {part.name} out of --orchestrator.environment, or give it another dataset."
            )
    held_out = {part.name: part.held_out for part in parts if part.held_out is not None}
    train = join({part.name: part.rows for part in parts}, holdout)
    return Task(environments, train, join(held_out, None) if held_out else None, dict(held_out.items()))


def _names(dataset: Dataset) -> frozenset[str]:
    return frozenset(own_columns(dataset).values())


def _without(dataset: Dataset, holdout: float | None) -> Dataset:
    return dataset if holdout is None else select(dataset, ~is_held_out(dataset, holdout))


def _split(
    name: str, environment: Environment, stand_in: str | None, holdout: float | None
) -> tuple[Dataset, Dataset | None]:
    """An environment's rows, and those to evaluate it on."""
    if type(environment).dataset is Environment.dataset:
        raise UserError(f"The environment {name} has no dataset method.")
    own_source = partial(_rows, name, environment, f"The dataset() of {name}", environment.dataset)
    rows = _rows(name, environment, stand_in, partial(read_table, stand_in)) if stand_in else own_source()
    if rows is None:
        raise UserError(f"The dataset() of {name} returned None instead of its problems.")
    own = _rows(name, environment, f"The eval_dataset() of {name}", environment.eval_dataset)
    if holdout is None:
        return rows, own
    chosen = is_held_out(rows, holdout)
    if chosen.all():
        raise UserError(f"--orchestrator.eval.holdout {holdout:g} leaves {name} no problem to train on.")
    if not chosen.any():
        generated = environment.first_rows() if isinstance(environment, ReverseText) else None
        return rows, _held_out_earlier(name, rows, own_source() if stand_in else generated, own, holdout)
    if own is not None:
        logger.info("%s is evaluated on eval.holdout, instead of on its own held-out problems.", name)
    return rows, select(rows, chosen)


def _held_out_earlier(
    name: str, rows: Dataset, replaced: Dataset | None, own: Dataset | None, fraction: float
) -> Dataset | None:
    """A buffer lacks what its stage held out. That is still in the dataset that its rows came from."""
    ids = local_ids(rows).combine_chunks()
    for whole in (replaced, own):
        if whole is not None and pc.any(pc.is_in(local_ids(whole), ids)).as_py():
            if (chosen := is_held_out(whole, fraction)).any():
                return select(whole, chosen)
            own = None if whole is own else own
    logger.warning(
        "None of the %d problems of %s falls in --orchestrator.eval.holdout %g%s. Raise it; or, if they "
        "are an earlier stage's buffer, give held_out/ in its checkpoint as the eval_dataset_name.",
        len(rows),
        name,
        fraction,
        "" if own is None else ", so its own held-out problems are evaluated",
    )
    return own


def _rows(name: str, environment: Environment, source: str, give: Callable[[], Any]) -> Dataset | None:
    given = call_at_start(source, give)
    if given is None:
        return None
    dataset = own_rows(call_at_start(source, lambda: as_dataset(given, source)), name)
    if not len(dataset):
        raise UserError(f"{source} has no rows.")
    if type(environment).problem is Environment.problem:
        check_problems(dataset, source)
        give_notices(dataset, source, None)
    first = dataset[0]
    _read(environment, "1", {key: first[stored] for stored, key in own_columns(dataset).items()})
    return dataset


def _read(environment: Environment, problem_id: str, row: Mapping[str, Any]) -> Problem:
    problem = call_at_start(f"Reading problem {problem_id}", lambda: environment.problem(problem_id, row))
    if not isinstance(problem, Problem):
        raise UserError(f"problem() must return an rl.Problem, not a {type(problem).__name__}.")
    return problem if problem.id == problem_id else replace(problem, id=problem_id)


def _read_single(
    part: _Share, labels: Sequence[str], columns: frozenset[str], problem_id: str, row: Mapping[str, Any]
) -> Problem:
    """Its rows are labelled if they come from a run of several environments, by a stage or by a resume."""
    label = row.get(ENVIRONMENT_COLUMN)
    is_the_users = ENVIRONMENT_COLUMN in columns and not labels
    if is_the_users or not problem_id.startswith(f"{label}/"):
        return _read(part.environment, problem_id, row)
    if label not in (part.name, *labels):
        raise _stranger(problem_id, [part.name])
    return _read_labelled(part.environment, columns, problem_id, row)


def _read_mixed(
    environments: Mapping[str | None, Environment],
    columns: Mapping[str, frozenset[str]],
    problem_id: str,
    row: Mapping[str, Any],
) -> Problem:
    name = row.get(ENVIRONMENT_COLUMN, "")
    if name not in columns:
        raise _stranger(problem_id, list(columns))
    return replace(_read_labelled(environments[name], columns[name], problem_id, row), environment=name)


def _read_labelled(
    environment: Environment, columns: frozenset[str], problem_id: str, row: Mapping[str, Any]
) -> Problem:
    """Show the environment its id and its row as they are in a run of that environment alone."""
    local_id = problem_id.removeprefix(f"{row[ENVIRONMENT_COLUMN]}/")
    return replace(_read(environment, local_id, unlabelled(row, columns)), id=problem_id)


def _stranger(problem_id: str, names: Sequence[str]) -> UserError:
    return UserError(
        f"Problem {problem_id} belongs to none of this run's environments ({', '.join(names)}). "
        "To resume with other environments, pass --ckpt.skip-buffer."
    )
