"""What the model said in one turn, taken apart."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: Mapping[str, Any]
    error: str | None = None
    """What to tell the model, if the call could not be read."""
    text: str = ""
    """The call as the model wrote it, if it could not be read."""


@dataclass(frozen=True, slots=True)
class Turn:
    text: str
    """All that was sampled, but for the end token or the stop string."""
    reasoning: str | None
    """None if the turn has no thought, not even an empty one."""
    content: str
    """What is left for the user. Reasoning that was cut off leaves nothing."""
    tool_calls: tuple[ToolCall, ...] = ()
    prompt: str = ""
    token_ids: tuple[int, ...] = ()
    is_cut_off: bool = False

    @classmethod
    def from_text(cls, text: str) -> Self:
        """For text of an unknown model, in which only `<think>` tags can be recognised."""
        thought, closed, rest = text.rpartition("</think>")
        content, opened, unfinished = rest.partition("<think>")
        if not closed and not opened:
            return cls(text, None, text)
        return cls(text, (thought.replace("<think>", "", 1) + unfinished).strip(), trimmed(content))


def trimmed(text: str) -> str:
    """Without the blank space that parts it from a thought or a call. A first line keeps its indentation."""
    blank = text[: len(text) - len(text.lstrip())]
    return text[blank.rfind("\n") + 1 or len(blank) * (len(blank) < 2) :].rstrip()
