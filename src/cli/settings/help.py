"""`--help`: every key of a config, grouped by table."""

import json
import textwrap
from collections.abc import Iterator, Sequence
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from ...core.config import flag_name
from .schema import TAGS, Key, Model, Shape, tag_values


def key_groups(model: Model, width: int) -> Iterator[tuple[str, str]]:
    """A heading and its lines, for each table under `model`."""
    yield from _groups([model], (), width, labels={})


def entry(name: str, description: str, width: int) -> str:
    return f"  {name}\n" + textwrap.fill(
        description, width, initial_indent=" " * 6, subsequent_indent=" " * 6
    )


def _groups(
    variants: Sequence[Model], key: Key, width: int, labels: dict[Model, str]
) -> Iterator[tuple[str, str]]:
    lines: list[str] = []
    below: list[tuple[str, str]] = []
    labels = {model: "/".join(tag_values(model)) or labels.get(model, "your own") for model in variants}
    for name in dict.fromkeys(name for model in variants for name in model.model_fields):
        fields = {model: model.model_fields[name] for model in variants if name in model.model_fields}
        shape = Shape.of(*(field.annotation for field in fields.values()))
        if not shape.variants or any(option not in shape.variants for option in shape.options):
            owners = [labels[model] for model in fields] if len(fields) < len(variants) else []
            lines.append(_describe((*key, name), list(fields.values()), shape, owners, width))
        if shape.variants:
            inner = {v: labels[model] for model, f in fields.items() for v in Shape.of(f.annotation).variants}
            below += _groups(list(dict.fromkeys(shape.variants)), (*key, name), width, inner)
    if lines:
        yield (f"[{'.'.join(key)}]" if key else ""), "\n".join(lines)
    yield from below


def _describe(key: Key, fields: Sequence[FieldInfo], shape: Shape, owners: Sequence[str], width: int) -> str:
    flag = flag_name(key)
    if shape.is_switch or (shape.is_table and shape.is_optional):
        flag = f"{flag}, --no-{flag[2:]}"
    else:
        flag = f"{flag} {_placeholder(shape)}"
    descriptions = list(dict.fromkeys(field.description or "" for field in fields))
    text = " ".join(descriptions if key[-1] in TAGS else descriptions[:1])
    if key[-1] in TAGS and len(descriptions) > 2:
        text = " ".join(_choice(field) for field in fields)
    if owners:
        text = f"({', '.join(owners)}) {text}"
    default = fields[0].default
    if isinstance(default, bool | int | float | str) or hasattr(default, "__fspath__"):
        shown = json.dumps(default) if isinstance(default, bool) else default
        if owners and key[-1] not in TAGS and any(field.default != default for field in fields):
            shown = ", ".join(
                f"{each.default} in {owner}" for each, owner in zip(fields, owners, strict=True)
            )
        text += f" Default: {shown}."
    return entry(flag, text, width)


def _choice(field: FieldInfo) -> str:
    names = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    return f"{'/'.join(names)}: {field.description}" if names else field.description or ""


def _placeholder(shape: Shape) -> str:
    choices = [
        str(name) for option in shape.options if get_origin(option) is Literal for name in get_args(option)
    ]
    kinds = {int: "N", float: "X"}
    choices += [kinds[option] for option in shape.options if option in (int, float)]
    if shape.takes_text:
        choices.append("TEXT")
    return "|".join(dict.fromkeys(choices)) or "JSON"
