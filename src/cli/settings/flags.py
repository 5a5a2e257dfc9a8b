"""Command-line words as layers: `@file`, `--dotted.key value`, `--no-switch`."""

import json
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from ...core.config import flag_name
from ...core.errors import UserError
from .layers import Layer, merge, nest, read_layer
from .schema import Key, Model, Shape, Table, walk
from .validation import build, nearest_key

M = TypeVar("M", bound=BaseModel)

_SWITCH_WORDS = {"true": True, "false": False}


@dataclass
class CommandLine:
    files: list[Layer] = field(default_factory=list)
    flags: list[Layer] = field(default_factory=list)


def parse_words(
    model: Model, args: Sequence[str], unalias: Callable[[Key], Key] = lambda key: key
) -> CommandLine:
    parsed = CommandLine()
    words = deque(args)
    while words:
        if words[0].startswith("@"):
            parsed.files.append(read_layer(_take_file(words)))
        elif words[0].startswith("--") and len(words[0]) > 2:
            _take_flag(model, words, unalias, parsed)
        else:
            hint = f" A config file is given as @{words[0]}." if words[0].endswith(".toml") else ""
            raise UserError(f"{words[0]!r} is neither a flag nor an @file.{hint}")
    return parsed


def parse_table(model: type[M], args: Sequence[str]) -> M:
    """One table from its flags and @files."""
    parsed = parse_words(model, args)
    layers = [*parsed.files, *parsed.flags]
    table: Table = {}
    for layer in layers:
        table = merge(table, layer.table, Shape.of(model))
    return build(model, table, layers)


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


def _take_flag(model: Model, words: deque[str], unalias: Callable[[Key], Key], parsed: CommandLine) -> None:
    flag, equals, text = words.popleft().partition("=")
    if equals:
        words.appendleft(text)
    is_negated = flag.startswith("--no-")
    key = unalias(tuple(flag.removeprefix("--no-" if is_negated else "--").replace("-", "_").split(".")))
    shape = Shape.of(model).at(key)
    if not shape.options:
        nearest = nearest_key(key, [known for known, _ in walk(model)])
        raise UserError(f"Unknown flag {flag}." + (f" Did you mean {flag_name(nearest)}?" if nearest else ""))
    has_value = bool(equals) or (bool(words) and not words[0].startswith("--"))
    if shape.is_optional and not equals and words and words[0].startswith("@") and shape.is_table:
        has_value = False  # In `--ckpt @run.toml`, the file is the run's.
    if is_negated:
        if equals or not (shape.is_switch or shape.is_free or shape.is_optional):
            raise UserError(f"{flag}: only a switch or an optional setting takes --no-, and then no value.")
        value: Any = False if shape.is_switch or shape.is_free else None
    elif shape.is_switch:
        is_spelled_out = has_value and (bool(equals) or words[0].lower() in _SWITCH_WORDS)
        word = words.popleft() if is_spelled_out else "true"
        value = _SWITCH_WORDS.get(word.lower(), word)
    elif has_value and shape.is_table and words[0].startswith("@"):
        parsed.files.append(read_layer(_take_file(words), under=key))
        return
    elif has_value:
        value = parse_value(words.popleft(), shape, flag)
    elif shape.is_free or (shape.is_table and shape.is_optional):
        value = True if shape.is_free else {}
    else:
        raise UserError(f"{flag} needs {'@file or a JSON table' if shape.is_table else 'a value'}.")
    parsed.flags.append(Layer(flag, nest(key, value)))


def _take_file(words: deque[str]) -> Path:
    name = words.popleft().removeprefix("@")
    if not name and (not words or words[0].startswith("--")):
        raise UserError("@ must be followed by the name of a TOML file.")
    return Path(name or words.popleft()).expanduser()
