"""Preference pairs that already exist: in the environment's rows, in a table, or among a run's groups."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any

from ...core.errors import UserError
from ...core.records import Message, Problem
from ...data.chats import as_messages, is_message, parsed, without_weight
from ...data.columns import ChatProblem, is_blank, read_problem
from ...data.tables.names import fold_name
from ...trainer.trlx import ILQLElement
from ..config import OfflineConfig
from ..environments.task import Task
from .encoding import ExampleEncoder, Unusable
from .examples import Example, ExampleReader, as_completion, log_rows, rollout_logs, table_rows
from .offline import OfflineSource, as_element

SIDES = ("chosen", "rejected")

Row = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Pair:
    chosen: Example
    rejected: Example


class PairReader(ExampleReader):
    def pairs(self, config: OfflineConfig | None) -> Iterator[Pair]:
        if config is None:
            for problem in map(self._train.problem, range(len(self._train))):
                row = getattr(problem, "columns", problem.info)
                yield from self._written(problem, True, row, f"Problem {problem.id}")
        elif logs := rollout_logs(Path(config.data).expanduser()):
            for file in logs:
                yield from self._best_and_worst(log_rows([file]), config)
        else:
            yield from self._of_table(config)

    def _of_table(self, config: OfflineConfig) -> Iterator[Pair]:
        if config.min_reward is not None:
            raise UserError("A table of pairs has no rewards, so offline.min_reward would have no effect.")
        for number, (where, row) in enumerate(table_rows(config.data, self._columns), 1):
            try:
                written = read_problem(str(row.get("problem_id") or number), row, self._columns)
            except UserError as error:
                raise UserError(f"{where}: {error}") from None
            known = self._matching(self._train, written)
            if known is None and self._matching(self._held_out, written):
                self.left_out["held out for evaluation"] += 1
            else:
                yield from self._written(known or written, known is not None, row, where)

    def _best_and_worst(self, rows: Iterable[tuple[str, Row]], config: OfflineConfig) -> Iterator[Pair]:
        """`min_reward` is for the chosen rollout, since the rejected one is meant to be poor."""
        groups: defaultdict[object, list[Example]] = defaultdict(list)
        for where, row in rows:
            groups[row.get("draw")] += self._samples([(where, row)], OfflineConfig(data=config.data), True)
        for group in filter(None, groups.values()):
            best, worst = (pick(group, key=lambda each: each.reward or 0.0) for pick in (max, min))
            if best.reward == worst.reward:
                self.left_out["groups whose rewards are all equal"] += 1
            elif config.min_reward is not None and (best.reward or 0.0) < config.min_reward:
                self.left_out["below min_reward"] += 1
            else:
                yield Pair(best, worst)

    def _written(self, problem: Problem, is_known: bool, row: Row, where: str) -> Iterator[Pair]:
        sides = [parsed(_side(row, name, where)) for name in SIDES]
        if any(map(is_blank, sides)):
            self.left_out["with an empty answer"] += 1
        elif sides[0] == sides[1]:
            self.left_out["whose two answers are the same"] += 1
        else:
            if any(map(_is_a_whole_chat, sides)):
                problem, sides = _parted(problem, sides, where)
            elif isinstance(problem, ChatProblem) and problem.chat:
                raise UserError(
                    f"{where}: the prompt ends in the assistant's turn, so it leaves none to choose."
                )
            yield Pair(*(Example(problem, is_known, as_completion(side, where)) for side in sides))


class PairSource(OfflineSource):
    """The store holds a pair's chosen traces, which earn 1, and then its rejected ones, which earn -1."""

    _noun = "pair"

    async def _encode(
        self, task: Task, encoder: ExampleEncoder, raw_prompt: bool
    ) -> tuple[list[ILQLElement], Counter[str]]:
        reader, elements = PairReader(task, needs_rewards=False, raw_prompt=raw_prompt), []
        for pair in reader.pairs(self._config.offline):
            try:
                chosen, rejected = await encoder.encode(pair.chosen), await encoder.encode(pair.rejected)
            except Unusable as reason:
                reader.left_out[str(reason)] += 1
            else:
                elements += [as_element(pair.chosen, trace, 1.0) for trace in chosen]
                elements += [as_element(pair.rejected, trace, -1.0) for trace in rejected]
        return elements, reader.left_out

    @cached_property
    def _examples(self) -> Sequence[Sequence[Sequence[int]]]:
        sides = [
            list(own)
            for _, own in groupby(range(len(self._store)), lambda at: float(self._store[at].rewards.sum()))
        ]
        return [sides[start : start + 2] for start in range(0, len(sides), 2)]


def has_pairs(columns: Iterable[str]) -> bool:
    return set(SIDES) <= set(map(fold_name, columns))


def _side(row: Row, name: str, where: str) -> Any:
    for column in (name, *row):
        if column in row and fold_name(column) == name:
            return row[column]
    raise UserError(
        f"{where}: there is no {name} column. The columns are {', '.join(map(repr, row))}. DPO reads pairs "
        "from prompt, chosen and rejected. To have it rank the model's own rollouts instead, give a --reward."
    )


def _is_a_whole_chat(side: Any) -> bool:
    if not (isinstance(side, list) and is_message(side[0])):
        return False
    return str(side[0].get("role") or side[0]["from"]).lower() not in ("assistant", "gpt", "model")


def _parted(problem: Problem, sides: list[Any], where: str) -> tuple[Problem, list[Any]]:
    """Two whole chats, as the messages that they share and what follows in each."""
    try:
        if not all(map(_is_a_whole_chat, sides)):
            raise ValueError("one of chosen and rejected is a whole chat, and the other only an answer")
        chats: list[list[Message]] = [
            as_messages(*each) for each in zip(sides, ("chosen chat", "rejected chat"), strict=True)
        ]
    except ValueError as error:
        raise UserError(f"{where}: {error}.") from error
    count = len(list(takewhile(lambda both: both[0] == both[1], zip(*chats, strict=False))))
    # One may go on after an answer that both give, or they may differ first in a tool's result.
    while count and not all(chat[count:] and chat[count]["role"] == "assistant" for chat in chats):
        count -= 1
    prompt = [without_weight(message) for message in chats[0][:count]]
    if not prompt:
        raise UserError(
            f"{where}: the chosen and the rejected chat differ before the assistant's first turn."
        )
    if not isinstance(problem.prompt, str) and problem.prompt[:count] != prompt[: len(problem.prompt)]:
        raise UserError(f"{where}: chosen and rejected are whole chats, but do not begin with the prompt.")
    return replace(problem, prompt=prompt), [chat[count:] for chat in chats]
