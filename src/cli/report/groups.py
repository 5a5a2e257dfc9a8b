"""Chooses the groups that a report shows. A long run has more than a page can hold."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from ...core.text import printable
from ..conversations import lines_of, read_branches
from .run_files import RunFiles, is_number, read_rows

Json = dict[str, Any]

_MOST_STEPS = 500
_FEWEST_STEPS = 20
_LONGEST_TEXT = 8000
_LONGEST_CONVERSATION = 40_000


def pick_groups(files: RunFiles, budget: int) -> Json:
    """Evenly spaced steps, and the first and last evaluation, in about `budget` bytes."""
    logged, evaluations = files.rollout_files(), files.eval_files()
    held_out = _spread(list(evaluations), 2)
    groups = [
        group | {"heldOut": True}
        for step in held_out
        for group in _first_groups(evaluations[step], step, budget // 8)
    ]
    budget -= len(json.dumps(groups))
    sizes = [logged[step].stat().st_size for step in _spread(list(logged), _MOST_STEPS)]
    fitting = budget * len(sizes) // max(sum(sizes), 1)
    steps = _spread(list(logged), min(max(fitting, _FEWEST_STEPS), _MOST_STEPS))
    # Where the steps fit, none is cut short for being larger than the mean.
    share = budget // len(steps) if fitting < len(steps) else budget // 2
    groups += [group for step in steps for group in _first_groups(logged[step], step, share)]
    return {
        "groups": groups,
        "stepsLogged": len(logged),
        "stepsShown": len(steps),
        "cut": fitting < len(steps),
    }


def _spread(steps: Sequence[int], count: int) -> list[int]:
    if len(steps) <= count:
        return list(steps)
    return [steps[index * (len(steps) - 1) // (count - 1)] for index in range(count)]


def _first_groups(path: Path, step: int, budget: int) -> Iterator[Json]:
    for _, members in groupby(read_rows(path), lambda row: (row.get("draw"), row.get("problem_id"))):
        rows = list(members)
        group = {
            "step": step,
            "id": _text(rows[0].get("problem_id")),
            "environment": _text(rows[0].get("environment")),
            "prompt": _text(rows[0].get("prompt")),
            "answer": _text(rows[0].get("answer")),
            "rollouts": [_rollout(row) for row in rows],
        }
        yield group
        budget -= len(json.dumps(group))
        if budget <= 0:
            return


def _rollout(row: Mapping[str, Any]) -> Json:
    notes = [row.get("status"), row.get("finish_reason") == "length" and "cut off", row.get("error")]
    notes += [row.get("help_tokens") and f"began with {row['help_tokens']} tokens of help"]
    return {
        "text": _text(row.get("completion")),
        "notes": _text(", ".join(str(note) for note in notes if note)),
        **({"lines": lines} if (lines := _conversation(row.get("branches"))) else {}),
        **{name: round(row[name], 4) for name in ("reward", "advantage") if is_number(row.get(name))},
    }


def _conversation(branches: Any) -> list[Json]:
    lines = list(lines_of(read_branches(branches))) if branches else []
    longest = min(max(_LONGEST_CONVERSATION // max(len(lines), 1), 200), _LONGEST_TEXT)
    return [
        {"kind": line.kind, "label": _text(line.label), "text": _text(line.text, longest)} for line in lines
    ]


def _text(value: Any, longest: int = _LONGEST_TEXT) -> str:
    if isinstance(value, list) and all(isinstance(message, dict) and "role" in message for message in value):
        value = "\n".join(f"[{message['role']}] {_text(message.get('content'))}" for message in value)
    text = value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
    if (excess := len(text) - longest) > 0:
        half = longest // 2
        text = f"{text[:half]}\n[... {excess:,} characters left out ...]\n{text[-half:]}"
    return printable(text.replace("\r\n", "\n"))
