"""Finding the examples: an environment's answers, a table of samples, a buffer, or a run's rollout logs."""

import json
import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from datasets import Dataset

from ...core.errors import UserError
from ...core.records import Message, Problem
from ...core.text import read_text
from ...data.chats import as_messages, final_answer_of, is_message
from ...data.columns import ChatProblem, Columns, read_problem
from ...data.history_columns import BEST_COLUMN, history_columns, user_columns
from ...data.ids import problem_ids
from ...data.mixing import own_columns
from ...data.notices import give_prompt_notices
from ...data.problems import Catalog
from ...data.tables import read_table
from ...data.tables.names import fold_name
from ..config import OfflineConfig
from ..environments.players import has_turns
from ..environments.task import Task
from .batch import REPLAYED
from .run_log import ROLLOUTS

logger = logging.getLogger(__name__)

_LATER_TURN = re.compile(r"\n\[(user|assistant|tool|system)\] ")


@dataclass(frozen=True, slots=True)
class Example:
    problem: Problem
    is_known: bool
    """Whether the problem is the environment's, which then opens the conversation as it would in sampling."""
    completion: str | list[Message]
    """The answer, or all that follows the opening messages."""
    reward: float | None = None
    is_cut_off: bool = False
    is_sampled: bool = False
    """Whether its turns are the text that a model sampled, which a template need not write."""


