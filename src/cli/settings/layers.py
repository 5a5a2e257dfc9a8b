"""Settings from one source, and how they merge over those before them."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import tomli

from ...core.errors import UserError
from ...core.text import read_text
from .schema import Key, Model, Shape, Table, tag_name, takes_any_key

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Layer:
    source: str
    """The file, flag or variable, as messages name it."""
    table: Table

    def without(self, keys: Iterable[Key]) -> "Layer":
        return Layer(self.source, without(self.table, keys))


def read_layer(path: Path, under: Key = ()) -> Layer:
    try:
        return Layer(str(path), nest(under, tomli.loads(read_text(path))))
    except tomli.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply.") from None


def nest(key: Key, value: Any) -> Any:
    return {key[0]: nest(key[1:], value)} if key else value


def leaves(table: Mapping[str, Any], prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, value in table.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, (*prefix, name))
        else:
            yield (*prefix, name), value


def has(table: Any, key: Key) -> bool:
    return not key or (isinstance(table, dict) and key[0] in table and has(table[key[0]], key[1:]))


def get(table: Any, key: Key) -> Any:
    """The value at `key`, or None."""
    return get(table.get(key[0]) if isinstance(table, dict) else None, key[1:]) if key else table


def without(table: Table, keys: Iterable[Key]) -> Table:
    keys = list(keys)
    return {
        name: without(value, [key[1:] for key in keys if key[0] == name])
        if isinstance(value, dict)
        else value
        for name, value in table.items()
        if (name,) not in keys
    }


def merge(base: Table, over: Table, shape: Shape, key: Key = ()) -> Table:
    """`over` on top of `base`, deeply. Where it changes a type, the old type's own keys are dropped."""
    merged = _without_old_type(base, over, shape, key)
    for name, value in over.items():
        if isinstance(value, dict) and isinstance(merged.get(name), dict):
            merged[name] = merge(merged[name], value, shape.child(name), (*key, name))
        elif isinstance(value, dict) and isinstance(merged.get(name), list):
            raise UserError(
                f"{'.'.join((*key, name))} is a list of tables, so no single key can be set in it. "
                "Give the whole list."
            )
        else:
            merged[name] = value
    return merged


def merge_all(layers: Sequence[Layer], shape: Shape) -> Table:
    return reduce(lambda table, layer: merge(table, layer.table, shape), layers, {})


def _without_old_type(base: Table, over: Table, shape: Shape, key: Key) -> Table:
    tag = tag_name(shape.variants)
    if tag is None or tag not in over or over[tag] == base.get(tag):
        return dict(base)
    old, new = shape.variant_for(base), shape.variant_for(over)
    if old is None or new is None or (old is new and tag not in base):
        return dict(base)
    kept = _shared_keys(base, old, new)
    if dropped := [".".join(leaf) for leaf, _ in leaves(base) if not has(kept, leaf)]:
        was = base.get(tag, old.model_fields[tag].default)
        logger.warning(
            "%s changes from %s to %s, so these keys are dropped: %s.",
            *(".".join((*key, tag)), was, over[tag], ", ".join(dropped)),
        )
    return kept


def _shared_keys(table: Table, old: Model | None, new: Model | None) -> Table:
    """`table` without what belongs only to `old`. A key that neither knows stays, to be reported."""
    kept = {}
    for name, value in table.items():
        in_old = old is None or name in old.model_fields or takes_any_key(old)
        in_new = new is not None and name in new.model_fields
        if old is not None and new is not None and in_old and in_new and isinstance(value, dict):
            inner = (Shape.of(model).child(name).variant_for(value) for model in (old, new))
            kept[name] = _shared_keys(value, *inner)
        elif in_new or not in_old:
            kept[name] = value
    return kept
