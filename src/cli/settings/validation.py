"""From a merged table to config models, with errors that name the file or flag and the key."""

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from ...core.config import flag_name
from ...core.errors import UserError, suggest
from ...run.dump import NONE
from .hints import hint, other_name_hint
from .layers import Layer, has, leaves
from .schema import Key, Model, Shape, Table, all_keys, tag_name, tag_values, takes_any_key

M = TypeVar("M", bound=BaseModel)


_SECRET = re.compile(
    r"(^|[_-])(api[_-]?key|password|authorization|secret_key|client_secret|(access|api|auth|hf|hub)_token)$"
    r"|^token$",
    re.IGNORECASE,
)


def build(model: type[M], table: Table, layers: Sequence[Layer]) -> M:
    return _Validator(model, layers).table(model, table, ())


class _Validator:
    def __init__(self, root: Model, layers: Sequence[Layer]) -> None:
        self._root = root
        self._layers = layers

    def table(self, model: type[M], table: Table, key: Key, siblings: Sequence[Model] = ()) -> M:
        values = {}
        for name, value in table.items():
            if name in model.model_fields:
                values[name] = self._value(Shape.of(model.model_fields[name].annotation), value, (*key, name))
            elif takes_any_key(model):
                values.update(self._free({name: value}, key))
            else:
                raise self._unknown((*key, name), value, model, siblings)
        for name, field in model.model_fields.items():
            # So that the message names the key that is missing, not its table.
            if name not in values and field.is_required() and Shape.of(field.annotation).variants:
                values[name] = self._value(Shape.of(field.annotation), {}, (*key, name))
        try:
            return model.model_validate(values)
        except ValidationError as error:
            raise self._invalid(error, key, values) from None

    def _value(self, shape: Shape, value: Any, key: Key) -> Any:
        if value == NONE and shape.is_optional:
            return None
        if isinstance(value, bool) and shape.is_table and shape.is_optional:
            return self._value(shape, {}, key) if value else None
        if isinstance(value, bool) and (float in shape.options or int in shape.options):
            raise self._error(key, f"{_dotted(key)} must be a number, not {str(value).lower()}")
        if isinstance(value, list) and shape.items.variants:
            return [self._value(shape.items, item, key) for item in value]
        if isinstance(value, dict) and shape.variants:
            return self._variant(shape, value, key)
        if isinstance(value, dict) and shape.is_table:
            return self._free(value, key)
        if not shape.is_free and (error := self._foreign(key, value)):
            raise error
        return value

    def _variant(self, shape: Shape, table: Table, key: Key) -> BaseModel:
        model = shape.variant_for(table)
        if model is None:
            tag = tag_name(shape.variants) or ""
            names = [str(name) for variant in shape.variants for name in tag_values(variant)]
            problem = f"{_dotted((*key, tag))} must be one of {', '.join(names)}, not {table[tag]!r}"
            raise self._error((*key, tag), problem, suggest(str(table[tag]), names))
        return self.table(model, table, key, shape.variants)

    def _free(self, table: Table, key: Key) -> Table:
        """A table for the user's own code. It is saved as it is, and null removes a key."""
        self._refuse_secrets(table, key)
        return _without_nulls(table)

    def _refuse_secrets(self, value: Any, key: Key) -> None:
        if isinstance(value, dict):
            for name, inner in value.items():
                self._refuse_secrets(inner, (*key, name))
        elif isinstance(value, list):
            for item in value:
                self._refuse_secrets(item, key)
        elif isinstance(value, str) and value and _SECRET.search(key[-1]):
            raise self._error(
                key,
                f"{_dotted(key)} looks like a secret, and the config is saved with every checkpoint",
                " Have your code read it from an environment variable, or rename the key if it is none.",
            )

    def _unknown(self, key: Key, value: Any, model: Model, siblings: Sequence[Model]) -> UserError:
        if owners := [
            name for other in siblings if key[-1] in other.model_fields for name in tag_values(other)
        ]:
            chosen = "/".join(tag_values(model))
            return self._error(key, f"{_dotted(key)} is a key of {' and '.join(owners)}, not of {chosen}")
        elsewhere = [known for known in all_keys(self._root) if known[:-1] != key[:-1]]
        known = [*((*key[:-1], name) for name in model.model_fields), *elsewhere]
        return self._foreign(key, value) or self._error(
            key, f"unknown key {_dotted(key)}", hint(key, known, _dotted)
        )

    def _foreign(self, key: Key, value: Any) -> UserError | None:
        """About the first key in the table `value` that another tool's config has."""
        for inner, _ in leaves(value, key) if isinstance(value, dict) else ():
            if found := other_name_hint(inner, all_keys(self._root), _dotted):
                return self._error(key, f"unknown key {_dotted(inner)}", found)
        return None

    def _invalid(self, error: ValidationError, table_key: Key, values: Table) -> UserError:
        details = error.errors()
        first = details[0]
        if not first["loc"]:
            where = f"{_dotted(table_key)}: " if table_key else ""
            return UserError(f"{where}{_reason(first['msg'])}.")
        key = (*table_key, str(first["loc"][0]))
        if first["type"] == "missing" and len(first["loc"]) == 1:
            return UserError(f"{_dotted(key)} is not set. Give {flag_name(key)}, or the key in a TOML file.")
        if first["type"] in ("extra_forbidden", "missing"):
            what = "has an unknown" if first["type"] == "extra_forbidden" else "lacks the"
            return self._error(key, f"{_dotted(key)} {what} key {first['loc'][-1]}")
        reasons = dict.fromkeys(
            _reason(item["msg"]) for item in details if item["loc"][:1] == first["loc"][:1]
        )
        value = values.get(key[-1])
        # A URL or a variable's name that is refused may well be a secret.
        shown = (
            ""
            if key[-1].endswith(("_url", "_var", "_env")) or isinstance(value, dict | list)
            else f" = {value!r}"
        )
        return self._error(key, f"{_dotted(key)}{shown[:80]}: {', or '.join(list(reasons)[:2])}")

    def _error(self, key: Key, problem: str, advice: str = "") -> UserError:
        source = self._source(key)
        return UserError(f"{source}: {problem}.{advice}" if source else f"{problem}.{advice}")

    def _source(self, key: Key) -> str | None:
        """The last layer that sets `key`, perhaps inside one of its tables, where shared keys may stand."""
        finders: list[Callable[[Table], bool]] = [
            lambda table: has(table, key) or any(has(inner, key) for inner in table.values()),
            lambda table: any(
                isinstance(value, list) and key[: len(leaf)] == leaf for leaf, value in leaves(table)
            ),
        ]
        found = (
            layer.source for finder in finders for layer in reversed(self._layers) if finder(layer.table)
        )
        return next(found, None)


def _without_nulls(table: Table) -> Table:
    present = ((name, value) for name, value in table.items() if value is not None)
    return {name: _without_nulls(value) if isinstance(value, dict) else value for name, value in present}


def _reason(message: str) -> str:
    message = message.removeprefix("Value error, ").rstrip(".")
    if message.startswith("Input should be a valid dictionary"):
        return "it should be a table"
    return re.sub(r"^(Input|String|List) should", "it should", message).partition(", unable to")[0]


def _dotted(key: Key) -> str:
    return ".".join(key)
