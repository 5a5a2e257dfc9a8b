"""The `qa` environment: one answer to each row of a table, graded by a rubric."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from ...core.errors import UserError
from ...core.records import Message, Problem, Score
from ...data.columns import ChatProblem, Columns, check_problems, read_problem
from ...data.mixing import own_columns, own_rows, rows_with_ids
from ...data.notices import give_notices
from ...data.tables import read_table
from ..rewards.code_tests import read_tests
from ..rewards.functions import Attempt, GraderError
from ..rewards.rubric import Rubric
from .base import Environment, Episode
from .config import QAArgs

if TYPE_CHECKING:
    from datasets import Dataset


@dataclass(frozen=True, slots=True)
class _TableProblem(ChatProblem):
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The whole row, since a reward function may name any column as a keyword."""


class QAEnvironment(Environment):
    def __init__(self, args: QAArgs, name: str = "qa") -> None:
        self._args = args
        self._name = name
        self._columns = columns_of(args)
        self._rubric = Rubric(args.reward, workers=args.reward_workers, timeout=args.reward_timeout)

    def dataset(self) -> Dataset:
        return self._read(self._args.dataset_name, self._args.dataset_split, self._args.dataset_subset)

    def eval_dataset(self) -> Dataset | None:
        args = self._args
        if args.eval_dataset_name:
            return self._read(args.eval_dataset_name, args.eval_split, args.eval_subset)
        if args.eval_split or args.eval_subset:
            return self._read(args.dataset_name, args.eval_split, args.eval_subset or args.dataset_subset)
        return None

    def problem(self, problem_id: str, row: Mapping[str, Any]) -> Problem:
        problem = read_problem(problem_id, row, self._columns)
        parts = {part.name: getattr(problem, part.name) for part in fields(problem)}
        return _TableProblem(**parts, columns={**row, "problem_id": problem_id})

    def messages(self, problem: Problem) -> list[Message]:
        prompt = problem.prompt
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        if self._args.system_prompt and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._args.system_prompt})
        return messages

    async def score(self, episode: Episode) -> Score:
        (verdict,) = await self.score_group([episode])
        if isinstance(verdict, GraderError):
            raise verdict
        return verdict

    async def score_group(self, episodes: Sequence[Episode]) -> list[Score | GraderError]:
        if not self._args.reward:
            return [Score(0.0)] * len(episodes)
        return await self._rubric.score([attempt_of(episode) for episode in episodes])

    @property
    def scores_groups(self) -> bool:
        return self._rubric.batched

    def close(self) -> None:
        self._rubric.close()

    def _read(self, name: str, split: str | None, subset: str | None) -> Dataset:
        # Before the checks: in a buffer of several environments, the others' rows may have no answer.
        dataset = own_rows(table_of(self._args, name, split, subset), self._name)
        needed_by, check = self._rubric.answer_needed_by, self._rubric.answer_check
        check_problems(dataset, name, self._columns, answer_for=needed_by, check_answer=check)
        give_notices(dataset, name, self._columns)
        self._rubric.check_arguments([*own_columns(dataset).values(), "problem_id"])
        if self._rubric.needs_tests:
            self._check_tests(dataset, name)
        return dataset

    def _check_tests(self, dataset: Dataset, name: str) -> None:
        for number, (problem_id, row) in enumerate(rows_with_ids(dataset), 1):
            problem = self.problem(problem_id, row)
            try:
                read_tests(row, problem.info, problem.answer)
            except ValueError as error:
                raise UserError(
                    f"{name}, data row {number}: the reward code cannot grade it, as {error}."
                ) from None


def columns_of(args: QAArgs) -> Columns:
    named = (args.prompt_column, args.answer_column, args.task_column, args.info_column)
    return Columns(*named, args.prompt_template, args.answer_index_base, args.raw_prompt)


def table_of(args: QAArgs, name: str, split: str | None, subset: str | None) -> Dataset:
    return read_table(name, split, subset=subset, encoding=args.encoding, delimiter=args.delimiter)


def attempt_of(episode: Episode) -> Attempt:
    problem = episode.problem
    return Attempt(
        prompt=problem.prompt,
        completion=episode.completion,
        messages=episode.messages,
        answer=problem.answer,
        info=problem.info,
        task=problem.task,
        completion_ids=episode.completion_ids,
        columns=problem.columns if isinstance(problem, _TableProblem) else problem.info,
        step=episode.step,
        is_training=episode.is_training,
        truncated=episode.truncated,
        reasoning=episode.reasoning,
        content=episode.content,
    )
