"""Problem ids: the `problem_id` or `id` column, else a hash of the row's content. Never a row number."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from datasets import Dataset
from numpy.typing import NDArray

from .arrow import column, windows
from .canonical import canonical_column, canonical_fields
from .history_columns import user_columns
from .tables.names import fold_name


def problem_ids(dataset: Dataset) -> pa.ChunkedArray:
    """One distinct string for each row.

    Rows that share an id are ordered by content: the first keeps it, the others get `#2`, `#3`, ...
    """
    given = pa.nulls(len(dataset), pa.string())
    for name in _id_columns(dataset.column_names):
        if given.null_count:
            given = pc.coalesce(given, canonical_column(column(dataset, name)))
    content = content_hashes(dataset) if given.null_count else None
    ids = given if content is None else pc.coalesce(given, content)
    if len(repeated := _repeated_rows(ids)):
        ids = _number_repeats(ids, repeated, content_hashes(dataset) if content is None else content)
    return pa.chunked_array([ids])


def _id_columns(names: list[str]) -> list[str]:
    """In order of precedence. The exact spelling leads, since it is the one that a saved buffer has."""
    return [
        name
        for wanted in ("problem_id", "id")
        for name in sorted(names, key=lambda name: (name != wanted, name))
        if fold_name(name) == wanted
    ]


def _bytes(texts: pa.Array) -> Iterable[bytes]:
    for start in range(0, len(texts), 16384):
        yield from texts.slice(start, 16384).cast(pa.binary()).to_numpy(zero_copy_only=False)


def content_hashes(dataset: Dataset) -> pa.Array:
    names = user_columns(dataset)
    if not names:
        return pa.repeat(xxhash.xxh3_64_hexdigest(b""), len(dataset))
    hashes = []
    for window in windows(dataset, list(names)):
        rows = canonical_fields({name: window.column(stored) for stored, name in names.items()}).fill_null("")
        hashes.append(pa.array(list(map(xxhash.xxh3_64_hexdigest, _bytes(rows))), pa.string()))
    return pa.chunked_array(hashes, pa.string()).combine_chunks()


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


def _hashes(texts: pa.Array) -> NDArray[np.uint64]:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, _bytes(texts)), np.uint64, len(texts))
