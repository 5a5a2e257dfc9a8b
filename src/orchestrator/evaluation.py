"""Measuring a policy on fixed problems with fixed seeds. It shares no state with training."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..core.concurrency import map_bounded
from ..core.disk import writing
from ..core.errors import UserError
from ..core.records import Group, Origin, Problem, RolloutRequest, conversation_of
from ..core.seeds import derive_seed
from ..data.breakdown import classify, values_of
from ..data.history_columns import history_columns
from ..data.holdout import places
from ..data.ids import problem_ids
from ..data.mixing import local_ids
from ..data.problems import Catalog, ProblemSet
from .config import EvalConfig
from .environments.task import Task
from .eval_statistics import measure
from .rollouts.sampler import Sampler

logger = logging.getLogger(__name__)

_ROLLOUTS_IN_PLAY = 512


@dataclass(frozen=True)
class Evaluation:
    groups: tuple[Group, ...]
    """One for each problem."""
    metrics: dict[str, float]
    classes: tuple[str, ...] = ()
    """Each as `COLUMN/VALUE`, with metrics of its own."""

    def broken_down(self, classes: Mapping[str, set[str]], pass_threshold: float) -> "Evaluation":
        """`classes` has the ids of each one's problems."""
        parts = {name: [g for g in self.groups if g.problem_id in ids] for name, ids in classes.items()}
        parts = {name: groups for name, groups in parts.items() if groups}
        metrics = {
            f"eval/by/{name}/{key}": value
            for name, groups in parts.items()
            for key, value in measure(groups, pass_threshold).items()
        }
        return replace(self, metrics=self.metrics | metrics, classes=tuple(parts))

    @property
    def reward(self) -> float | None:
        return self.metrics.get("eval/reward/mean")

    def summary(self) -> str:
        """One line, and one more for each of several environments or classes."""
        names = _environments(self.groups)
        lines = [self._line("eval/", with_scores=not names)]
        lines += [f"  {name}: {self._line(_prefix(name), with_scores=True)}" for name in names]
        for name in self.classes:
            lines.append(
                f"  {name.replace('/', ' ', 1)}: {self._line(f'eval/by/{name}/', with_scores=False)}"
            )
        return "\n".join(lines)

    def _line(self, prefix: str, *, with_scores: bool) -> str:
        figures = {
            key.removeprefix(prefix): value for key, value in self.metrics.items() if key.startswith(prefix)
        }
        failed = f"{figures['failed']:.0f} of {figures['rollouts']:.0f} rollouts failed"
        if "reward/mean" not in figures:
            return f"no reward: {failed}"
        reward = f"reward {figures['reward/mean']:.3f}"
        if "reward/ci_low" in figures:
            reward += f" (95% CI {figures['reward/ci_low']:.3f} to {figures['reward/ci_high']:.3f})"
        parts = [f"{reward} on {figures['problems']:.0f} problem{'' if figures['problems'] == 1 else 's'}"]
        parts += [f"{key} {value:.3f}" for key, value in figures.items() if key.startswith("pass@")]
        if figures["truncated"]:
            parts.append(f"{figures['truncated']:.0%} cut off")
        line = ", ".join([*parts, failed] if figures["failed"] else parts)
        scores = [
            f"{key.removeprefix('scores/')} {value:.3f}"
            for key, value in figures.items()
            if key.startswith("scores/")
        ]
        return f"{line}; parts: {', '.join(scores)}" if with_scores and len(scores) > 1 else line


