"""A row's content as text, for hashing. Saved ids rest on this spelling, so it must never change."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import xxhash

from .arrow import is_list, is_text

# Content is texts with ASCII's separators, which need no escaping and so can be joined in bulk.
_NAME, _FIELD, _ITEM = "\x1f", "\x1e", "\x1d"

_JSON_ROWS = 8192
_MAX_FIELDS = 64
_EXPONENT_FROM = 1e10
"""Arrow spells floats from this size on with an exponent."""


def canonical_column(cells: pa.ChunkedArray) -> pa.Array:
    """A column of any type as text, with null for what is empty."""
    return pa.chunked_array([_canonical(chunk) for chunk in cells.chunks], pa.string()).combine_chunks()


def _canonical(cells: pa.Array) -> pa.Array:
    """Values as text that is the same in every file format: 7, 7.0 and "7" agree, as do null and ""."""
    kind = cells.type
    if isinstance(kind, pa.JsonType):
        storage = cells.storage.cast(pa.string()).fill_null("null")
        pieces = [
            _canonical_json(storage.slice(start, _JSON_ROWS)) for start in range(0, len(cells), _JSON_ROWS)
        ]
        return pa.chunked_array(pieces, pa.string()).combine_chunks()
    elif isinstance(kind, pa.BaseExtensionType):
        return _canonical(cells.storage)
    elif pa.types.is_dictionary(kind):
        return _canonical(cells.dictionary_decode())
    elif pa.types.is_struct(kind) and kind.num_fields:
        texts = canonical_fields(dict(zip(kind.names, cells.flatten(), strict=True)))
    elif pa.types.is_struct(kind) or pa.types.is_null(kind):
        return pa.nulls(len(cells), pa.string())
    elif is_list(kind):
        offsets = np.append(0, pc.list_value_length(cells).fill_null(0).to_numpy().cumsum())
        items = pc.binary_join_element_wise(_canonical(cells.flatten()).fill_null(""), _ITEM, "")
        texts = pc.binary_join(pa.ListArray.from_arrays(offsets, items), "")
    elif is_text(kind) or pa.types.is_primitive(kind) or pa.types.is_decimal(kind):
        texts = cells.cast(pa.string())
    else:
        texts = pa.array([_canonical_value(value) for value in cells.to_pylist()], pa.string())
    return pc.if_else(pc.equal(texts, ""), None, texts)


def canonical_fields(fields: Mapping[str, pa.Array]) -> pa.Array:
    """Absent fields are left out, since formats differ in whether they pad with nulls."""
    parts = [
        pc.binary_join_element_wise(name + _NAME, _canonical(fields[name]), _FIELD, "").fill_null("")
        for name in sorted(fields)
    ]
    return pc.binary_join_element_wise(*parts, "")


def _canonical_json(texts: pa.Array) -> pa.Array:
    try:
        return _canonical(_parse_in_bulk(texts))
    except (pa.ArrowException, ValueError):
        return pa.array([_canonical_value(_parse(text)) or None for text in texts.to_pylist()], pa.string())


def _parse_in_bulk(texts: pa.Array) -> pa.Array:
    """Several times faster than Python. Raises wherever Arrow might not give the values as written."""
    if pc.any(pc.match_substring_regex(texts, r"\[\s*null")).as_py():
        raise ValueError("Arrow misplaces the items of a list that starts with null.")
    lines = pc.binary_join_element_wise('{"v":', texts, "}\n", "")
    if len(_leaves(_read_lines(lines.slice(0, _MAX_FIELDS)))) >= _MAX_FIELDS:
        raise ValueError("Arrow would pad every row with the keys of all the others.")
    values = _read_lines(lines)
    if (kind := _without_timestamps(values.type)) != values.type:
        values = _read_lines(lines, pa.schema({"v": kind}))
    for leaf in _leaves(values):
        if pa.types.is_floating(leaf.type) and (pc.max(pc.abs(leaf)).as_py() or 0) >= _EXPONENT_FROM:
            raise ValueError("A large float may have been an integer.")
    return values


def _read_lines(lines: pa.Array, schema: pa.Schema | None = None) -> pa.Array:
    text = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")[0].as_buffer()
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=text.size + 1)
    table = pyarrow.json.read_json(pa.BufferReader(text), reading, pyarrow.json.ParseOptions(schema))
    table.validate(full=True)
    if table.shape != (len(lines), 1):
        raise ValueError("A cell is not one JSON value.")
    return table["v"].combine_chunks()


def _leaves(values: pa.Array) -> list[pa.Array]:
    if pa.types.is_struct(values.type):
        return [leaf for field in values.flatten() for leaf in _leaves(field)] or [values]
    return _leaves(values.flatten()) if is_list(values.type) else [values]


def _without_timestamps(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _without_timestamps(field.type) for field in kind})
    if is_list(kind):
        return pa.list_(_without_timestamps(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _canonical_value(value: Any) -> str:
    """What `_canonical` makes of a value, for those that Arrow holds as JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        texts = ((name, _canonical_value(value[name])) for name in sorted(value))
        return "".join([f"{name}{_NAME}{text}{_FIELD}" for name, text in texts if text])
    if isinstance(value, list | tuple):
        return "".join([_canonical_value(item) + _ITEM for item in value])
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):
        plain = 1e-4 <= abs(value) < _EXPONENT_FROM
        return repr(value).removesuffix(".0") if plain else str(pa.scalar(value).cast(pa.string()))
    if isinstance(value, bytes):
        return xxhash.xxh3_128_hexdigest(value)
    return "" if value is None else str(value)
