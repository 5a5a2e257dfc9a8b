"""Reading the history columns of a dataset, be it a checkpoint's or one that a user made by hand."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset
from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError

from ...core.errors import UserError
from ...core.records import Group
from ...data.arrow import column, is_list, is_text
from ...data.history_columns import GRADER_COLUMN, TRAINED_KEY, history_columns
from ..config import DIFFICULTIES, RECENT_GROUPS
from ..history import Floats, History

T = TypeVar("T")

UNMARKED = -1

GUIDED_KEYS = ("pass_rate", "signal", "help")

_GROUP = TypeAdapter(Group)
_ONE_NUMBER = r'^\{"(?P<key>reward|spread)": (?P<number>-?\d+(?:\.\d+)?(?:e[-+]?\d\d?)?)\}$'
_SHARE = r"null|0\.\d+|1\.0"
_GUIDED = r"^\{" + ", ".join(f'"{key}": (?P<{key}>{_SHARE})' for key in GUIDED_KEYS) + r"\}$"


@dataclass(frozen=True)
class Marks:
    """The `metadata` column, by row."""

    difficulty: NDArray[np.int8]
    """An index into `DIFFICULTIES`, or `UNMARKED`."""
    reward: Floats
    spread: Floats
    guided: Floats
    """A column for each of `GUIDED_KEYS`."""

    @classmethod
    def blank(cls, size: int) -> Self:
        shapes = (size, size, (size, len(GUIDED_KEYS)))
        return cls(np.full(size, UNMARKED, np.int8), *(np.full(shape, np.nan) for shape in shapes))


def read_history(dataset: Dataset, forget: NDArray[np.bool_] | None = None) -> tuple[History, Marks]:
    """The rows in `forget` read as never tried."""
    present = history_columns(dataset)
    marks = _read_marks(dataset) if "metadata" in present else Marks.blank(len(dataset))
    history = _read_typed(dataset) if "reward_recent" in present else History.blank(len(dataset))
    # A reward that only `metadata` knows of stands for one scored group.
    rows = np.flatnonzero((history.attempts == 0) & ~np.isnan(marks.reward))
    history.attempts[rows] = history.kept[rows] = 1
    history.mean[rows] = history.recent[rows, 0] = marks.reward[rows]
    if forget is not None:
        for values in vars(history).values():
            values[forget] = 0
        for values, blank in zip(vars(marks).values(), vars(Marks.blank(1)).values(), strict=True):
            values[forget] = blank
    return history, marks


def scored_by_another(dataset: Dataset, graders: NDArray[np.int64]) -> NDArray[np.bool_]:
    """The rows whose history is known to come from another grader than theirs in `graders`."""
    if GRADER_COLUMN not in history_columns(dataset):
        return np.zeros(len(dataset), np.bool_)
    stored = _typed_cells(dataset, GRADER_COLUMN, pa.int64()).fill_null(0).to_numpy()
    return np.asarray((stored != graders) & (stored != 0) & (graders != 0))


def read_groups(
    dataset: Dataset, ids: pa.Array, *, trained: bool = False
) -> Iterator[tuple[int, Group | None]]:
    """Each held group with its row, or with `trained` each that is kept for replay.

    None stands for an entry that another program wrote.
    """
    if "rollouts" not in history_columns(dataset):
        return
    cells = _json_cells(dataset, "rollouts")
    for row in pc.indices_nonzero(pc.not_equal(cells, "[]").fill_null(False)).to_pylist():
        problem_id = ids[row].as_py()
        for entry in _parse_cell(cells[row].as_py(), _as_list, "rollouts", row):
            if trained != bool(isinstance(entry, dict) and entry.get(TRAINED_KEY)):
                continue
            try:
                group = _GROUP.validate_python(entry)
            except ValidationError:
                yield row, None
                continue
            rollouts = tuple(replace(rollout, problem_id=problem_id) for rollout in group.rollouts)
            yield row, Group(group.draw, problem_id, rollouts) if group.rewards else None


def require_history(dataset: Dataset, advice: str) -> None:
    if history_columns(dataset):
        return
    missing = [name for name in ("metadata", "rollouts") if name not in dataset.column_names]
    if missing or not len(dataset):
        cause = f"it has no {' and no '.join(missing)} column" if missing else "it has no rows"
    else:
        cause = f"rollouts in row 0 is {repr(dataset[0]['rollouts'])[:60]}, not a JSON list such as []"
    raise UserError(f"The dataset holds no buffer history: {cause}. {advice}")


def _bad_cell(name: str, row: int, cause: str) -> UserError:
    return UserError(f"Cannot read {name} in row {row} of the dataset (counting from 0): {cause}.")


def _json_cells(dataset: Dataset, name: str) -> pa.Array:
    """A column as JSON text, also where the file held it as nested values."""
    cells = column(dataset, name).combine_chunks()
    if isinstance(cells.type, pa.JsonType):
        cells = cells.storage
    if is_text(cells.type):
        return cells.cast(pa.string())
    values = cells.to_pylist()
    return pa.array([None if v is None else json.dumps(v, default=str) for v in values], pa.string())


def _parse_cell(text: str, check: Callable[[Any], T], name: str, row: int) -> T:
    try:
        value = json.loads(text) if text.strip() else None
        # A column that mixes text with nested values holds the text as a JSON string.
        return check(json.loads(value or "null") if isinstance(value, str) else value)
    except json.JSONDecodeError as error:
        raise _bad_cell(name, row, f"{text[:60]!r} is not valid JSON ({error.msg})") from error
    except ValueError as error:
        raise _bad_cell(name, row, str(error)) from error


def _as_list(value: Any) -> list[Any]:
    if not isinstance(value, list | None):
        raise ValueError("it must be a JSON list, such as []")
    return value or []


def _as_marks(value: Any) -> tuple[int, float, float, list[float]]:
    if not isinstance(value, dict | None):
        raise ValueError('it must be a JSON object, such as {"difficulty": "easy"}')
    difficulty, reward, spread = ((value or {}).get(key) for key in ("difficulty", "reward", "spread"))
    if difficulty is not None and difficulty not in DIFFICULTIES:
        raise ValueError(f"the difficulty {difficulty!r} is none of {', '.join(DIFFICULTIES)}")
    return (
        UNMARKED if difficulty is None else DIFFICULTIES.index(difficulty),
        _number(reward),
        _number(spread),
        _as_guided(value or {}),
    )


def _as_guided(marks: dict[str, Any]) -> list[float]:
    """Unless all the keys are there, they are the user's own."""
    if not marks.keys() >= set(GUIDED_KEYS):
        return [np.nan] * len(GUIDED_KEYS)
    shares = [_number(marks[key]) for key in GUIDED_KEYS]
    if any(share < 0 or share > 1 for share in shares) or np.isnan(shares[0]) != np.isnan(shares[1]):
        raise ValueError("pass_rate, signal and help must be from 0 to 1, and the first two go together")
    return shares