class ExampleReader:
    def __init__(self, task: Task, *, needs_rewards: bool, raw_prompt: bool) -> None:
        self._columns = Columns(raw_prompt=raw_prompt)
        self._task, self._needs_rewards = task, needs_rewards
        self._train = Catalog(task.train)
        self._held_out = None if task.held_out is None else Catalog(task.held_out)
        self._find = lru_cache(maxsize=1024)(_find)
        self.left_out: Counter[str] = Counter()
        """By reason."""

    def read(self, config: OfflineConfig | None) -> Iterable[Example]:
        if config is None:
            return self._answers()
        logs = rollout_logs(Path(config.data).expanduser())
        if logs:
            examples = self._samples(log_rows(logs), config, True)
            # Imitating every rollout of a run would teach its mistakes too.
            return examples if self._needs_rewards else self._best_of_each(examples)
        table = read_table(config.data, has_flags=False)
        if BEST_COLUMN in history_columns(table) and not self._has_completions(table):
            return self._samples(self._best_rows(table, config), config, True)
        return self._samples(table_rows(config.data, self._columns, table), config, False)

    def _has_completions(self, buffer: Dataset) -> bool:
        """Whether the user's own columns give them, which then win over the best rollouts."""
        names, first = own_columns(buffer), buffer[0]
        with suppress(UserError):
            if _chat(read_problem("1", {name: first[at] for at, name in names.items()}, self._columns)):
                return True
        return "completion" in map(fold_name, names.values())

    def _best_rows(self, buffer: Dataset, config: OfflineConfig) -> Iterator[tuple[str, Mapping[str, Any]]]:
        """Each problem's best rollout, as a log would have it."""
        names, rewards = user_columns(buffer), set()
        for number, (problem_id, row) in enumerate(zip(problem_ids(buffer), buffer, strict=True), 1):
            where = f"{config.data}, data row {number}"
            if not row[BEST_COLUMN]:
                self.left_out["without a best rollout"] += 1
                continue
            try:
                best = dict(json.loads(row[BEST_COLUMN]))
                problem = self._task.train.read(problem_id.as_py(), {n: row[at] for at, n in names.items()})
            except (ValueError, TypeError):
                raise UserError(f"{where}: {BEST_COLUMN} is not a JSON object.") from None
            except UserError as error:
                raise UserError(f"{where}: {error} Give the environment of the run that wrote it.") from None
            rewards.add(_reward(best.get("reward"), where) or 0.0)
            yield where, best | {"problem_id": problem.id, "prompt": problem.prompt}
        if len(rewards) > 1 and config.min_reward is None and not self._needs_rewards:
            logger.warning(
                "The best rollouts have rewards from %g to %g, and all are imitated. "
                "To leave out the failures, set --orchestrator.offline.min-reward.",
                *(min(rewards), max(rewards)),
            )

    def _answers(self) -> Iterator[Example]:
        several = 0
        for problem in map(self._train.problem, range(len(self._train))):
            answer, where = problem.answer, f"Problem {problem.id}"
            if answer in (None, "", []):
                self.left_out["without an answer"] += 1
            elif (chat := _chat(problem)) and final_answer_of(chat) == answer:
                opened, turns = _from_first_reply(problem, chat, where)
                yield Example(opened, True, turns)
            else:
                # As for the rewards, a list of texts offers several right answers.
                if isinstance(answer, list) and all(isinstance(each, str) for each in answer):
                    several, answer = several + (len(answer) > 1), answer[0]
                yield Example(problem, True, as_completion(answer, where))
        if several:
            logger.warning(
                "%d answers are lists of texts, and the first of each is trained. "
                "To train a whole list, write it as JSON text.",
                several,
            )

    def _samples(
        self, rows: Iterable[tuple[str, Mapping[str, Any]]], config: OfflineConfig, is_log: bool
    ) -> Iterator[Example]:
        needs_reward = is_log or self._needs_rewards or config.min_reward is not None
        for number, (where, row) in enumerate(rows, 1):
            if is_log and row.get("help_tokens"):
                self.left_out["that had help"] += 1
                continue
            if is_log and row.get("branches"):
                raise UserError(
                    f"{where} is an agent's rollout, whose completion is only its final answer. To learn "
                    "from its conversation, write that as a row with messages and tools."
                )
            reward = _reward(_cell(row, "reward", where), where) if needs_reward else None
            # In a table, that name is for the whole chat.
            turns, row = (row.get("messages"), {**row, "messages": None}) if is_log else (None, row)
            try:
                written = read_problem(str(row.get("problem_id") or number), row, self._columns)
            except UserError as error:
                raise UserError(f"{where}: {error}") from None
            known = self._matching(self._train, written)
            if needs_reward and reward is None:
                self.left_out["without a reward"] += 1
            elif reward is not None and config.min_reward is not None and reward < config.min_reward:
                self.left_out["below min_reward"] += 1
            elif known is None and self._matching(self._held_out, written):
                self.left_out["held out for evaluation"] += 1
            elif known is None and is_log:
                raise UserError(
                    f"{where}: problem {written.id} is not one of this run's environment. Saved rollouts "
                    "lack its instructions, so give the environment of the run that wrote them."
                )
            else:
                problem, completion = _split(known or written, _chat(written), row, where)
                if turns:
                    completion = as_completion(turns, where)
                elif (
                    is_log
                    and known
                    and isinstance(completion, str)
                    and has_turns(self._task.environment(known))
                ):
                    completion = turns_in(completion)
                is_cut_off = row.get("finish_reason") == "length"
                yield Example(problem, known is not None, completion, reward, is_cut_off, is_log)

    def _matching(self, catalog: Catalog | None, written: Problem) -> Problem | None:
        found = None if catalog is None else self._find(catalog, written.id)
        return found if found is not None and found.prompt == written.prompt else None

    def _best_of_each(self, examples: Iterable[Example]) -> list[Example]:
        """Of equals the latest, which the most trained policy wrote."""
        best: dict[str, Example] = {}
        for example in examples:
            rival = best.setdefault(example.problem.id, example)
            if rival is not example:
                self.left_out["not their problem's best"] += 1
                best[example.problem.id] = max(example, rival, key=lambda each: each.reward or 0.0)
        return list(best.values())


def _find(catalog: Catalog, problem_id: str) -> Problem | None:
    try:
        row = catalog.index.row(problem_id)
    except KeyError:
        return None
    return catalog.problem(row)


def rollout_logs(path: Path) -> list[Path]:
    """In the order of their steps. `path` may be a run's folder, its `rollouts/`, or one file of that."""
    try:
        found = [*path.glob(f"{ROLLOUTS}/*"), *path.glob("*")] if path.is_dir() else [path]
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    steps = {
        int(match[1]): file
        for file in found
        if (match := re.fullmatch(r"step_(\d+)\.jsonl", file.name)) and file.is_file()
    }
    return [steps[step] for step in sorted(steps)]


