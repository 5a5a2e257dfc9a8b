"""Writing datasets as a stream: little memory, and the same bytes for the same rows."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from datasets import Dataset, Features

from ...core.records import Group
from ...data.arrow import BATCH_ROWS, column, is_text, windows
from ...data.history_columns import BEST_COLUMN, GRADER_COLUMN, TRAINED_KEY, stored_names
from ...data.problems import Catalog
from ..best import BestRollouts
from ..history import Floats, History

_DATA_FILE = "data-00000-of-00001.arrow"


@dataclass(frozen=True)
class ExportedRows:
    """Some columns of a dataset, renamed, with more columns beside them."""

    dataset: Dataset
    names: Mapping[str, str]
    """From each column to take to the name that it gets."""
    added: Mapping[str, pa.Array | BestRollouts] = field(default_factory=dict)

    @classmethod
    def whole(cls, dataset: Dataset) -> Self:
        return cls(dataset, {name: name for name in dataset.column_names})

    @property
    def features(self) -> Features:
        added = Features.from_arrow_schema(pa.schema({name: a.type for name, a in self.added.items()}))
        return Features({**{new: self.dataset.features[old] for old, new in self.names.items()}, **added})

    def batches(self) -> Iterator[pa.RecordBatch]:
        schema, done = self.features.arrow_schema, 0
        for window in windows(self.dataset, list(self.names) or self.dataset.column_names):
            for start in range(0, len(window), BATCH_ROWS):
                part = window.slice(start, BATCH_ROWS)
                arrays = [part.column(name) for name in self.names]
                arrays += [array.slice(done, len(part)) for array in self.added.values()]
                # A slice would carry its neighbours' bytes into the file as padding; `take` copies cleanly.
                yield pa.RecordBatch.from_arrays(arrays, schema=schema).take(np.arange(len(part)))
                done += len(part)


def buffer_rows(
    catalog: Catalog,
    history: History,
    metadata: pa.Array,
    held: Iterable[tuple[int, Group]],
    past: Iterable[tuple[int, Group]] = (),
    best: BestRollouts | None = None,
) -> tuple[ExportedRows, dict[str, str]]:
    """A buffer as a dataset, and the user's name for each of its columns that is the user's."""
    dataset, user_names, ids, graders = catalog.dataset, catalog.user_names, catalog.ids, catalog.graders()
    names = {
        old: name
        for old, name in user_names.items()
        if not (name == "problem_id" and _holds_the_ids(column(dataset, old), ids))
    }
    stored = dict(zip(names, stored_names(names.values()), strict=True))
    added = {"problem_id": ids, "metadata": metadata, "rollouts": _rollouts_column(held, past, len(ids))}
    added |= history.columns()
    if graders.any():
        added[GRADER_COLUMN] = pa.array(graders, mask=(history.attempts == 0) | (graders == 0))
    added[BEST_COLUMN] = best or BestRollouts.blank(len(ids))
    restored = {stored.get(old, name): name for old, name in user_names.items()}
    return ExportedRows(dataset, stored, added), restored


def number_column(**numbers: Floats) -> pa.Array:
    """`{"key": number, ...}` for each row, with null for NaN."""
    parts: list[str | pa.Array] = []
    for key, values in numbers.items():
        texts = pa.array(values, from_pandas=True).cast(pa.string()).fill_null("null")
        texts = pc.if_else(pc.ascii_is_decimal(texts), pc.binary_join_element_wise(texts, ".0", ""), texts)
        parts += [f'{", " if parts else "{"}"{key}": ', texts]
    return pc.binary_join_element_wise(*parts, "}", "")


def write_folder(rows: ExportedRows, folder: Path) -> None:
    """What `Dataset.save_to_disk` writes. That would need all of `rows` as one table."""
    folder.mkdir(parents=True, exist_ok=True)
    features = rows.features
    with (folder / _DATA_FILE).open("wb") as file, pa.ipc.new_stream(file, features.arrow_schema) as stream:
        for batch in rows.batches():
            stream.write_batch(batch)
    with (folder / _DATA_FILE).open("rb") as written:
        checksum = hashlib.file_digest(written, xxhash.xxh3_64).hexdigest()
    state: dict[str, object] = {
        "_data_files": [{"filename": _DATA_FILE}],
        "_fingerprint": checksum,
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
        "_split": None,
    }
    (folder / "state.json").write_text(json.dumps(state, indent=2), encoding="utf-8")
    info = {"features": features.to_dict()}
    (folder / "dataset_info.json").write_text(json.dumps(info, indent=2), encoding="utf-8")


def _holds_the_ids(cells: pa.ChunkedArray, ids: pa.Array) -> bool:
    return is_text(cells.type) and cells.cast(pa.string()).equals(pa.chunked_array([ids]))


def _rollouts_column(
    held: Iterable[tuple[int, Group]], past: Iterable[tuple[int, Group]], size: int
) -> pa.Array:
    by_row = defaultdict(list)
    for row, group in held:
        by_row[row].append(asdict(group))
    for row, group in past:
        by_row[row].append(asdict(group) | {TRAINED_KEY: True})
    choices = np.zeros(size, np.int64)
    choices[list(by_row)] = range(1, len(by_row) + 1)
    return pa.array(["[]", *(json.dumps(groups) for groups in by_row.values())]).take(choices)
