"""Rows from Python as a dataset, with every value as it was given."""

import json
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from uuid import uuid4

import numpy as np
import pyarrow as pa
from datasets import Dataset, DatasetDict, IterableDataset

from ..core.errors import UserError
from .tables.arrow_files import decode_json_exactly
from .tables.cache import detached


def as_dataset(rows: Any, source: str) -> Dataset:
    decode_json_exactly()
    if isinstance(rows, Dataset):
        return rows.with_format(None)
    if isinstance(rows, DatasetDict):
        raise UserError(f"{source} has the splits {', '.join(map(str, rows))}. Give one of them.")
    if isinstance(rows, IterableDataset):
        raise UserError(f"{source} is a stream, which a buffer cannot draw from. Give list(stream.take(N)).")
    if hasattr(rows, "columns"):
        rows = _rows_of_frame(rows, source)
    if not isinstance(rows, Iterable) or isinstance(rows, str | Mapping):
        raise UserError(
            f"{source} must be a Dataset, a data frame or a list of dicts, not {reprlib.repr(rows)}."
        )
    listed = list(rows)
    for number, row in enumerate(listed, 1):
        if not isinstance(row, Mapping) or not all(isinstance(name, str) for name in row):
            raise UserError(f"{source}, row {number}: {reprlib.repr(row)} is not a dict with text keys.")
    columns = {}
    for name in dict.fromkeys(name for row in listed for name in row):
        try:
            columns[name] = _exact_column([row.get(name) for row in listed])
        except (TypeError, ValueError) as error:
            raise UserError(f"{source}: the column {name!r} cannot be saved: {error}.") from error
    return from_table(pa.table(columns))


def _rows_of_frame(frame: Any, source: str) -> list[dict[str, Any]]:
    """By way of Python's values, since Arrow would refuse or alter a column of mixed ones."""
    if not hasattr(frame, "isna"):  # Polars and Arrow itself.
        return list(pa.table(frame).to_pylist())
    # A named index is a column that was set aside, such as an id.
    kept = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(kept) if kept else frame
    if frame.columns.has_duplicates:
        raise UserError(f"{source} has two columns called {frame.columns[frame.columns.duplicated()][0]!r}.")
    return list(_without_numpy(frame.astype(object).where(frame.notna(), None).to_dict("records")))


def _without_numpy(value: Any) -> Any:
    """A frame that was read from Parquet has an array wherever the file has a list."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: _without_numpy(inner) for name, inner in value.items()}
    return [_without_numpy(inner) for inner in value] if isinstance(value, list) else value


def from_table(table: pa.Table) -> Dataset:
    # Without a fingerprint, `datasets` would read the whole table to make one.
    return detached(table, uuid4().hex)


def json_column(values: Sequence[Any]) -> pa.Array:
    texts = [None if value is None else json.dumps(value) for value in values]
    return pa.array(texts, pa.json_())


def _exact_column(values: Sequence[Any]) -> pa.Array:
    """Arrow's own type where that alters nothing. It would pad dicts with None and turn 1 into 1.0."""
    try:
        column = pa.array(values)
    except (pa.ArrowException, OverflowError):
        return json_column(values)
    nested = pa.types.is_nested(column.type)
    if not nested and len({type(value) for value in values} - {type(None)}) <= 1:
        return column
    return column if repr(column.to_pylist()) == repr(list(values)) else json_column(values)