class Evaluator:
    def __init__(
        self,
        config: EvalConfig,
        task: Task,
        sampler: Sampler,
        *,
        seed: int,
        max_tokens: int | None,
        stop: Sequence[str] = (),
        problems: ProblemSet | None = None,
    ) -> None:
        """`problems` are the task's held-out ones unless given."""
        problems = require_held_out(config, task) if problems is None else problems
        if absent := [name for name in task.train.shares or () if name not in (problems.shares or ())]:
            logger.warning(
                "%s: nothing is held out, so there is no evaluation. See --eval.holdout.", ", ".join(absent)
            )
        self._config = config
        self._sampler = sampler
        self._seed = seed
        self._max_tokens = config.max_tokens or max_tokens
        self._stop = tuple(stop)
        self.problems = _choose(problems, config.num_examples)

    async def evaluate(
        self,
        origin: Origin,
        samples_path: Path | None = None,
        on_group: Callable[[Group], None] | None = None,
    ) -> Evaluation:
        """`on_group` hears of each problem as it finishes."""

        async def sample(draw: int) -> Group:
            problem = self.problems[draw]
            rollouts = await self._sampler.sample_group(
                self._requests(problem, origin.policy_version), origin
            )
            group = Group(draw, problem.id, tuple(rollouts))
            if on_group is not None:
                on_group(group)
            return group

        at_once = max(1, _ROLLOUTS_IN_PLAY // self._config.rollouts_per_example)
        groups = await map_bounded(sample, range(len(self.problems)), at_once)
        if samples_path is not None:
            with writing(samples_path):
                self._write_samples(groups, samples_path)
        return Evaluation(tuple(groups), _metrics(groups, self._config.pass_threshold))

    def _requests(self, problem: Problem, step: int) -> list[RolloutRequest]:
        # The same seeds at every step, so that a change in reward is the model's and not the dice's.
        return [
            RolloutRequest(
                problem,
                seed=derive_seed(self._seed, "eval", problem.id, index),
                temperature=self._config.temperature,
                max_tokens=self._max_tokens,
                step=step,
                top_p=self._config.top_p,
                stop=self._stop,
            )
            for index in range(self._config.rollouts_per_example)
        ]

    def _write_samples(self, groups: Sequence[Group], path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.partial")
        with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for group in groups:
                for rollout in group.rollouts:
                    row = {
                        "problem_id": rollout.problem_id,
                        "environment": rollout.environment,
                        "prompt": rollout.prompt,
                        "completion": rollout.completion,
                        "answer": self.problems[group.draw].answer,
                        "reward": rollout.reward,
                        "scores": dict(rollout.scores),
                        "finish_reason": rollout.finish_reason,
                        "error": rollout.error and f"{rollout.error.kind}: {rollout.error.message}",
                        "policy_version": rollout.origin.policy_version,
                        "tokens": rollout.sampled_tokens or None,
                        **({"reason": rollout.reason} if rollout.reason else {}),
                        **conversation_of(rollout),
                    }
                    file.write(json.dumps(row, ensure_ascii=False, default=str) + "\n")
        partial.replace(path)


def classes_of(problems: ProblemSet, columns: Sequence[str]) -> dict[str, set[str]]:
    """The ids of the problems in each class of each column."""
    ids = problem_ids(problems.dataset)
    by_column = {column: classify(values_of(problems.dataset, column)) for column in columns}
    return {
        f"{column}/{name}": set(ids.filter(classes.codes == code).to_pylist())
        for column, classes in by_column.items()
        for code, name in enumerate(classes.names)
    }


def require_held_out(config: EvalConfig, task: Task) -> ProblemSet:
    if task.held_out is not None:
        return task.held_out
    advice = "Set --orchestrator.eval.holdout 0.05, or give the environment an evaluation dataset."
    if config.holdout:
        advice = "Raise --orchestrator.eval.holdout, or give the environment an evaluation dataset."
    if config.holdout and history_columns(task.train.dataset):
        advice = (
            "A buffer lacks those that its run held out. Give them with "
            "--orchestrator.environment.args.eval-dataset-name RUN/checkpoints/step_N/held_out."
        )
    raise UserError(f"There is nothing to evaluate on: no problem is held out. {advice}")


def _choose(problems: ProblemSet, limit: int | None) -> list[Problem]:
    """At most `limit` problems of each environment, picked by id so that row order plays no part."""
    catalog = Catalog(problems)
    rows = np.arange(len(catalog))
    if limit is not None:
        order = np.argsort(places(local_ids(problems.dataset)), kind="stable")
        labels = catalog.environment_of[order]
        rows = np.sort(np.concatenate([order[labels == label][:limit] for label in np.unique(labels)]))
    return [catalog.problem(row) for row in rows.tolist()]


def _metrics(groups: Sequence[Group], pass_threshold: float) -> dict[str, float]:
    parts = {"eval/": list(groups)}
    for name in _environments(groups):
        parts[_prefix(name)] = [group for group in groups if group.rollouts[0].environment == name]
    return {
        prefix + key: value
        for prefix, part in parts.items()
        for key, value in measure(part, pass_threshold).items()
    }


def _environments(groups: Sequence[Group]) -> list[str]:
    return sorted({name for group in groups if (name := group.rollouts[0].environment) is not None})


def _prefix(environment: str) -> str:
    return f"eval/env/{environment}/"
