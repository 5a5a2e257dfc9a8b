"""An environment's rows as a dataset, with every value as it was given."""

import json
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from uuid import uuid4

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
        raise UserError(f"{source} has the splits {', '.join(map(str, rows))}. Return one of them.")
    if isinstance(rows, IterableDataset):
        raise UserError(
            f"{source} is a stream, which a buffer cannot draw from. Return list(stream.take(N))."
        )
    if not isinstance(rows, Iterable) or isinstance(rows, str | Mapping):
        raise UserError(f"{source} must be a Dataset or a list of dicts, not {reprlib.repr(rows)}.")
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