def _number(value: Any) -> float:
    if value is None:
        return np.nan
    if not isinstance(value, int | float) or abs(value) == np.inf:
        raise ValueError(f"{value!r} is not a finite number")
    return float(value)


def _read_marks(dataset: Dataset) -> Marks:
    """Each distinct cell is parsed once, and those that a buffer wrote numbers into in bulk."""
    encoded = _json_cells(dataset, "metadata").fill_null("{}").dictionary_encode()
    texts, codes = encoded.dictionary, encoded.indices.to_numpy()
    distinct = Marks.blank(len(texts))
    keys, numbers = pc.extract_regex(texts, _ONE_NUMBER).flatten()
    values = numbers.cast(pa.float64()).to_numpy(zero_copy_only=False)
    for key, target in (("reward", distinct.reward), ("spread", distinct.spread)):
        np.copyto(target, values, where=pc.equal(keys, key).fill_null(False).to_numpy(zero_copy_only=False))
    for at, shares in enumerate(pc.extract_regex(texts, _GUIDED).flatten()):
        distinct.guided[:, at] = pc.replace_substring(shares, "null", "nan").cast(pa.float64())
    first_rows = np.unique(codes, return_index=True)[1]
    for code in np.flatnonzero(np.isnan(values) & np.isnan(distinct.guided[:, :2]).any(axis=1)):
        parsed = _parse_cell(texts[code].as_py(), _as_marks, "metadata", first_rows[code])
        for marks, mark in zip(vars(distinct).values(), parsed, strict=True):
            marks[code] = mark
    return Marks(*(marks[codes] for marks in vars(distinct).values()))


def _read_typed(dataset: Dataset) -> History:
    history = History.blank(len(dataset))
    recent = _typed_cells(dataset, "reward_recent", pa.list_(pa.float64()))
    values = recent.flatten().to_numpy(zero_copy_only=False)
    lengths = pc.list_value_length(recent).fill_null(0).to_numpy()
    rows = np.repeat(np.arange(len(recent)), lengths)
    if not (finite := np.isfinite(values)).all():
        raise _bad_cell("reward_recent", rows[finite.argmin()], "it must list finite numbers")
    history.kept[:] = lengths.clip(max=RECENT_GROUPS)
    places = np.arange(len(values)) - np.repeat(lengths.cumsum() - history.kept, lengths)
    history.recent[rows[places >= 0], places[places >= 0]] = values[places >= 0]
    attempts = _typed_cells(dataset, "attempts", pa.int64()).fill_null(0).to_numpy()
    history.attempts[:] = np.maximum(attempts, lengths)
    mean = _typed_cells(dataset, "reward_mean", pa.float64()).to_numpy(zero_copy_only=False)
    history.mean[:] = np.where(history.attempts > 0, mean, 0.0)
    if not (finite := np.isfinite(history.mean)).all():
        raise _bad_cell("reward_mean", int(finite.argmin()), "a problem with attempts needs a finite mean")
    return history


def _typed_cells(dataset: Dataset, name: str, kind: pa.DataType) -> pa.Array:
    cells = column(dataset, name).combine_chunks()
    if is_list(cells.type) or pa.types.is_primitive(cells.type):
        try:
            return cells.cast(kind)
        except pa.ArrowException:
            pass
    # CSV holds these as text, and so does a JSON column. This way also finds the row at fault.
    parsed = []
    for row, text in enumerate(_json_cells(dataset, name).to_pylist()):
        parsed.append(_parse_cell(text or "", lambda value: _as_typed(value, kind), name, row))
    return pa.array(parsed, kind)


def _as_typed(value: Any, kind: pa.DataType) -> Any:
    try:
        return pa.scalar(value).cast(kind).as_py()
    except (pa.ArrowException, OverflowError) as error:
        raise ValueError(f"{value!r} is not of type {kind}") from error
