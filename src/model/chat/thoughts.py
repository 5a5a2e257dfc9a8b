"""The ways in which models set their reasoning apart from their answer."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class ThoughtFormat:
    name: str
    sign: str
    """What gives the format away in a template's source."""
    opening: str
    """A pattern, as are `closing` and `headers`."""
    closing: str
    tags: tuple[str, str] | None = None
    """As text, for a format in which a thought may stand inside a message's content."""
    headers: str | None = None
    """What divides a turn into messages, and says nothing."""

    def split_prompt(self, prompt: str) -> tuple[str, str]:
        """The prompt, and the start of a thought or the empty thought that the template has ended it with."""
        pattern = rf"(?:(?:{self.opening})\s*)?(?:(?:{self.closing})\s*)?\Z"
        found = re.compile(pattern).search(prompt, max(0, len(prompt) - 64)) if self.tags else None
        return (prompt[: found.start()], found[0]) if found else (prompt, "")

    def opened_by(self, prompt: str) -> str:
        """The end of a prompt that leaves the model inside a thought, or else nothing."""
        tail = self.split_prompt(prompt)[1]
        return "" if re.search(self.closing, tail) else tail


THINK = ThoughtFormat("think", "<think>", "<think>", "</think>", ("<think>", "</think>"))
"""Also for a template that has no sign, since a model can learn these tags from its prompt or its reward."""

_TO = "(?: ?to=[^<]{1,200})?"
_WORDS = r"(?:[^<]|<\|constrain\|>){0,200}"
_FORMATS = (
    ThoughtFormat(
        "harmony",
        "<|channel|>analysis",
        rf"{_TO}<\|channel\|>analysis{_WORDS}<\|message\|>",
        r"<\|end\|>|(?=<\|start\|>|<\|channel\|>)",
        headers=rf"{_TO}<\|channel\|>{_WORDS}(?:<\|message\|>|\Z)|<\|start\|>assistant|<\|end\|>",
    ),
    ThoughtFormat(
        "gemma",
        "<channel|>",
        r"<\|channel>[a-z]*",
        r"<channel\|>",
        ("<|channel>thought\n", "<channel|>"),
    ),
    ThoughtFormat("mistral", "[THINK]", r"\[THINK\]", r"\[/THINK\]", ("[THINK]", "[/THINK]")),
    ThoughtFormat(
        "inkling",
        "<|content_thinking|>",
        r"<\|content_thinking\|>",
        r"<\|end_message\|>",
        headers=r"<\|(?:message_model|content_text|end_message)\|>",
    ),
    ThoughtFormat(
        "muse",
        " to=self<|message|>",
        r" ?to=self<\|message\|>",
        r"<\|eom\|>",
        headers=r"(?: ?to=[^<\s]{1,200})?<\|message\|>|<\|start\|>assistant|<\|eom\|>",
    ),
)


def thought_format(template_source: str) -> ThoughtFormat:
    return next((each for each in _FORMATS if each.sign in template_source), THINK)
