"""Finding a problem's parts among the columns of a row, and checking a whole dataset for them."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from ..core.errors import UserError, suggest
from ..core.records import Message, Problem, Prompt
from .chats import STARTS_AS_CHAT, as_messages, final_answer_of, parsed, without_weight
from .prompt_template import fill, labelled_choices, template_fields
from .tables.names import FLAG, PROMPT_NAMES, fold_name

if TYPE_CHECKING:
    import pyarrow as pa
    from datasets import Dataset

_USUAL_NAMES = {
    "prompt": PROMPT_NAMES,
    "answer": ("answer", "ground_truth", "solution", "reward_model.ground_truth"),
    "task": ("task",),
    "info": ("info", "extra_info"),
}


@dataclass(frozen=True, slots=True)
class Columns:
    """The column that holds each part, where it has none of the usual names. `a.b` is key b of column a."""

    prompt: str | None = None
    answer: str | None = None
    task: str | None = None
    info: str | None = None
    template: str | None = None
    """Builds the prompt, in place of one column."""
    answer_index_base: int | None = None
    """If set, an answer is a position among the template's choices, and this is the first one's."""
    raw_prompt: bool = False


USUAL_COLUMNS = Columns()


@dataclass(frozen=True, slots=True)
class ChatProblem(Problem):
    chat: list[Message] | None = None
    """The whole conversation, if it ended in the assistant's turn. The prompt lacks that turn."""


@dataclass(frozen=True, slots=True)
class Place:
    column: str
    keys: tuple[str, ...] = ()

    def read(self, row: Mapping[str, Any]) -> Any:
        value = row[self.column]
        for key in self.keys:
            value = value.get(key) if isinstance(value, Mapping) else None
        return value


Places = dict[str, tuple[Place, ...]]
"""Where each part may be, best first. Under a template, the prompt has one place for each field."""


def read_problem(problem_id: str, row: Mapping[str, Any], columns: Columns = USUAL_COLUMNS) -> Problem:
    """The problem in `row`. Without an info column, its info is the columns that have no other use."""
    places = locate(tuple(row), columns)
    try:
        prompt, answer, chat = _prompt_and_answer(row, places, columns)
    except ValueError as error:
        raise UserError(f"Problem {problem_id}: {error}.") from error
    task, info = first_value(row, places["task"]), first_value(row, places["info"])
    if info is None:
        # Only some stages have it among the user's columns, and a problem must read the same in all.
        used = {*used_columns(places, columns), "problem_id"}
        info = {name: value for name, value in row.items() if name not in used and value is not None}
    parts = (problem_id, prompt, answer, "default" if is_blank(task) else str(task), _as_info(info))
    if chat:
        return ChatProblem(*parts, raw_prompt=columns.raw_prompt, chat=chat)
    return Problem(*parts, raw_prompt=columns.raw_prompt)


def used_columns(places: Places, columns: Columns) -> set[str]:
    firsts = [found[0] for found in places.values() if found]
    return {place.column for place in (*firsts, *places["prompt"] * bool(columns.template)) if not place.keys}


def check_problems(
    dataset: Dataset,
    source: str,
    columns: Columns = USUAL_COLUMNS,
    *,
    answer_for: str | None = None,
    check_answer: Callable[[Any], None] | None = None,
) -> None:
    """Refuse a dataset in which any row lacks a prompt, or an answer if the reward `answer_for` needs one.

    `check_answer` raises `ValueError` for an answer that cannot be graded.
    """
    from .mixing import own_columns

    if not len(dataset):
        raise UserError(f"{source} has no rows.")
    stored = {name: column for column, name in own_columns(dataset).items()}
    try:
        places = locate(tuple(stored), columns)
    except UserError as error:
        raise UserError(f"{source}: {error}") from error
    places = {
        part: tuple(replace(place, column=stored[place.column]) for place in places[part])
        for part in ("prompt", "answer")
    }
    for number, row in _doubtful_rows(
        dataset,
        places,
        columns,
        needs_answer=bool(answer_for),
        all_rows=bool(check_answer) or _is_in_a_pair(places, columns),
    ):
        try:
            _, answer, _ = _prompt_and_answer(row, places, columns)
            if check_answer and not is_blank(answer):
                check_answer(answer)
        except ValueError as error:
            raise UserError(f"{source}, data row {number}: {error}.") from error
        if answer_for and is_blank(answer):
            if number == 1 and answer is None and not places["answer"]:
                raise UserError(f"{source}: {_missing('answer', None, tuple(stored))}")
            raise UserError(f"{source}, data row {number}: the answer is empty, and {answer_for} needs one.")


