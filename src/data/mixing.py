"""The rows of several environments as one dataset, and one environment's rows out of such a dataset."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from ..core.errors import UserError
from .arrow import column, is_text, windows
from .history_columns import RESERVED_COLUMNS, history_columns, user_columns
from .ids import problem_ids
from .problems import ENVIRONMENT_COLUMN
from .rows import from_table, json_column
from .tables.names import fold_name

logger = logging.getLogger(__name__)

_USERS_ENVIRONMENT_COLUMN = f"user_{ENVIRONMENT_COLUMN}"


def mix(datasets: Mapping[str, Dataset]) -> Dataset:
    """All rows, with an `environment` column and ids of the form `environment/id`. Values are not copied."""
    with_history = any(history_columns(dataset) for dataset in datasets.values())
    tables = [_labelled(name, dataset, with_history) for name, dataset in datasets.items()]
    for name in dict.fromkeys(name for table in tables for name in table.column_names):
        tables = _with_one_type(tables, name)
    return from_table(pa.concat_tables(tables, promote_options="default"))


def own_rows(dataset: Dataset, name: str) -> Dataset:
    """Of a buffer that several environments filled, the rows of `name`. Any other dataset, whole."""
    if not (present := labels_in(dataset)):
        return dataset
    whole = dataset
    if len(present) > 1:
        if name not in present:
            raise UserError(
                f"The dataset of {name} is a buffer of the environments {', '.join(present)}. "
                "Set the environment's name to the one whose rows it should take."
            )
        labels = column(dataset, ENVIRONMENT_COLUMN)
        dataset = dataset.select(np.flatnonzero(pc.equal(labels, name).to_numpy()), keep_in_memory=True)
        logger.info("%s takes its %d of the buffer's %d problems.", name, len(dataset), len(whole))
    return dataset.remove_columns(
        [each for each in dataset.column_names if _is_padding(each, dataset, whole)]
    )


def _is_padding(name: str, own: Dataset, whole: Dataset) -> bool:
    """Whether it is another environment's. An empty column may be this one's, and its reward may name it."""
    if name in RESERVED_COLUMNS or column(own, name).null_count < len(own):
        return False
    has_a_double = sum(fold_name(other) == fold_name(name) for other in own.column_names) > 1
    return has_a_double or bool(column(whole, name).null_count < len(whole))


def labels_in(dataset: Dataset) -> list[str]:
    """The environments whose rows `mix` joined in it. Empty for any other dataset."""
    return sorted(column(dataset, ENVIRONMENT_COLUMN).unique().to_pylist()) if _is_labelled(dataset) else []


def own_columns(dataset: Dataset) -> dict[str, str]:
    """The columns that no buffer added: from each one's name in `dataset` to the name that it first had."""
    names = user_columns(dataset)
    if not _is_labelled(dataset):
        return names
    return {stored: _first_name(name) for stored, name in names.items() if name != ENVIRONMENT_COLUMN}


def rows_with_ids(dataset: Dataset) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each problem's id, and its row as the environment first gave it."""
    names = own_columns(dataset)
    for problem_id, row in zip(problem_ids(dataset), dataset, strict=True):
        yield problem_id.as_py(), {name: row[stored] for stored, name in names.items()}


def unlabelled(row: Mapping[str, Any], columns: frozenset[str]) -> dict[str, Any]:
    """A row of `mix` without its label, and without the padding for columns other than `columns`."""
    own = {_first_name(name): value for name, value in row.items() if name != ENVIRONMENT_COLUMN}
    return {name: value for name, value in own.items() if value is not None or name in columns}


def _first_name(name: str) -> str:
    return ENVIRONMENT_COLUMN if name == _USERS_ENVIRONMENT_COLUMN else name


def local_ids(dataset: Dataset) -> pa.ChunkedArray:
    """The ids that the problems have in a run of their environment alone."""
    ids = problem_ids(dataset)
    return (
        pc.replace_substring_regex(ids, "^[^/]*/", "", max_replacements=1) if _is_labelled(dataset) else ids
    )


def _is_labelled(dataset: Dataset) -> bool:
    """Whether `mix` made the `environment` column. The user's own is not the start of every id."""
    names = (ENVIRONMENT_COLUMN, "problem_id")
    schema = dataset.data.schema
    if not len(dataset) or not all(
        name in schema.names and is_text(schema.field(name).type) for name in names
    ):
        return False
    labels, ids = (column(dataset, name).cast(pa.string()) for name in names)
    starts = pc.struct_field(pc.extract_regex(ids, "^(?P<label>[^/]+)/"), "label")
    return bool(pc.all(pc.equal(starts, labels).fill_null(False)).as_py())


def _labelled(name: str, dataset: Dataset, with_history: bool) -> pa.Table:
    ids = pc.binary_join_element_wise(name, local_ids(dataset), "/")
    if dataset._indices is None:
        table = dataset.data.table
    else:
        table = pa.Table.from_batches(windows(dataset, dataset.column_names))
    table = table.replace_schema_metadata(None)
    replaced = ["problem_id", ENVIRONMENT_COLUMN] if _is_labelled(dataset) else ["problem_id"]
    table = table.drop_columns([column_name for column_name in replaced if column_name in table.column_names])
    # The user's own `metadata` must not pass for the history that another environment brings.
    clashing = {ENVIRONMENT_COLUMN, *(RESERVED_COLUMNS if with_history else ())} - {*history_columns(dataset)}
    table = table.rename_columns([f"user_{old}" if old in clashing else old for old in table.column_names])
    return table.append_column("problem_id", ids).append_column(
        ENVIRONMENT_COLUMN, pa.repeat(name, len(table))
    )


def _with_one_type(tables: list[pa.Table], name: str) -> list[pa.Table]:
    """Where environments disagree on a column's type, it becomes JSON, so that 7 and "7" both stay."""
    kinds = [table[name].type for table in tables if name in table.column_names]
    kinds = [kind for kind in kinds if not pa.types.is_null(kind)]
    if all(kind == kinds[0] for kind in kinds):
        return tables
    convert = _as_text if all(map(is_text, kinds)) else _as_json
    try:
        return [
            table.set_column(table.column_names.index(name), name, convert(table[name]))
            if name in table.column_names
            else table
            for table in tables
        ]
    except (TypeError, ValueError) as error:
        raise UserError(
            f"The environments' {name!r} columns cannot be joined: {error}. Rename one."
        ) from error


def _as_text(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return cells.cast(pa.large_string())


def _as_json(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    if isinstance(cells.type, pa.JsonType):
        return cells
    batches = from_table(pa.table({"cell": cells})).iter(4096)
    return pa.chunked_array([json_column(batch["cell"]) for batch in batches], pa.json_())
