"""Writing rows and Parquet files as Arrow files that give every value back unchanged."""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from datasets.table import table_cast
from pydantic_core import to_json

from ...core.errors import UserError, first_line
from .text_file import MAX_COLUMNS, Row

_BATCH_ROWS = 2048
_NOTHING, _JSON = "null", "json"
_PLAIN_KINDS = {str: "string", int: "int64", float: "float64", bool: "bool"}


def decode_json_exactly() -> None:
    """Have `datasets.Json` columns parsed by `json`, in this process.

    The parser that datasets borrows from pandas reads 0.3 as 0.30000000000000004, and fails on integers
    over 64 bits. A feature type of our own would not survive `save_to_disk` and `load_from_disk`.
    """
    datasets.features.features.ujson_loads = json.loads


def write_rows(read_rows: Callable[[], Iterator[Row]], target: Path, source: str) -> None:
    """A column of one plain type keeps it; any other is JSON. A late surprise costs a second reading."""
    kinds: dict[str, str] = {}
    while True:
        batches = _batches(read_rows(), kinds, source)
        first = next(batches, None)
        if first is None:
            raise UserError(f"{source} has no rows.")
        assumed = dict(kinds)
        schema = datasets.Features({name: _feature(kind) for name, kind in kinds.items()}).arrow_schema
        with pa.OSFile(str(target), "wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
            for columns in chain([first], batches):
                if kinds == assumed:
                    arrays = [_array(columns[field.name], field.type) for field in schema]
                    writer.write_table(pa.Table.from_arrays(arrays, schema=schema))
        if kinds == assumed:
            return


def write_parquet(paths: Sequence[Path], target: Path) -> None:
    path = paths[0]
    try:
        schema = datasets.Features.from_arrow_schema(pq.read_schema(path)).arrow_schema
        with pa.OSFile(str(target), "wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
            for path in paths:
                with pq.ParquetFile(path) as file:
                    for batch in file.iter_batches(8 * _BATCH_ROWS, use_threads=False):
                        writer.write_table(table_cast(pa.Table.from_batches([batch]), schema))
    except (pa.ArrowException, ValueError, TypeError, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise UserError(f"Cannot read {path} as Parquet: {first_line(error)}") from error


def _batches(rows: Iterator[Row], kinds: dict[str, str], source: str) -> Iterator[dict[str, list[Any]]]:
    """The rows as columns, a batch at a time. `kinds` is widened to hold all that has been seen."""
    while batch := list(islice(rows, _BATCH_ROWS)):
        names = dict.fromkeys(chain(kinds, chain.from_iterable(batch)))
        if not 0 < len(names) <= MAX_COLUMNS:
            raise UserError(f"{source} has {len(names):,} columns, and may have 1 to {MAX_COLUMNS:,}.")
        columns = {name: [row.get(name) for row in batch] for name in names}
        for name, values in columns.items():
            found = {kinds.get(name, _NOTHING), _kind(values)} - {_NOTHING}
            kinds[name] = _JSON if len(found) > 1 else next(iter(found), _NOTHING)
        yield columns


def _kind(values: list[Any]) -> str:
    types = set(map(type, values)) - {type(None)}
    if types == {int} and any(value and not -(2**63) <= value < 2**63 for value in values):
        return _JSON
    if len(types) == 1:
        return _PLAIN_KINDS.get(types.pop(), _JSON)
    return _JSON if types else _NOTHING


def _feature(kind: str) -> Any:
    return datasets.Json() if kind == _JSON else datasets.Value(kind)


def _array(values: list[Any], arrow_type: pa.DataType) -> pa.Array:
    if isinstance(arrow_type, pa.JsonType):
        values = [None if value is None else to_json(value) for value in values]
    return pa.array(values, arrow_type)
