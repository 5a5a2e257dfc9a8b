"""Which of a dataset's columns are a buffer's history, and which are the user's own."""

import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from .arrow import is_list, is_text

JSON_COLUMNS = ("metadata", "rollouts")
TYPED_COLUMNS = ("attempts", "reward_mean", "reward_recent")
GRADER_COLUMN = "reward_grader"
BEST_COLUMN = "best_rollout"
BEST_START = r'^\{"reward": (?P<reward>-?\d+(?:\.\d+)?(?:e[-+]\d+)?), "finish_reason": "(?P<ending>\w+)"'
RESERVED_COLUMNS = ("problem_id", *JSON_COLUMNS, *TYPED_COLUMNS, GRADER_COLUMN, BEST_COLUMN)
TRAINED_KEY = "trained"
"""Marks a group in `rollouts` that is kept for replay, and so is not waiting to be trained."""


def history_columns(dataset: Dataset) -> tuple[str, ...]:
    """The columns that hold history. A name alone proves nothing: many datasets have a `metadata`."""
    names = set(dataset.column_names)
    typed = (*TYPED_COLUMNS, *names & {GRADER_COLUMN}) if names.issuperset(TYPED_COLUMNS) else ()
    if typed and BEST_COLUMN in names and _holds_rollouts(dataset.data.table.column(BEST_COLUMN)):
        typed = (*typed, BEST_COLUMN)
    if typed or (names.issuperset(JSON_COLUMNS) and _lists_groups(dataset.data.table.column("rollouts"))):
        return (*(name for name in JSON_COLUMNS if name in names), *typed)
    return ()


def user_columns(dataset: Dataset) -> dict[str, str]:
    """The user's columns: from each name in `dataset` to the name that the user gave it."""
    history = history_columns(dataset)
    taken = (*history, "problem_id") if "reward_recent" in history else history
    names = {name: name for name in dataset.column_names if name not in taken}
    for name in taken:
        stored = name
        while f"user_{stored}" in names:
            stored = f"user_{stored}"
        if stored != name:
            names[stored] = name
    return names


def stored_names(names: Iterable[str]) -> list[str]:
    """The names under which the user's columns stand beside the history."""
    stored = list(names)
    for position, name in enumerate(stored):
        if name in RESERVED_COLUMNS:
            while name in stored:
                name = f"user_{name}"
            stored[position] = name
    return stored


def _holds_rollouts(cells: pa.ChunkedArray) -> bool:
    """In a buffer of an earlier release, a column of this name is the user's."""
    if not is_text(cells.type):
        return bool(pa.types.is_null(cells.type))
    first = pc.index(pc.greater(pc.binary_length(cells), 0), True).as_py()
    return first < 0 or bool(re.match(BEST_START, cells[first].as_py()))


def _lists_groups(cells: pa.ChunkedArray) -> bool:
    if isinstance(cells.type, pa.JsonType):
        cells = pa.chunked_array([chunk.storage for chunk in cells.chunks], cells.type.storage_type)
    if is_text(cells.type):
        matches = pc.match_substring_regex(cells.cast(pa.large_string()), r'^"?\s*\[\s*(\]|\{\s*\\?"draw)')
        return bool(pc.any(matches).as_py())
    if is_list(cells.type):
        item = cells.type.value_type
        return bool(pa.types.is_null(item) or (pa.types.is_struct(item) and "draw" in item.names))
    return False
