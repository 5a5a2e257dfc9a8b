"""What `rl buffer show` lists under a problem: its completions over time, and an agent's conversations."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..buffers.filtering import StoredBuffer
from ..buffers.storage.reading import read_groups
from ..core.records import Branch
from ..data.history_columns import BEST_COLUMN, history_columns
from ..data.ids import problem_ids
from .conversations import excerpt, lines_of
from .logged import LoggedGroup, LoggedRollout, Logs, read_logs

_LOGS_WITHOUT_AGENT = 3
"""If so many of the latest steps had no agent, the earlier ones are not read."""


@dataclass(frozen=True)
class Conversation:
    reward: float | None
    answer: str
    branches: Sequence[Branch]


def groups_over_time(logs: Logs, problems: Collection[str], most: int) -> dict[str, list[LoggedGroup]]:
    """By problem: its first group, its latest, and others evenly between them."""
    found: defaultdict[str, list[LoggedGroup]] = defaultdict(list)
    for group in read_logs(logs.rollouts):
        if group.problem_id in problems:
            found[group.problem_id].append(group)
    return {
        problem: [
            groups[at]
            for at in np.linspace(len(groups) - 1, 0, min(most, len(groups))).round().astype(int)[::-1]
        ]
        for problem, groups in found.items()
    }


def group_as_json(group: LoggedGroup) -> dict[str, Any]:
    shared = ("problem_id", "draw", "prompt")
    rollouts = [
        {key: value for key, value in each.row.items() if key not in shared} for each in group.rollouts
    ]
    return {"step": group.step, "draw": group.draw, "rollouts": rollouts}


def describe_group(group: LoggedGroup) -> str:
    """The best first, and equal rollouts once."""
    mean = group.mean_reward
    lines = [f"  Step {group.step}, " + ("no reward" if mean is None else f"mean reward {mean:.2f}")]
    lines[0] += f", with {group.help_tokens:,} tokens of help" * bool(group.help_tokens)
    ranked = sorted(group.rollouts, key=lambda each: np.inf if each.reward is None else -each.reward)
    for (head, *rest), count in Counter(tuple(_rollout_lines(each)) for each in ranked).items():
        lines += [head + f" ({count} times)" * (count > 1), *rest]
    return "\n".join(lines)


def best_rollout(buffer: StoredBuffer, row: int) -> dict[str, Any]:
    """Empty if the row has none."""
    if BEST_COLUMN in history_columns(buffer.dataset):
        with suppress(ValueError, TypeError):
            return dict(json.loads(buffer.dataset[row][BEST_COLUMN]))
    return {}


def describe_best(rollout: dict[str, Any]) -> str:
    return "\n".join(["  Its best rollout", *_rollout_lines(LoggedRollout(rollout))])


def _rollout_lines(rollout: LoggedRollout) -> Iterator[str]:
    reward, turn = "none" if rollout.reward is None else f"{rollout.reward:.3g}", rollout.last_turn
    is_split = bool(turn.reasoning) and not rollout.messages
    text = turn.content if is_split else rollout.completion
    yield f"    {reward:>6}  {excerpt(text, 14) or '(empty)'}" + " (cut off)" * rollout.is_cut_off
    scores = ", ".join(f"{name} {score:.3g}" for name, score in rollout.scores.items())
    notes = {
        "reasoning": turn.reasoning if is_split else "",
        "parts": scores if len(rollout.scores) > 1 else "",
        "error" if rollout.reward is None else "grader": rollout.remark,
    }
    yield from (f"            | {name}: {excerpt(note, 14)}" for name, note in notes.items() if note)


def latest_conversations(
    logs: Logs, buffer: StoredBuffer, rows: NDArray[np.intp]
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
    for number, (step, log) in enumerate(reversed([*logs.rollouts.items()])):
        if not missing or (number == _LOGS_WITHOUT_AGENT and not saw_agent):
            break
        for logged in read_logs({step: log}):
            for each in (each for each in logged.rollouts if each.row.get("branches")):
                saw_agent = True
                if logged.problem_id in missing:
                    found[logged.problem_id].append(Conversation(each.reward, each.completion, each.branches))
        missing -= found.keys()
    return found


def describe_conversation(conversation: Conversation) -> str:
    reward = "no reward" if conversation.reward is None else f"reward {conversation.reward:g}"
    lines = [f"  A conversation with {reward}, for the answer: {excerpt(conversation.answer, 10)}"]
    for line in lines_of(conversation.branches):
        lines.append(
            f"    {line.label}" if line.kind == "branch" else f"      {line.label}: {excerpt(line.text, 10)}"
        )
    return "\n".join(lines)
