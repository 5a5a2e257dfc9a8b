"""Finding a problem's parts among the columns of a row, and checking a whole dataset for them."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from ..core.errors import UserError, suggest
from ..core.records import Message, Problem, Prompt
from .tables.names import PROMPT_NAMES, fold_name

if TYPE_CHECKING:
    from datasets import Dataset

_USUAL_NAMES = {
    "prompt": PROMPT_NAMES,
    "answer": ("answer", "ground_truth", "solution", "reward_model.ground_truth"),
    "task": ("task",),
    "info": ("info", "extra_info"),
}
_STARTS_AS_CHAT = r'^\s*\[\s*\{\s*"(role|content)"'


@dataclass(frozen=True, slots=True)
class Columns:
    """The column that holds each part, where it has none of the usual names. `a.b` is key b of column a."""

    prompt: str | None = None
    answer: str | None = None
    task: str | None = None
    info: str | None = None


USUAL_COLUMNS = Columns()


@dataclass(frozen=True, slots=True)
class _Place:
    column: str
    keys: tuple[str, ...] = ()

    def read(self, row: Mapping[str, Any]) -> Any:
        value = row[self.column]
        for key in self.keys:
            value = value.get(key) if isinstance(value, Mapping) else None
        return value


def read_problem(problem_id: str, row: Mapping[str, Any], columns: Columns = USUAL_COLUMNS) -> Problem:
    """The problem in `row`. Without an info column, its info is the columns that have no other use."""
    places = _locate(tuple(row), columns)
    try:
        prompt = _as_prompt(_first_value(row, places["prompt"]))
    except ValueError as error:
        raise UserError(f"Problem {problem_id}: {error}.") from error
    task, info = _first_value(row, places["task"]), _first_value(row, places["info"])
    if info is None:
        used = {found[0].column for found in places.values() if found and not found[0].keys}
        # Only some stages have it among the user's columns, and a problem must read the same in all.
        used.add("problem_id")
        info = {name: value for name, value in row.items() if name not in used and value is not None}
    problem = Problem(problem_id, prompt, _first_value(row, places["answer"]), info=_as_info(info))
    return problem if _is_blank(task) else replace(problem, task=str(task))


def check_problems(
    dataset: Dataset, source: str, columns: Columns = USUAL_COLUMNS, *, answer_for: str | None = None
) -> None:
    """Refuse a dataset in which any row lacks a prompt, or an answer if the reward `answer_for` needs one."""
    from .mixing import own_columns

    if not len(dataset):
        raise UserError(f"{source} has no rows.")
    stored = {name: column for column, name in own_columns(dataset).items()}
    try:
        places = _locate(tuple(stored), columns)
        if answer_for and not places["answer"]:
            raise _missing("answer", None, tuple(stored))
    except UserError as error:
        raise UserError(f"{source}: {error}") from error
    places = {
        part: tuple(replace(place, column=stored[place.column]) for place in found)
        for part, found in places.items()
    }
    for number, row in _doubtful_rows(dataset, places["prompt"], numbers_will_do=False):
        try:
            _as_prompt(_first_value(row, places["prompt"]))
        except ValueError as error:
            raise UserError(f"{source}, data row {number}: {error}.") from error
    for number, row in _doubtful_rows(dataset, places["answer"], numbers_will_do=True) if answer_for else ():
        if _is_blank(_first_value(row, places["answer"])):
            raise UserError(f"{source}, data row {number}: the answer is empty, and {answer_for} needs one.")


def _doubtful_rows(
    dataset: Dataset, places: tuple[_Place, ...], *, numbers_will_do: bool
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Every row, numbered from 1, but those that Arrow can tell have an ordinary value in the best place."""
    import pyarrow as pa
    import pyarrow.compute as pc

    rows = dataset.with_format(None).select_columns(list(dict.fromkeys(place.column for place in places)))
    values = rows.with_format("arrow")[:][places[0].column]
    if pa.types.is_string(values.type) or pa.types.is_large_string(values.type):
        doubtful = pc.or_(
            pc.equal(pc.utf8_trim_whitespace(values), ""), pc.match_substring_regex(values, _STARTS_AS_CHAT)
        )
    elif numbers_will_do and (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
        doubtful = pc.is_null(values, nan_is_null=True)
    else:
        doubtful = None
    if doubtful is None or places[0].keys:
        cells = (
            zip(batch, row, strict=True)
            for batch in rows.iter(1000)
            for row in zip(*batch.values(), strict=True)
        )
        yield from enumerate(map(dict, cells), 1)
        return
    for index in pc.indices_nonzero(pc.fill_null(doubtful, True)).to_pylist():
        yield index + 1, rows[index]


@lru_cache(maxsize=64)
def _locate(names: tuple[str, ...], columns: Columns) -> dict[str, tuple[_Place, ...]]:
    """Where each part may be, best first. Rows of several environments can each use another place."""
    places = {}
    for part, usual in _USUAL_NAMES.items():
        chosen: str | None = getattr(columns, part)
        found = (_find(name, names) for name in ((chosen,) if chosen else usual))
        places[part] = tuple(place for place in found if place)
        if not places[part] and (chosen or part == "prompt"):
            raise _missing(part, chosen, names)
    return places


def _find(wanted: str, names: tuple[str, ...]) -> _Place | None:
    if wanted in names:
        return _Place(wanted)
    alike = [name for name in names if fold_name(name) == fold_name(wanted)]
    if len(alike) > 1:
        raise UserError(f"The columns {alike[0]!r} and {alike[1]!r} could both be {wanted!r}. Rename one.")
    if alike:
        return _Place(alike[0])
    column, dot, key = wanted.rpartition(".")
    holder = _find(column, names) if dot else None
    return _Place(holder.column, (*holder.keys, key)) if holder else None


def _missing(part: str, chosen: str | None, names: tuple[str, ...]) -> UserError:
    listing = f"The columns are {', '.join(repr(name[:40]) for name in names[:20])}."
    if chosen:
        return UserError(f"There is no column {chosen!r}.{suggest(chosen, names)} {listing}")
    usual = ", ".join(_USUAL_NAMES[part][:3])
    return UserError(
        f"There is no {part} column. {listing} Call one of them {part} (any of {usual} will do), "
        f"or name it with --orchestrator.environment.args.{part}-column."
    )


def _first_value(row: Mapping[str, Any], places: tuple[_Place, ...]) -> Any:
    return next((value for place in places if (value := place.read(row)) is not None), None)


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def _as_prompt(value: Any) -> Prompt:
    if _is_blank(value):
        raise ValueError("the prompt is empty")
    if isinstance(value, str):
        if not re.match(_STARTS_AS_CHAT, value):
            return value
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return str(value)
    if not isinstance(value, list | tuple):
        raise ValueError(
            f"the prompt is {repr(value)[:60]}, which is neither text nor a list of chat messages"
        )
    messages = [_as_message(message, number) for number, message in enumerate(value, 1)]
    if all(_is_blank(message["content"]) for message in messages):
        raise ValueError("the prompt is empty")
    if messages[-1]["role"] == "assistant":
        raise ValueError("the prompt ends with the assistant's message, which would give the answer away")
    return messages


def _as_message(value: Any, number: int) -> Message:
    if not isinstance(value, Mapping) or not isinstance(value.get("role"), str):
        raise ValueError(f'message {number} of the prompt is not like {{"role": "user", "content": "..."}}')
    content = value.get("content")
    if content is None and value.get("tool_calls"):
        content = ""
    elif isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f"the content of message {number} of the prompt is not text")
    # Parquet gives every message all the keys that any message has.
    return {**{key: item for key, item in value.items() if item is not None}, "content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _as_info(value: Any) -> Mapping[str, Any]:
    if isinstance(value, str):
        if not value.strip():
            return {}
        with suppress(ValueError, RecursionError):
            if isinstance(parsed := json.loads(value), dict):
                return parsed
    return value if isinstance(value, Mapping) else {"info": value}
