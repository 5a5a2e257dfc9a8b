"""Turning conversations into token ids and back, in the same way for the sampler and the server."""

import datetime
import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from ..core.errors import UserError, first_line
from .source import adapter_base, is_adapter, read_json_object

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx")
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

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]


class ChatTokenizer:
    def __init__(self, tokenizer: Any, end_token_ids: frozenset[int], context_length: int | None) -> None:
        self._tokenizer = tokenizer
        self.end_token_ids = end_token_ids
        self.context_length = context_length
        self.today: datetime.date | None = None
        """What a template that prints the date is told, instead of the clock's."""

    @classmethod
    def load(cls, path: Path) -> Self:
        from transformers import AutoTokenizer

        try:
            tokenizer: Any = AutoTokenizer.from_pretrained(
                path, local_files_only=True, trust_remote_code=False
            )
        except Exception as error:
            raise UserError(f"Cannot load the tokenizer in {path}: {first_line(error)}") from error
        # Without its files, transformers builds a tokenizer that knows only the special tokens.
        if not tokenizer.encode("a", add_special_tokens=False):
            raise UserError(f"{path} has no tokenizer files. Save the model's tokenizer there too.")
        config = _settings(path / "config.json")
        config = {**config, **(config.get("text_config") or {})}
        generation = _settings(path / "generation_config.json")
        ends = (tokenizer.eos_token_id, config.get("eos_token_id"), generation.get("eos_token_id"))
        return cls(
            tokenizer,
            frozenset(token for end in ends for token in _as_list(end)),
            next((config[key] for key in _CONTEXT_KEYS if (config.get(key) or 0) > 0), None),
        )

    def render_chat(
        self, messages: Messages, *, tools: Tools | None = None, add_generation_prompt: bool = True
    ) -> str:
        """Raises `UserError` if the model's template refuses the conversation."""
        if not self._tokenizer.chat_template:
            if tools:
                raise UserError("The model has no chat template, so it cannot be given tools.")
            return self._start_text + _plain_text(messages, add_generation_prompt)
        try:
            template = self._tokenizer.get_chat_template(None, tools or None)
            return str(
                self._tokenizer.apply_chat_template(
                    [dict(message) for message in messages],
                    tools=[dict(tool) for tool in tools] if tools else None,
                    add_generation_prompt=add_generation_prompt,
                    tokenize=False,
                    **self._pin_date(template),
                )
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise UserError(f"The model's chat template refused the messages: {first_line(error)}") from error

    def encode_chat(
        self, messages: Messages, *, tools: Tools | None = None, add_generation_prompt: bool = True
    ) -> list[int]:
        return self.encode(
            self.render_chat(messages, tools=tools, add_generation_prompt=add_generation_prompt)
        )

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError("The text is not valid Unicode: it holds half of a surrogate pair.") from error
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return str(
            self._tokenizer.decode(
                list(ids), skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
            )
        )

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two tokenizers whose ids stand for the same tokens."""
        vocabulary = sorted(self._tokenizer.get_vocab().items())
        return hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()[:16]

    def save(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)

    def _pin_date(self, template: str) -> dict[str, Any]:
        if self.today is None or "strftime_now" not in template:
            return {}
        parts = [[directive, self.today.strftime(directive)] for directive in _DATE_DIRECTIVES]
        return {"chat_template": _PINNED_CLOCK + template, "rl_today": parts}

    @cached_property
    def _start_text(self) -> str:
        """The start token, if the model was trained to see one."""
        starts = self.encode("a", add_special_tokens=True)[0] == self._tokenizer.bos_token_id
        return str(self._tokenizer.bos_token) if starts else ""


def _plain_text(messages: Messages, add_generation_prompt: bool) -> str:
    turns = [f"{str(turn['role']).capitalize()}: {turn.get('content') or ''}" for turn in messages]
    return "\n\n".join([*turns, "Assistant:"] if add_generation_prompt else turns)


def load_tokenizer(path: Path) -> ChatTokenizer:
    """A folder's tokenizer, with the context length that an adapter's folder leaves to its base."""
    tokenizer = ChatTokenizer.load(path)
    if is_adapter(path):
        tokenizer.context_length = ChatTokenizer.load(adapter_base(path).path).context_length
    return tokenizer


def _settings(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or [])