def _doubtful_rows(
    dataset: Dataset, places: Places, columns: Columns, *, needs_answer: bool, all_rows: bool
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Every row, numbered from 1, but those that Arrow can tell have ordinary values in the best places."""
    import pyarrow.compute as pc

    names = dict.fromkeys(place.column for found in places.values() for place in found)
    rows = dataset.with_format(None).select_columns(list(names))
    doubtful = (
        None if columns.template or all_rows else _doubtful(rows, places["prompt"], numbers_will_do=False)
    )
    if needs_answer and doubtful is not None:
        answers = _doubtful(rows, places["answer"], numbers_will_do=True)
        doubtful = None if answers is None else pc.or_(doubtful, answers)
    if doubtful is None:
        cells = (
            zip(batch, row, strict=True)
            for batch in rows.iter(1000)
            for row in zip(*batch.values(), strict=True)
        )
        yield from enumerate(map(dict, cells), 1)
        return
    for index in pc.indices_nonzero(doubtful).to_pylist():
        yield index + 1, rows[index]


def _doubtful(rows: Dataset, places: tuple[Place, ...], *, numbers_will_do: bool) -> pa.Array | None:
    """For each row, whether it needs a closer look. None if all do."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if not places or places[0].keys:
        return None
    values = rows.with_format("arrow")[:][places[0].column]
    if pa.types.is_string(values.type) or pa.types.is_large_string(values.type):
        is_empty = pc.equal(pc.utf8_trim_whitespace(values), "")
        return pc.fill_null(pc.or_(is_empty, pc.match_substring_regex(values, STARTS_AS_CHAT)), True)
    if numbers_will_do and (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
        return pc.is_null(values, nan_is_null=True)
    return None


@lru_cache(maxsize=64)
def locate(names: tuple[str, ...], columns: Columns) -> Places:
    """Rows of several environments can each use another of a part's places."""
    places = {}
    for part, usual in _USUAL_NAMES.items():
        chosen: str | None = getattr(columns, part)
        if part == "prompt" and columns.template:
            places[part] = tuple(_field(name, names) for name in template_fields(columns.template))
            continue
        found = (_find(name, names) for name in ((chosen,) if chosen else usual))
        places[part] = tuple(place for place in found if place)
        if part == "prompt" and not (places[part] or chosen) and _find("rejected", names):
            # Preference pairs may be two whole chats, whose beginning is the prompt.
            places[part] = tuple(filter(None, [_find("chosen", names)]))
        if not places[part] and (chosen or part == "prompt"):
            raise _missing(part, chosen, names)
    return places


def find_column(wanted: str, names: tuple[str, ...]) -> Place:
    if place := _find(wanted, names):
        return place
    raise _missing("", wanted, names)


def _field(wanted: str, names: tuple[str, ...]) -> Place:
    if place := _find(wanted, names):
        return place
    raise UserError(
        f"prompt_template has {{{wanted}}}. {_missing('prompt', wanted, names)} "
        "Write {{ and }} for braces that belong to the text."
    )


def _find(wanted: str, names: tuple[str, ...]) -> Place | None:
    if wanted in names:
        return Place(wanted)
    alike = [name for name in names if fold_name(name) == fold_name(wanted)]
    if len(alike) > 1:
        raise UserError(f"The columns {alike[0]!r} and {alike[1]!r} could both be {wanted!r}. Rename one.")
    if alike:
        return Place(alike[0])
    column, dot, key = wanted.rpartition(".")
    holder = _find(column, names) if dot else None
    return Place(holder.column, (*holder.keys, key)) if holder else None


def _missing(part: str, chosen: str | None, names: tuple[str, ...]) -> UserError:
    listing = f"The columns are {', '.join(repr(name[:40]) for name in names[:20])}."
    if chosen:
        return UserError(f"There is no column {chosen!r}.{suggest(chosen, names)} {listing}")
    usual = ", ".join(_USUAL_NAMES[part][:3])
    built = f" To build it from several, pass {template_flag(['instruction', 'input'])}."
    return UserError(
        f"There is no {part} column. {listing} Call one of them {part} (any of {usual} will do), "
        f"or name it with {FLAG}{part}-column.{built if part == 'prompt' else ''}"
    )


def template_flag(names: list[str]) -> str:
    """The flag that joins these columns, as a shell takes it."""
    fields = ("{" + re.sub(r"['\\]", r"\\\g<0>", name) + "}" for name in names)
    return f"{FLAG}prompt-template $'" + "\\n\\n".join(fields) + "'"


def first_value(row: Mapping[str, Any], places: tuple[Place, ...]) -> Any:
    return next((value for place in places if (value := place.read(row)) is not None), None)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def _prompt_and_answer(
    row: Mapping[str, Any], places: Places, columns: Columns
) -> tuple[Prompt, Any, list[Message] | None]:
    """And the whole chat, if it ends in the assistant's turn. A fault is a `ValueError`."""
    answer, chat = first_value(row, places["answer"]), None
    if columns.template:
        fields = zip(template_fields(columns.template), places["prompt"], strict=True)
        cells = {name: place.read(row) for name, place in fields}
        if columns.answer_index_base is not None:
            answer = _label_at(answer, columns.answer_index_base, cells)
        return fill(columns.template, cells), answer, None
    cell = first_value(row, places["prompt"])
    prompt = parsed(cell)
    if is_blank(prompt):
        raise ValueError("the prompt is empty")
    if isinstance(prompt, str):
        if _is_in_a_pair(places, columns):
            raise ValueError(
                "there is no prompt column, and chosen is text, not a chat that begins with the prompt"
            )
        return prompt, answer, None
    if not isinstance(prompt, list | tuple):
        raise ValueError(
            f"the prompt is {repr(cell)[:60]}, which is neither text nor a list of chat messages"
        )
    messages = as_messages(prompt, "prompt")
    if messages[-1]["role"] == "assistant":
        chat, messages = messages, [without_weight(message) for message in messages[:-1]]
        if is_blank(answer) or answer == cell:
            answer = final_answer_of(chat)
    if all(is_blank(message["content"]) for message in messages):
        raise ValueError("the prompt is empty")
    if messages[-1]["role"] == "assistant":
        raise ValueError("the chat ends with two messages of the assistant. Join them into one answer")
    if columns.raw_prompt and len(messages) > 1:
        raise ValueError(f"the prompt is {len(messages)} messages, and raw_prompt needs one text")
    return messages, answer, chat


def _is_in_a_pair(places: Places, columns: Columns) -> bool:
    """Whether the prompt has no column of its own, and is the beginning of the chosen chat."""
    return not (columns.prompt or columns.template) and fold_name(places["prompt"][0].column) == "chosen"


def _label_at(answer: Any, base: int, cells: Mapping[str, Any]) -> str:
    lists = [choices for cell in cells.values() if (choices := labelled_choices(cell)) is not None]
    if len(lists) != 1:
        raise ValueError(f"answer_index_base needs one list in prompt_template, and there are {len(lists)}")
    labels = {str(position): label for position, (label, _) in enumerate(lists[0], base)}
    if (label := labels.get(str(answer).strip().removesuffix(".0"))) is None:
        raise ValueError(
            f"the answer is {repr(answer)[:60]}, and answer_index_base numbers the choices "
            f"from {base} to {base + len(labels) - 1}"
        )
    return label


def _as_info(value: Any) -> Mapping[str, Any]:
    if isinstance(value, str):
        if not value.strip():
            return {}
        with suppress(ValueError, RecursionError):
            if isinstance(loaded := json.loads(value), dict):
                return loaded
    return value if isinstance(value, Mapping) else {"info": value}