def log_rows(files: Iterable[Path]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for file in files:
        for number, line in enumerate(read_text(file).split("\n"), 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
            except ValueError:
                row = None
            if not isinstance(row, dict):
                raise UserError(
                    f"{file}, line {number}, is not a rollout. If a kill cut it short, remove it."
                )
            if row.get("status") != REPLAYED:
                yield f"{file}, line {number}", row


def table_rows(
    name: str, columns: Columns, table: Dataset | None = None
) -> Iterator[tuple[str, Mapping[str, Any]]]:
    table = read_table(name, has_flags=False) if table is None else table
    for number, row in enumerate(table, 1):
        yield f"{name}, data row {number}", row
    if len(table):
        give_prompt_notices(table, name, columns)


def _cell(row: Mapping[str, Any], name: str, where: str) -> Any:
    for column in (name, *row):
        if column in row and fold_name(column) == name:
            return row[column]
    raise UserError(f"{where}: there is no {name} column. The columns are {', '.join(map(repr, row))}.")


def _reward(value: Any, where: str) -> float | None:
    if value is None or value == "":
        return None
    try:
        reward = float(value)
    except (TypeError, ValueError, OverflowError):
        raise UserError(f"{where}: the reward is {repr(value)[:60]}, which is not a number.") from None
    return reward if math.isfinite(reward) else None


def _chat(problem: Problem) -> list[Message] | None:
    return problem.chat if isinstance(problem, ChatProblem) else None


def _split(
    problem: Problem, chat: list[Message] | None, row: Mapping[str, Any], where: str
) -> tuple[Problem, str | list[Message]]:
    """A sample's completion is in its own column, or is the end of its chat."""
    if chat is None:
        return problem, as_completion(_cell(row, "completion", where), where)
    if any(
        fold_name(name) == "completion" and row[name] not in (None, "", chat[-1]["content"]) for name in row
    ):
        raise UserError(f"{where}: the chat ends in an answer, and the completion is another. Remove one.")
    return _from_first_reply(problem, chat, where)


def _from_first_reply(
    problem: Problem, chat: list[Message], where: str
) -> tuple[Problem, str | list[Message]]:
    """The problem with only the chat's opening as its prompt, and the rest, so every reply is trained."""
    roles = [message["role"] for message in chat]
    first = roles.index("assistant", roles.index("user")) if "user" in roles else len(chat) - 1
    return replace(problem, prompt=problem.prompt[:first]), as_completion(chat[first:], where)


def as_completion(value: Any, where: str) -> str | list[Message]:
    if isinstance(value, str | int | float):
        return str(value)
    items = value if isinstance(value, list) else [value]
    # An object with a `role` and nothing said, such as a person's record, is data.
    if any(is_message(each) and each.keys() & {"content", "value", "tool_calls"} for each in items):
        try:
            turns = as_messages(items, "completion")
        except ValueError as error:
            raise UserError(f"{where}: {error}.") from error
        if odd := [turn["weight"] for turn in turns if turn.get("weight", 1) not in (0, 1)]:
            raise UserError(f"{where}: a message's weight is {repr(odd[0])[:60]}, and can only be 0 or 1.")
        if turns[0]["role"] == "assistant":
            return turns
    elif isinstance(value, dict | list) and not all(isinstance(each, str) for each in items):
        return json.dumps(value, ensure_ascii=False, default=str)
    raise UserError(
        f"{where}: {repr(value)[:60]} is neither text nor messages that begin with the assistant's, "
        "nor an object, so it cannot be learned as a completion."
    )


def turns_in(transcript: str) -> list[Message]:
    """The messages of an episode, from the one text that an earlier release's log holds of it."""
    parts = ["assistant", *_LATER_TURN.split(transcript)]
    return [{"role": role, "content": text} for role, text in zip(parts[::2], parts[1::2], strict=True)]
