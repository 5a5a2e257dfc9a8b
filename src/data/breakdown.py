"""Sorting problems into a few classes by any column of the data."""

import json
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset
from numpy.typing import NDArray

from .arrow import column
from .canonical import canonical_column
from .columns import Place, find_column
from .history_columns import user_columns
from .rows import json_column

MOST_CLASSES = 20
_RANGES = 5
_LONGEST_NAME = 60


@dataclass(frozen=True)
class Classes:
    names: list[str]
    codes: NDArray[np.intp]
    """For each row, an index into `names`."""


def values_of(dataset: Dataset, name: str) -> pa.Array:
    """A column as text, with null for what is empty. `a.b` is key b of column a."""
    stored = {own: at for at, own in user_columns(dataset).items()}
    place = find_column(name, tuple(stored))
    cells = column(dataset, stored[place.column])
    if place.keys:
        batches = dataset.select_columns([stored[place.column]]).iter(4096)
        whole = (cell for batch in batches for cell in batch[stored[place.column]])
        cells = pa.chunked_array([json_column([_inside(cell, place) for cell in whole])])
    # These part the items of a list, and the keys and values of an object.
    texts = pc.replace_substring_regex(canonical_column(cells), "[\x1d\x1e]+$", "")
    return pc.replace_substring(pc.replace_substring_regex(texts, "[\x1d\x1e]+", ", "), "\x1f", ": ")


def classify(values: pa.Array) -> Classes:
    """Many numbers fall into ranges of about equal counts. Of many texts, the rare ones are joined."""
    encoded = values.dictionary_encode()
    texts, codes = encoded.dictionary, encoded.indices.fill_null(-1).to_numpy()
    counts, numbers = np.bincount(codes[codes >= 0], minlength=len(texts)), _as_numbers(texts)
    if numbers is not None and len(texts) > MOST_CLASSES:
        names, of_text = _ranges(numbers, counts)
    else:
        room = len(texts) if len(texts) <= MOST_CLASSES else MOST_CLASSES - 1
        common = np.argsort(-counts, kind="stable")[:room].tolist()
        common.sort(key=lambda code: texts[code].as_py() if numbers is None else numbers[code])
        of_text = np.full(len(texts), room)
        of_text[common] = range(room)
        names = [_name(texts[code].as_py()) for code in common]
        names += [f"({len(texts) - room:,} others)"] * (room < len(texts))
    classes = np.append(of_text, len(names))[codes]
    names += ["(empty)"] * bool(values.null_count)
    return Classes(
        [name if names.count(name) == 1 else f"{name} #{at}" for at, name in enumerate(names, 1)], classes
    )


def _inside(cell: Any, place: Place) -> Any:
    with suppress(ValueError):  # CSV holds an object as text.
        cell = json.loads(cell) if isinstance(cell, str) else cell
    value = place.read({place.column: cell})
    return value if isinstance(value, str | int | float | list | dict | None) else str(value)


def _as_numbers(texts: pa.Array) -> NDArray[np.float64] | None:
    try:
        numbers = np.asarray(texts.cast(pa.float64()))
    except pa.ArrowInvalid:
        return None
    return numbers if np.isfinite(numbers).all() else None


def _ranges(numbers: NDArray[np.float64], counts: NDArray[np.intp]) -> tuple[list[str], NDArray[np.intp]]:
    order = np.argsort(numbers)
    before = counts[order].cumsum() - counts[order]
    _, starts, in_order = np.unique(before * _RANGES // counts.sum(), return_index=True, return_inverse=True)
    bounds = [
        (numbers[order[start]], numbers[order[end - 1]]) for start, end in pairwise([*starts, len(order)])
    ]
    names = [f"{low:g}" if low == high else f"{low:g} to {high:g}" for low, high in bounds]
    return names, in_order[np.argsort(order)]


def _name(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _LONGEST_NAME else f"{line[: _LONGEST_NAME - 3]}..."
