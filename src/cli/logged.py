"""The groups in a run's rollout logs, read one at a time, since a long run's do not fit in memory."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from ..core.records import Branch, Message
from ..model.chat.turns import Turn
from ..orchestrator.batches.batch import REPLAYED
from ..orchestrator.batches.run_log import ROLLOUTS
from ..orchestrator.checkpoint.store import is_checkpoint
from ..run.trust.gate import Gate
from .conversations import read_branches
from .report.run_files import RunFiles, is_number, read_rows


@dataclass(frozen=True, slots=True)
class LoggedRollout:
    """A row of a log or of an evaluation's samples, which may have been edited by hand."""

    row: Mapping[str, Any]

    @property
    def reward(self) -> float | None:
        reward = self.row.get("reward")
        return reward if is_number(reward) else None

    @property
    def completion(self) -> str:
        return str(self.row.get("completion") or "")

    @property
    def is_cut_off(self) -> bool:
        return self.row.get("finish_reason") == "length"

    @property
    def length(self) -> int:
        """In tokens, or in characters from an endpoint that gave no ids."""
        tokens = self.row.get("tokens")
        return tokens if isinstance(tokens, int) else len(self.completion)

    @property
    def help_tokens(self) -> int:
        tokens = self.row.get("help_tokens")
        return tokens if isinstance(tokens, int) else 0

    @property
    def remark(self) -> str:
        """The grader's reason, or why there is no reward."""
        return str(self.row.get("error") or self.row.get("reason") or "")

    @property
    def scores(self) -> dict[str, float]:
        scores = self.row.get("scores")
        return (
            {name: each for name, each in scores.items() if is_number(each)}
            if isinstance(scores, dict)
            else {}
        )

    @property
    def branches(self) -> Sequence[Branch]:
        return read_branches(self.row["branches"]) if self.row.get("branches") else ()

    @property
    def messages(self) -> list[Message]:
        """All that followed the opening, if that was more than one turn."""
        messages = self.row.get("messages")
        return [
            {**each, "role": str(each.get("role")), "content": str(each.get("content") or "")}
            for each in (messages if isinstance(messages, list) else ())
            if isinstance(each, dict)
        ]

    @property
    def last_turn(self) -> Turn:
        """As its grader saw it."""
        said = [each["content"] for each in self.messages if each["role"] == "assistant"]
        text, reading = said[-1] if said else self.completion, self.row.get("reading")
        if not isinstance(reading, dict):
            return Turn.from_text(text)
        return Turn(text, str(reading.get("reasoning") or ""), str(reading.get("content") or ""))


@dataclass(frozen=True, slots=True)
class LoggedGroup:
    step: int
    draw: int | None
    """None in an evaluation."""
    problem_id: str
    rollouts: Sequence[LoggedRollout]

    @property
    def mean_reward(self) -> float | None:
        rewards = [reward for each in self.rollouts if (reward := each.reward) is not None]
        return fmean(rewards) if rewards else None

    @property
    def help_tokens(self) -> int:
        """Unless it is 0, the group does not show what the model can do alone."""
        return max(each.help_tokens for each in self.rollouts)


def groups_in(rows: Iterable[Mapping[str, Any]], step: int) -> Iterator[LoggedGroup]:
    """A replayed group is left out, since the step that first trained it has it too."""
    fresh = (row for row in rows if row.get("status") != REPLAYED)
    for (draw, problem_id), members in groupby(fresh, lambda row: (row.get("draw"), row.get("problem_id"))):
        number = draw if isinstance(draw, int) else None
        yield LoggedGroup(step, number, str(problem_id), [*map(LoggedRollout, members)])


def read_logs(files: Mapping[int, Path]) -> Iterator[LoggedGroup]:
    for step, path in files.items():
        yield from groups_in(read_rows(path), step)


@dataclass(frozen=True)
class Logs:
    """By step. What a resume superseded is not among them."""

    rollouts: Mapping[int, Path]
    evals: Mapping[int, Path]

    @classmethod
    def of(cls, path: Path, checkpoint: Path | None, *, trust_code: bool) -> Self:
        """Of the run that `checkpoint` is in, up to its step if `path` names it. `path` is past the gate."""
        # Not resolved, since checkpoints/ may be a link to another disk.
        store = Path(os.path.abspath(checkpoint or path)).parent  # noqa: PTH100
        run = store.parent if checkpoint and store.name == "checkpoints" else path
        if not (run / ROLLOUTS).is_dir():
            return cls({}, {})
        if not run.is_relative_to(os.path.abspath(path)) and run != path:  # noqa: PTH100
            Gate.open(run, trust_code=trust_code)
        step = checkpoint.name.removeprefix("step_") if checkpoint and is_checkpoint(path) else ""
        last, files = int(step) if step.isdecimal() else 2**63, RunFiles(run)
        found = (files.rollout_files(), files.eval_files())
        return cls(*({at: file for at, file in each.items() if at <= last} for each in found))
