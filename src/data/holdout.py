"""Choosing problems by their ids alone, so that no seed, row order or stage changes the choice."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from datasets import Dataset
from numpy.typing import NDArray

from .mixing import local_ids

_REPEAT_NUMBER = r"(#\d+)+$"


def places(ids: pa.ChunkedArray) -> NDArray[np.float64]:
    """Where in [0, 1) each id falls. Copies of one problem fall together, so none leaks across a split."""
    shared = pc.replace_substring_regex(ids, _REPEAT_NUMBER, "").combine_chunks()
    hashes = (
        xxhash.xxh3_64_intdigest(b"holdout:" + text.encode()) >> 11
        for start in range(0, len(shared), 16384)
        for text in shared.slice(start, 16384).to_pylist()
    )
    return np.fromiter(hashes, np.float64, len(shared)) / 2.0**53


def is_held_out(dataset: Dataset, fraction: float) -> NDArray[np.bool_]:
    return places(local_ids(dataset)) < fraction


def select(dataset: Dataset, chosen: NDArray[np.bool_]) -> Dataset:
    """Only row numbers are kept in memory; the rows stay mapped, and nothing is written beside them."""
    return dataset if chosen.all() else dataset.select(np.flatnonzero(chosen), keep_in_memory=True)
