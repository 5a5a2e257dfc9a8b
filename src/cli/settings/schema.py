"""What the config models allow at a key, read from their annotations."""

import types
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

Table = dict[str, Any]
Key = tuple[str, ...]
Model = type[BaseModel]

TAGS = ("type", "id")
"""The keys that choose between the variants of a table."""


@dataclass(frozen=True)
class Shape:
    """The alternatives that a value may take."""

    options: tuple[Any, ...]

    @classmethod
    def of(cls, *annotations: Any) -> "Shape":
        return cls(tuple(option for annotation in annotations for option in _alternatives(annotation)))

    @property
    def variants(self) -> list[Model]:
        return [
            option for option in self.options if isinstance(option, type) and issubclass(option, BaseModel)
        ]

    @property
    def items(self) -> "Shape":
        return Shape.of(
            *(get_args(option)[0] for option in self.options if get_origin(option) in (list, tuple))
        )

    @property
    def is_free(self) -> bool:
        return Any in self.options

    @property
    def is_table(self) -> bool:
        return bool(self.variants) or any(get_origin(option) in (dict, Mapping) for option in self.options)

    @property
    def is_switch(self) -> bool:
        return set(self.options) - {type(None)} == {bool}

    @property
    def is_optional(self) -> bool:
        return type(None) in self.options

    @property
    def takes_text(self) -> bool:
        return str in self.options or Path in self.options

    def child(self, name: str) -> "Shape":
        """The shape of `name` in this table, over all its variants. Empty if there is no such key."""
        declared = [
            model.model_fields[name].annotation for model in self.variants if name in model.model_fields
        ]
        if declared:
            return Shape.of(*declared)
        is_open = self.is_free or any(get_origin(option) in (dict, Mapping) for option in self.options)
        return Shape((Any,)) if is_open or any(map(takes_any_key, self.variants)) else Shape(())

    def at(self, key: Sequence[str]) -> "Shape":
        return self.child(key[0]).at(key[1:]) if key else self

    def variant_for(self, table: Mapping[str, Any]) -> Model | None:
        """The variant that `table` names. One that names none is the first, which is the default."""
        variants = self.variants
        name = tag_name(variants)
        if name is None or name not in table:
            return variants[0] if variants else None
        named = [model for model in variants if table[name] in tag_values(model)]
        named = [model for model in named if not getattr(model, "is_shadowed", bool)()]
        return next(iter(named or [model for model in variants if not tag_values(model)]), None)


def tag_name(variants: Sequence[Model]) -> str | None:
    if len(variants) < 2:
        return None
    return next((name for name in TAGS if all(name in model.model_fields for model in variants)), None)


def tag_values(model: Model) -> tuple[Any, ...]:
    """The names that choose this variant. There are none for the one that stands for the user's own code."""
    for name in TAGS:
        if name in model.model_fields and get_origin(model.model_fields[name].annotation) is Literal:
            return get_args(model.model_fields[name].annotation)
    return ()


def takes_any_key(model: Model) -> bool:
    return model.model_config.get("extra") == "allow"


def walk(model: Model, prefix: Key = ()) -> Iterator[tuple[Key, FieldInfo]]:
    """Every key under `model`, once for each variant that has it."""
    for name, field in model.model_fields.items():
        yield (*prefix, name), field
        for variant in Shape.of(field.annotation).variants:
            yield from walk(variant, (*prefix, name))


def all_keys(model: Model) -> list[Key]:
    return list(dict.fromkeys(key for key, _ in walk(model)))


def _alternatives(annotation: Any) -> list[Any]:
    origin = get_origin(annotation)
    if origin is Annotated:
        return _alternatives(get_args(annotation)[0])
    if origin in (Union, types.UnionType):
        return [option for member in get_args(annotation) for option in _alternatives(member)]
    return [annotation]
