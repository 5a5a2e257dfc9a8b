"""Reading a memory-mapped dataset in bulk, without `datasets` gathering it row by row or caching it."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
from datasets import Dataset
from numpy.typing import NDArray

BATCH_ROWS = 2048
_WINDOW_BYTES = 32 << 20


def windows(dataset: Dataset, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    """The rows in order, some megabytes at a time. All but the last hold a multiple of `BATCH_ROWS`."""
    table = dataset.data.table.select(list(columns))
    row_bytes = max(1, table.get_total_buffer_size() // max(1, len(table)))
    size = BATCH_ROWS * max(1, _WINDOW_BYTES // (row_bytes * BATCH_ROWS))
    # `select`, `shuffle` and `filter` leave the table as it is and note the chosen rows here.
    chosen = None if dataset._indices is None else dataset._indices.column(0).to_numpy().astype(np.int64)
    batches = [batch for batch in table.to_batches() if len(batch)]
    for start in range(0, len(dataset), size):
        if chosen is None:
            yield pa.concat_batches(table.slice(start, size).to_batches())
        else:
            yield _gather(batches, chosen[start : start + size])


def column(dataset: Dataset, name: str) -> pa.ChunkedArray:
    if dataset._indices is None:
        return dataset.data.table.column(name)
    chunks = [window.column(0) for window in windows(dataset, [name])]
    return pa.chunked_array(chunks, dataset.data.schema.field(name).type)


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind))


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _gather(batches: list[pa.RecordBatch], rows: NDArray[np.int64]) -> pa.RecordBatch:
    # Arrow's own `take` would first copy the whole table into one piece.
    starts = np.cumsum([0, *map(len, batches)])
    order = np.argsort(rows, kind="stable")
    ascending = rows[order]
    cuts = np.searchsorted(ascending, starts)
    pieces = [
        batches[index].take(ascending[cuts[index] : cuts[index + 1]] - starts[index])
        for index in np.flatnonzero(np.diff(cuts))
    ]
    return pa.concat_batches(pieces).take(np.argsort(order, kind="stable"))
