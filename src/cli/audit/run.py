"""One audit: from a buffer and its logs to the findings, as text or as JSON."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pyarrow as pa
from datasets import Dataset

from ...buffers.storage.reading import read_history
from ...core.errors import UserError
from ...data.history_columns import user_columns
from ...data.ids import problem_ids
from ...data.tables import read_table
from ..conversations import describe_cells
from ..logged import Logs, groups_in, read_logs
from ..report.run_files import read_rows
from ..stages.next_stage import open_buffer
from . import rows
from .answers import Tally
from .findings import TITLES, Check, Kind

logger = logging.getLogger(__name__)

_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Audit:
    buffer: Dataset
    ids: pa.Array
    checks: Mapping[Kind, Check]

    def as_json(self) -> Iterator[str]:
        for kind, check in self.checks.items():
            if check.note:
                logger.warning("%s: %s", kind, check.note)
            for each in check.findings:
                yield json.dumps({"problem_id": self.ids[each.row].as_py(), "kind": kind, "why": each.why})

    def describe(self, examples: int) -> Iterator[str]:
        names = user_columns(self.buffer)
        for kind, check in self.checks.items():
            yield f"\n{TITLES[kind]} ({kind}): " + (
                f"{len(check.findings):,}" if check.was_made else "not checked"
            )
            if check.note:
                yield f"  {check.note}"
            for each in check.findings[:examples]:
                cells = self.buffer[each.row]
                yield f"  {self.ids[each.row].as_py()}  {each.why}"
                yield from describe_cells({name: cells[stored] for stored, name in names.items()}, 4)


def audit(
    path: str,
    kinds: Sequence[Kind],
    *,
    solved_at: float,
    samples: Path | None,
    held_out: str | None,
    trust_code: bool,
) -> Audit:
    if samples is not None and not samples.is_file():
        raise UserError(f"There is no file {samples}. --samples takes what `rl eval --samples` wrote.")
    if samples is not None and {Kind.REFERENCE, Kind.LENGTH}.isdisjoint(kinds):
        raise UserError("--samples is read for the kinds reference and length, which --only leaves out.")
    if held_out is not None and Kind.HELD_OUT not in kinds:
        raise UserError("--held-out is read for the kind held-out, which --only leaves out.")
    test_set = None if held_out is None else read_table(held_out, has_flags=False)
    checkpoint, stored = open_buffer(path, trust_code=trust_code)
    buffer, bar = stored.dataset, solved_at - _TOLERANCE
    ids = problem_ids(buffer).combine_chunks()

    @cache
    def parts() -> list[rows.Part]:
        return rows.Part.of(buffer, checkpoint)

    @cache
    def tally() -> Tally:
        found = Tally(ids, bar)
        found.add(read_logs(Logs.of(Path(path).expanduser(), checkpoint, trust_code=trust_code).rollouts))
        found.add(groups_in(read_rows(samples), 0) if samples else ())
        return found

    def check(kind: Kind) -> Check:
        if kind is Kind.LOST:
            return rows.lost(read_history(buffer)[0], bar)
        if kind is Kind.COPY:
            return rows.copies(buffer, ids, parts())
        if kind is Kind.HELD_OUT:
            return rows.held_out(parts(), test_set)
        if not tally().groups:
            return Check.impossible("No rollout of these problems was found. Name a run, or give --samples.")
        return tally().references() if kind is Kind.REFERENCE else tally().length()

    return Audit(buffer, ids, {kind: check(kind) for kind in Kind if kind in kinds})
