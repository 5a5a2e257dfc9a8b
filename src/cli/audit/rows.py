"""What a buffer's rows show alone: lost problems, copies, and problems that are held out too."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from datasets import Dataset
from numpy.typing import NDArray
from pydantic import TypeAdapter

from ...buffers.history import History
from ...core.errors import UserError
from ...data.arrow import column
from ...data.breakdown import values_of
from ...data.columns import Columns, Place, locate
from ...data.history_columns import user_columns
from ...data.ids import content_hashes, problem_ids
from ...data.mixing import labels_in
from ...data.problems import ENVIRONMENT_COLUMN
from ...data.tables.names import fold_name
from ...orchestrator.checkpoint.problems import read_held_out
from ...orchestrator.environments.config import EnvironmentConfig, QAConfig, ReverseTextConfig
from ...orchestrator.environments.factory import environment_name
from ...orchestrator.environments.qa import columns_of
from ..settings.layers import get, read_layer
from .findings import Check, Finding

Rows = NDArray[np.intp]
Hashes = NDArray[np.uint64]

_ROWS_AT_ONCE = 65536
_LABELS = ("id", "problem_id", "example_id", ENVIRONMENT_COLUMN)


def lost(history: History, solved_at: float) -> Check:
    """Those whose latest group fell half-way from solved. A smaller fall is too often chance."""
    positions = np.arange(history.recent.shape[1])
    solved = ((history.recent >= solved_at) & (positions < history.kept[:, None] - 1)).sum(axis=1)
    rows = np.flatnonzero((solved > 0) & (history.latest() <= solved_at - (abs(solved_at) or 1) / 2 + 1e-6))
    rows = rows[np.lexsort((history.latest()[rows], -solved[rows]))].tolist()
    means = (" ".join(f"{mean:.2f}" for mean in history.recent_of(row)) for row in rows)
    return Check(
        [
            Finding(row, f"Its latest groups had the means {text}.")
            for row, text in zip(rows, means, strict=True)
        ]
    )


@dataclass(frozen=True)
class Part:
    """One environment's share of a buffer."""

    rows: Rows
    columns: Columns | None
    """None if different problems may share a prompt, as a game's do. Then the whole row counts."""
    prompts: Hashes
    held_out: Dataset | None

    @classmethod
    def of(cls, buffer: Dataset, checkpoint: Path | None) -> list[Self]:
        configs, labels, parts = _environments(checkpoint), labels_in(buffer), []
        for label in labels or [""]:
            rows = np.arange(len(buffer))
            if label:
                rows = np.flatnonzero(pc.equal(column(buffer, ENVIRONMENT_COLUMN), label).to_numpy())
            config = next(
                (each for each in configs if len(configs) == 1 or environment_name(each) == label), None
            )
            columns = _columns(config, buffer)
            held_out = read_held_out(checkpoint, label if len(configs) > 1 else None) if checkpoint else None
            parts.append(cls(rows, columns, _prompt_hashes(buffer, rows, columns), held_out))
        return parts


def copies(buffer: Dataset, ids: pa.Array, parts: Sequence[Part]) -> Check:
    alike, conflicting = [], []
    for part in parts:
        _, firsts, codes = np.unique(part.prompts, return_index=True, return_inverse=True)
        originals = part.rows[firsts[codes]]
        rows, originals = part.rows[originals != part.rows], originals[originals != part.rows]
        places = _places(buffer, part.columns)["answer"] if part.columns else ()
        differs = _hashes(buffer, rows, places) != _hashes(buffer, originals, places)
        for row, name, has_other in zip(rows.tolist(), ids.take(originals).to_pylist(), differs, strict=True):
            if has_other:
                conflicting.append(Finding(row, f"It has the prompt of {name}, with another answer."))
            else:
                alike.append(Finding(row, f"It is a copy of {name}."))
    return Check([*conflicting, *alike])


def held_out(parts: Sequence[Part], given: Dataset | None) -> Check:
    pairs = [(part, each) for part in parts for each in (part.held_out, given) if each is not None]
    if not pairs:
        return Check.impossible("Nothing is known to be held out. Name the test set with --held-out.")
    found = {}
    for part, dataset in pairs:
        # A test set may call its columns by the usual names, where the run's data had its own.
        columns = part.columns and (part.columns if _fits(dataset, part.columns) else Columns())
        prompts = _prompt_hashes(dataset, np.arange(len(dataset)), columns)
        known, firsts = np.unique(prompts, return_index=True)
        shared = np.flatnonzero(np.isin(part.prompts, known))
        names = problem_ids(dataset).take(firsts[known.searchsorted(part.prompts[shared])]).to_pylist()
        for row, name in zip(part.rows[shared].tolist(), names, strict=True):
            found[row] = Finding(row, f"The held-out problem {name} has the same prompt.")
    return Check([*found.values()])


def _environments(checkpoint: Path | None) -> list[EnvironmentConfig]:
    """Only their settings are read, so nothing needs to be trusted."""
    if checkpoint is None:
        return []
    saved = get(read_layer(checkpoint / "config.toml").table, ("orchestrator", "environment")) or []
    return TypeAdapter(list[EnvironmentConfig]).validate_python(saved if isinstance(saved, list) else [saved])


def _columns(config: EnvironmentConfig | None, buffer: Dataset) -> Columns | None:
    if config is None or isinstance(config, ReverseTextConfig):
        return Columns() if _fits(buffer, Columns()) else None
    return columns_of(config.args) if isinstance(config, QAConfig) and config.id == "qa" else None


def _fits(dataset: Dataset, columns: Columns) -> bool:
    try:
        return bool(_places(dataset, columns))
    except UserError:
        return False


def _places(dataset: Dataset, columns: Columns) -> dict[str, tuple[Place, ...]]:
    return locate(tuple(user_columns(dataset).values()), columns)


def _prompt_hashes(dataset: Dataset, rows: Rows, columns: Columns | None) -> Hashes:
    if columns is not None:
        return _hashes(dataset, rows, _places(dataset, columns)["prompt"], joins=bool(columns.template))
    unlabelled = dataset.remove_columns([name for name in dataset.column_names if fold_name(name) in _LABELS])
    texts = (text for some in _shards(unlabelled, rows) for text in content_hashes(some).to_pylist())
    return np.fromiter((int(text, 16) for text in texts), np.uint64, len(rows))


def _hashes(dataset: Dataset, rows: Rows, places: Sequence[Place], *, joins: bool = False) -> Hashes:
    """Of the first of `places` that has a value, or of all. Letter case and spacing play no part."""

    def texts() -> Iterator[str]:
        for some in _shards(dataset, rows):
            cells = [values_of(some, ".".join((place.column, *place.keys))) for place in places]
            merged = (
                pc.binary_join_element_wise(*cells, "\0", null_handling="replace")
                if joins
                else pc.coalesce(*cells)
            )
            yield from merged.fill_null("").to_pylist()

    if not places:
        return np.zeros(len(rows), np.uint64)
    folded = (" ".join(text.casefold().split()).encode() for text in texts())
    return np.fromiter(map(xxhash.xxh3_64_intdigest, folded), np.uint64, len(rows))


def _shards(dataset: Dataset, rows: Rows) -> Iterator[Dataset]:
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        yield dataset.select(
            rows[start : start + _ROWS_AT_ONCE], keep_in_memory=True, new_fingerprint="shard"
        )
