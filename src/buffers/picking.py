"""Choosing problems by their ids and columns, where a `Filter` goes by their history."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset
from numpy.typing import NDArray

from ..core.errors import UserError, suggest
from ..core.text import read_text
from ..data.breakdown import values_of
from ..data.ids import problem_ids

logger = logging.getLogger(__name__)

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Picks:
    """Each field is a flag."""

    where: Sequence[str] = ()
    problem: Sequence[str] = ()
    keep: Path | None = None
    drop: Path | None = None

    def failures(self, dataset: Dataset) -> Iterator[tuple[str, Mask]]:
        wanted = defaultdict(list)
        for condition in self.where:
            name, equals, value = condition.partition("=")
            if not equals:
                raise UserError(f"--where takes COLUMN=VALUE, not {condition!r}.")
            wanted[name].append(value)
        for name, values in wanted.items():
            yield f"--where {name}", ~_among(values_of(dataset, name).fill_null(""), values, name)
        if self.problem:
            yield "--problem", ~_among(problem_ids(dataset).combine_chunks(), self.problem, "id")
        if self.keep is not None:
            yield "--keep", ~_listed(dataset, self.keep)
        if self.drop is not None:
            yield "--drop", _listed(dataset, self.drop)


def _among(cells: pa.Array, wanted: Sequence[str], name: str) -> Mask:
    for value in wanted:
        if pc.index(cells, value).as_py() < 0:
            known = pc.unique(cells)[:1000].to_pylist()
            raise UserError(f"No problem has the {name} {value!r}.{suggest(value, known)}")
    return np.asarray(pc.is_in(cells, pa.array(wanted)))


def _listed(dataset: Dataset, file: Path) -> Mask:
    file, listed = file.expanduser(), set()
    # An audit that finds nothing prints nothing.
    text = "" if file.is_file() and not file.stat().st_size else read_text(file)
    for number, line in enumerate(text.split("\n"), 1):
        try:
            listed |= {str(json.loads(line)["problem_id"])} if line.strip() else set()
        except (ValueError, TypeError, KeyError):
            raise UserError(
                f"{file}, line {number}, is not a JSON object with a problem_id, as an audit prints."
            ) from None
    found = np.asarray(pc.is_in(problem_ids(dataset), pa.array(listed, pa.string())))
    if absent := len(listed) - int(found.sum()):
        logger.warning(
            "%s of the %s problems in %s are not in the buffer.", f"{absent:,}", f"{len(listed):,}", file
        )
    return found
