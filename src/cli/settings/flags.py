"""Command-line words as layers: `@file`, `--dotted.key value`, `--no-switch`."""

import json
import re
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from ...core.config import flag_name
from ...core.errors import UserError
from .hints import hint
from .layers import Layer, merge_all, nest, read_layer
from .schema import Key, Model, Shape, all_keys
from .validation import build

M = TypeVar("M", bound=BaseModel)

_SWITCH_WORDS = {"true": True, "false": False}


def parse_words(
    model: Model, args: Sequence[str], unalias: Callable[[Key], Key] = lambda key: key
) -> tuple[list[Layer], list[Layer]]:
    """The files and the flags."""
    files: list[Layer] = []
    flags: list[Layer] = []
    words = deque(args)
    while words:
        if words[0].startswith("@"):
            files.append(read_layer(_take_file(words)))
        elif words[0].startswith("--") and len(words[0]) > 2:
            _take_flag(model, words, unalias, files, flags)
        else:
            raise UserError(f"{words[0]!r} is neither a flag nor an @file.{_word_hint(model, words[0])}")
    return files, flags


def parse_table(model: type[M], args: Sequence[str]) -> M:
    """One table from its flags and @files."""
    files, flags = parse_words(model, args)
    return build(model, merge_all([*files, *flags], Shape.of(model)), [*files, *flags])


def parse_value(text: str, shape: Shape, source: str) -> Any:
    """Text from a flag or a variable, as the key's kind of value."""
    if shape.is_optional and text.lower() in ("none", "null"):
        return None
    is_nested = shape.is_table or bool(shape.items.options)
    if shape.takes_text and not is_nested:
        return text
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        if is_nested and text.lstrip().startswith(("{", "[")):
            raise UserError(f"{source} is not valid JSON: {error}.") from None
        return text


def _take_flag(
    model: Model, words: deque[str], unalias: Callable[[Key], Key], files: list[Layer], flags: list[Layer]
) -> None:
    flag, equals, text = words.popleft().partition("=")
    if equals:
        words.appendleft(text)
    is_negated = flag.startswith("--no-")
    key = unalias(tuple(flag.removeprefix("--no-" if is_negated else "--").replace("-", "_").split(".")))
    shape = Shape.of(model).at(key)
    if not shape.options:
        raise UserError(f"Unknown flag {flag}.{hint(key, all_keys(model), flag_name)}")
    has_value = bool(equals) or (bool(words) and not words[0].startswith("--"))
    if shape.is_optional and not equals and words and words[0].startswith("@") and shape.is_table:
        has_value = False  # In `--ckpt @run.toml`, the file is the run's.
    if is_negated:
        if equals or not (shape.is_switch or shape.is_free or shape.is_optional):
            raise UserError(f"{flag}: only a switch or an optional setting takes --no-, and then no value.")
        value: Any = False if shape.is_switch or shape.is_free else None
    elif shape.is_switch:
        word = words.popleft() if equals or (has_value and words[0].lower() in _SWITCH_WORDS) else "true"
        value = _SWITCH_WORDS.get(word.lower(), word)
    elif has_value and shape.is_table and words[0].startswith("@"):
        files.append(read_layer(_take_file(words), under=key))
        return
    elif has_value:
        value = parse_value(words.popleft(), shape, flag)
    elif shape.is_free or (shape.is_table and shape.is_optional):
        value = True if shape.is_free else {}
    else:
        raise UserError(f"{flag} needs {'@file or a JSON table' if shape.is_table else 'a value'}.")
    flags.append(Layer(flag, nest(key, value)))


def _word_hint(model: Model, word: str) -> str:
    if word.endswith(".toml") and "=" not in word:
        return f" A config file is given as @{word}."
    # Hydra's form, which verl takes.
    if match := re.match(r"\+*([\w.]+)=", word):
        return hint(tuple(match[1].split(".")), all_keys(model), flag_name)
    return ""


def _take_file(words: deque[str]) -> Path:
    name = words.popleft().removeprefix("@")
    if not name and (not words or words[0].startswith("--")):
        raise UserError("@ must be followed by the name of a TOML file.")
    return Path(name or words.popleft()).expanduser()
