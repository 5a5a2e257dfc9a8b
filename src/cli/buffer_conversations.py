"""The conversations that `rl buffer show` lists under an agent's problems."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..buffers.filtering import StoredBuffer
from ..buffers.storage.reading import read_groups
from ..core.records import Branch
from ..data.ids import problem_ids
from .conversations import lines_of, read_branches
from .report.run_files import RunFiles, is_number, read_rows

_LONGEST_TEXT = 400
_LOGS_WITHOUT_AGENT = 3
"""If so many of the latest steps had no agent, the earlier ones are not read."""


@dataclass(frozen=True)
class Conversation:
    reward: float | None
    answer: str
    branches: Sequence[Branch]


def latest_conversations(
    run: Path, checkpoint: Path | None, buffer: StoredBuffer, rows: NDArray[np.intp]
) -> dict[str, list[Conversation]]:
    """By problem: those that the buffer holds, or else those of its latest step in the run's logs."""
    found: defaultdict[str, list[Conversation]] = defaultdict(list)
    ids = problem_ids(buffer.dataset).combine_chunks()
    for trained in (False, True):
        for _, group in read_groups(buffer.dataset, ids, trained=trained):
            for rollout in (each for each in (group.rollouts if group else ()) if each.branches):
                found[rollout.problem_id].append(
                    Conversation(rollout.reward, rollout.completion, rollout.branches)
                )
    missing = {record["problem_id"] for record in buffer.records(rows) if record["attempts"]} - found.keys()
    saw_agent = False
    for number, log in enumerate(_logs(run, checkpoint)):
        if not missing or (number == _LOGS_WITHOUT_AGENT and not saw_agent):
            break
        for row in (row for row in read_rows(log) if row.get("branches")):
            saw_agent = True
            if (problem := str(row.get("problem_id"))) in missing:
                reward = row["reward"] if is_number(row.get("reward")) else None
                found[problem].append(
                    Conversation(reward, str(row.get("completion")), read_branches(row["branches"]))
                )
        missing -= found.keys()
    return found


def describe_conversation(conversation: Conversation) -> str:
    reward = "no reward" if conversation.reward is None else f"reward {conversation.reward:g}"
    lines = [f"  A conversation with {reward}, for the answer: {_short(conversation.answer)}"]
    for line in lines_of(conversation.branches):
        lines.append(
            f"    {line.label}" if line.kind == "branch" else f"      {line.label}: {_short(line.text)}"
        )
    return "\n".join(lines)


def _logs(run: Path, checkpoint: Path | None) -> Iterator[Path]:
    """The latest first, from the checkpoint's step down."""
    step = checkpoint.name.removeprefix("step_") if checkpoint else ""
    if step.isdecimal():
        yield from (path for at, path in reversed(RunFiles(run).rollout_files().items()) if at <= int(step))


def _short(text: str) -> str:
    """Later lines are indented, so that a message cannot pass for another."""
    cut = text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 3]}..."
    return textwrap.indent(cut, " " * 10).lstrip(" ")
