"""Problem ids: the `problem_id` or `id` column, else a hash of the row's content. Never a row number."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from datasets import Dataset
from numpy.typing import NDArray

from buffers.arrow import column, is_list, is_text, windows
from buffers.columns import user_columns

# Content is spelled with ASCII's separators, which need no escaping and so can be joined in bulk.
_NAME, _FIELD, _ITEM = "\x1f", "\x1e", "\x1d"


def problem_ids(dataset: Dataset) -> pa.ChunkedArray:
    """One distinct string for each row.

    Rows that share an id are ordered by content: the first keeps it, the others get `#2`, `#3`, ...
    """
    given = pa.nulls(len(dataset), pa.string())
    for name in ("problem_id", "id"):
        if name in dataset.column_names and given.null_count:
            given = pc.coalesce(given, spell_column(column(dataset, name)))
    content = _content_hashes(dataset) if given.null_count else None
    ids = given if content is None else pc.coalesce(given, content)
    if len(repeated := _repeated_rows(ids)):
        ids = _number_repeats(ids, repeated, _content_hashes(dataset) if content is None else content)
    return pa.chunked_array([ids])


def spell_column(cells: pa.ChunkedArray) -> pa.Array:
    """A column of any type as text, with null for what is empty."""
    return _join([_spell(chunk) for chunk in cells.chunks])


class IdIndex:
    """Finds a row by its id, in a tenth of the memory of a dict."""

    def __init__(self, ids: pa.Array) -> None:
        self._ids = ids
        hashes = _hashes(ids)
        self._rows = np.argsort(hashes)
        self._hashes = hashes[self._rows]

    def row(self, problem_id: str) -> int:
        wanted = np.uint64(xxhash.xxh3_64_intdigest(problem_id.encode()))
        for row in self._rows[self._hashes.searchsorted(wanted) : self._hashes.searchsorted(wanted, "right")]:
            if self._ids[row].as_py() == problem_id:
                return int(row)
        raise KeyError(problem_id)


def _bytes(texts: pa.Array) -> Iterable[bytes]:
    for start in range(0, len(texts), 16384):
        yield from texts.slice(start, 16384).cast(pa.binary()).to_numpy(zero_copy_only=False)


def _hashes(texts: pa.Array) -> NDArray[np.uint64]:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, _bytes(texts)), np.uint64, len(texts))


def _join(texts: list[pa.Array]) -> pa.Array:
    return pa.concat_arrays(texts) if texts else pa.array([], pa.string())


def _content_hashes(dataset: Dataset) -> pa.Array:
    names = user_columns(dataset)
    if not names:
        return pa.repeat(xxhash.xxh3_64_hexdigest(b""), len(dataset))
    hashes = []
    for window in windows(dataset, list(names)):
        rows = _spell_fields({name: window.column(stored) for stored, name in names.items()}).fill_null("")
        hashes.append(pa.array(list(map(xxhash.xxh3_64_hexdigest, _bytes(rows))), pa.string()))
    return _join(hashes)


def _repeated_rows(ids: pa.Array) -> NDArray[np.intp]:
    codes = ids.dictionary_encode().indices.to_numpy()
    return np.flatnonzero(np.bincount(codes)[codes] > 1)


def _number_repeats(ids: pa.Array, repeated: NDArray[np.intp], content: pa.Array) -> pa.Array:
    rows = pa.table({"id": ids.take(repeated), "content": content.take(repeated), "row": repeated})
    rows = rows.sort_by([("id", "ascending"), ("content", "ascending"), ("row", "ascending")])
    # An earlier stage may have handed out some of the numbers already.
    taken = set(ids.filter(pc.match_substring(ids, "#")).to_pylist())
    numbered, previous, number = [], None, 1
    for shared in rows["id"].to_pylist():
        if shared != previous:
            previous, number = shared, 1
            numbered.append(shared)
            continue
        number += 1
        while f"{shared}#{number}" in taken:
            number += 1
        numbered.append(f"{shared}#{number}")
    positions = np.arange(len(ids))
    positions[rows["row"].to_numpy()] = len(ids) + np.arange(len(numbered))
    return pa.concat_arrays([ids, pa.array(numbered, pa.string())]).take(positions)


def _spell(cells: pa.Array) -> pa.Array:
    """Values as text that is the same in every file format: 7, 7.0 and "7" agree, as do null and ""."""
    kind = cells.type
    if isinstance(kind, pa.JsonType):
        values = [None if text is None else _parse(text) for text in cells.storage.to_pylist()]
        texts = pa.array([_spell_value(value) for value in values], pa.string())
    elif isinstance(kind, pa.BaseExtensionType):
        return _spell(cells.storage)
    elif pa.types.is_dictionary(kind):
        return _spell(cells.dictionary_decode())
    elif pa.types.is_struct(kind) and kind.num_fields:
        texts = _spell_fields(dict(zip(kind.names, cells.flatten(), strict=True)))
    elif is_list(kind):
        offsets = np.append(0, pc.list_value_length(cells).fill_null(0).to_numpy().cumsum())
        items = pc.binary_join_element_wise(_spell(cells.flatten()).fill_null(""), _ITEM, "")
        texts = pc.binary_join(pa.ListArray.from_arrays(offsets, items), "")
    elif is_text(kind) or pa.types.is_primitive(kind) or pa.types.is_decimal(kind):
        texts = cells.cast(pa.string())
    else:
        texts = pa.array([_spell_value(value) for value in cells.to_pylist()], pa.string())
    return pc.if_else(pc.equal(texts, ""), None, texts)


def _spell_fields(fields: Mapping[str, pa.Array]) -> pa.Array:
    """Absent fields are left out, since formats differ in whether they pad with nulls."""
    parts = [
        pc.binary_join_element_wise(name + _NAME, _spell(fields[name]), _FIELD, "").fill_null("")
        for name in sorted(fields)
    ]
    return pc.binary_join_element_wise(*parts, "")


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _spell_value(value: Any) -> str:
    """What `_spell` makes of a value, for those that Arrow holds as JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        spelled = ((name, _spell_value(value[name])) for name in sorted(value))
        return "".join([f"{name}{_NAME}{text}{_FIELD}" for name, text in spelled if text])
    if isinstance(value, list | tuple):
        return "".join([_spell_value(item) + _ITEM for item in value])
    if isinstance(value, bool | float):
        return str(pa.scalar(value).cast(pa.string()))
    if isinstance(value, bytes):
        return xxhash.xxh3_128_hexdigest(value)
    return "" if value is None else str(value)
