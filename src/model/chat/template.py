"""A model's Jinja chat template, with the run's keywords and date. Messages reach it as they are given."""

import datetime
import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...core.errors import UserError, first_line, suggest

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]

# A template gets only plain data as keywords, so the function that reads the clock is replaced by a macro.
_PINNED_CLOCK = """\
{%- macro strftime_now(format) -%}
{%- set date = namespace(text=format) -%}
{%- for directive, text in rl_today -%}
{%- set date.text = date.text.replace(directive, text) -%}
{%- endfor -%}
{{- date.text -}}
{%- endmacro %}
"""
_DATE_DIRECTIVES = [
    f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcCdDeFgGhHIjklmMpRsSTuUVwWxXyYzZ"
]
_OUR_NAMES = ("messages", "conversations", "strftime_now", "raise_exception")


@dataclass(frozen=True)
class ChatTemplate:
    tokenizer: Any
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    today: datetime.date | None = None
    """What a template that prints the date is told, instead of the clock's."""

    @property
    def source(self) -> str:
        """A tokenizer may have several named templates. This is all of them."""
        template = self.tokenizer.chat_template or ""
        return "\n".join(template.values()) if isinstance(template, dict) else str(template)

    def render(self, messages: Messages, tools: Tools = (), *, add_generation_prompt: bool = True) -> str:
        """Raises `UserError` if the template refuses the conversation."""
        if not self.tokenizer.chat_template:
            if tools:
                raise UserError("The model has no chat template, so it cannot be given tools.")
            return self._start_text() + _plain_text(messages, add_generation_prompt)
        try:
            template = self.tokenizer.get_chat_template(None, tools or None)
            return str(
                self.tokenizer.apply_chat_template(
                    [dict(message) for message in messages],
                    tools=[dict(tool) for tool in tools] or None,
                    add_generation_prompt=add_generation_prompt,
                    tokenize=False,
                    **self.kwargs,
                    **self._pin_date(template),
                )
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise UserError(f"The model's chat template refused the messages: {first_line(error)}") from error

    def check_kwargs(self) -> None:
        """Refuse a keyword that would do nothing, or that would change how the template is called."""
        if not self.kwargs:
            return
        reserved = {*_OUR_NAMES, *inspect.signature(self.tokenizer.apply_chat_template).parameters}
        code = " ".join(re.findall(r"\{[{%](.*?)[%}]\}", self.source, re.DOTALL))
        names = set(re.findall(r"(?<![\w.])[A-Za-z_]\w*", code)) - reserved
        for name in self.kwargs:
            if name in reserved:
                raise UserError(f"chat_template_kwargs cannot set {name}, which is not the template's own.")
            if name not in names:
                raise UserError(
                    f"chat_template_kwargs has {name[:100]!r}, which the model's chat template does not read."
                    + suggest(name[:100], sorted(names))
                )
        self.render([{"role": "user", "content": "Hi"}])

    def _pin_date(self, template: str) -> dict[str, Any]:
        if self.today is None or "strftime_now" not in template:
            return {}
        parts = [[directive, self.today.strftime(directive)] for directive in _DATE_DIRECTIVES]
        return {"chat_template": _PINNED_CLOCK + template, "rl_today": parts}

    def _start_text(self) -> str:
        """The start token, if the model was trained to see one."""
        starts = self.tokenizer.encode("a")[0] == self.tokenizer.bos_token_id
        return str(self.tokenizer.bos_token) if starts else ""


def _plain_text(messages: Messages, add_generation_prompt: bool) -> str:
    turns = [f"{str(turn['role']).capitalize()}: {turn.get('content') or ''}" for turn in messages]
    return "\n\n".join([*turns, "Assistant:"] if add_generation_prompt else turns)
