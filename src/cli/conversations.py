"""Rows, completions and an agent's conversation, as the report and the commands display them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from ..core.records import Branch, Message

_BRANCHES = TypeAdapter(tuple[Branch, ...])
_LONGEST_EXCERPT = 400


@dataclass(frozen=True)
class Line:
    kind: Literal["branch", "given", "sampled", "reasoning"]
    label: str
    text: str = ""


def excerpt(text: str, indent: int) -> str:
    """Its two ends, since the answer is at the last. Later lines are indented, to pass for nothing else."""
    half = _LONGEST_EXCERPT // 2
    cut = text if len(text) <= _LONGEST_EXCERPT else f"{text[:half]} [...] {text[-half:]}"
    return cut.replace("\n", "\n" + " " * indent)


def describe_cells(row: Mapping[str, Any], indent: int) -> Iterator[str]:
    for name, value in row.items():
        if value is not None:
            text = json.dumps(value, ensure_ascii=False, default=str)
            yield f"{' ' * indent}{name}: {text if len(text) <= 100 else text[:97] + '...'}"


def read_branches(logged: Any) -> Sequence[Branch]:
    """None, unless a row of a log has them in the form that a run writes."""
    try:
        return _BRANCHES.validate_python(logged)
    except ValidationError:
        return ()


def lines_of(branches: Sequence[Branch]) -> Iterator[Line]:
    for number, branch in enumerate(branches, 1):
        if branch.parent is not None:
            yield Line(
                "branch", f"Branch {number}, after message {branch.shared} of branch {branch.parent + 1}"
            )
        elif len(branches) > 1:
            yield Line("branch", f"Branch {number}")
        for position, message in enumerate(branch.messages, branch.shared + 1):
            yield from _message_lines(position, message)


def _message_lines(position: int, message: Message) -> Iterator[Line]:
    tokens, calls = message.get("tokens"), message.get("tool_calls")
    label = f"{position}. {message.get('role')}" + (f", {tokens} tokens" if tokens else "")
    texts = [_text(message.get("content")), *map(_call, calls if isinstance(calls, list) else ())]
    if reasoning := message.get("reasoning_content"):
        yield Line("reasoning", f"{position}. reasoning", _text(reasoning))
    yield Line("sampled" if tokens else "given", label, "\n".join(filter(None, texts)))


def _call(call: Any) -> str:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict):
        return _text(call)
    return f"-> {function.get('name')}({_text(function.get('arguments'))})"


def _text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
