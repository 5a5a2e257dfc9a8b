"""Where a table could mean two things: which was taken, and how to choose the other."""

import logging
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow.compute as pc
from datasets import Dataset

from ..core.records import Problem
from .chats import NO_IMAGES, final_answer_of
from .columns import (
    USUAL_COLUMNS,
    ChatProblem,
    Columns,
    Places,
    is_blank,
    locate,
    read_problem,
    template_flag,
    used_columns,
)
from .ids import content_hashes
from .mixing import own_columns
from .prompt_template import is_image, labelled_choices
from .tables.names import FLAG, fold_name

logger = logging.getLogger(__name__)

_SAMPLED_ROWS = 200
_FEWEST_COPIES = 10
_ANSWER = re.compile(
    r"((final|short|expected|correct|gold|reference|true|gt|numeric)_?)?answers?(_?key)?|ground_?truth"
)
_SHORTER_THAN_A_SOLUTION = re.compile(r"target|label|gold|result|final")
_QUESTION = re.compile(
    r"(\w+_)?(instruction|input|context|passage|paragraph|question|choice|option)s?(_?\w|_text)?|[a-j]"
    r"|query|story|article|document|table|premise|hypothesis|endings|starter_code|body|system(_prompt)?"
)
_IMAGE = re.compile(r"(\w+_)?(image|img|picture|photo|figure)s?(_?(\d+|urls?|paths?|files?|base64))?")
_TURN_MARKER = re.compile(
    r"<[|\uff5c](im_start|start_header_id|header_start|start_of_role|start|user|assistant)[|\uff5c]>"
    r"|<start_of_turn>|<\|turn>|\[INST\]",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class _Sample:
    """Rows from all over a table, each with its problem."""

    columns: Columns
    places: Places
    rows: list[tuple[dict[str, Any], Problem]]
    has_flags: bool
    """Whether the user can choose this table's columns."""

    def unused(self) -> list[str]:
        used = used_columns(self.places, self.columns)
        return [name for name in self.rows[0][0] if name not in used]


def give_notices(dataset: Dataset, source: str, columns: Columns | None) -> None:
    """For rows that `check_problems` passed. None stands for the user's code, which may use any column."""
    names, dataset = own_columns(dataset), dataset.with_format(None)
    sample = _sample(dataset, columns or USUAL_COLUMNS, has_flags=columns is not None)
    notices = [*_unused_last_turn(sample)]
    if columns is not None:
        for look in (_other_answer, _rest_of_the_question, _numbered_choices, _templated, _images):
            notices += look(sample)
        parts = {place.column for place in (*sample.places["prompt"], *sample.places["answer"])}
        notices += _copies(dataset.select_columns([column for column in names if names[column] in parts]))
    for notice in notices:
        logger.warning("%s: %s", source, notice)


def give_prompt_notices(dataset: Dataset, source: str, columns: Columns) -> None:
    """For a table of completions, whose rows have all been read. Its columns cannot be chosen."""
    sample = _sample(dataset.with_format(None), columns, has_flags=False)
    for notice in (*_rest_of_the_question(sample), *_templated(sample), *_images(sample)):
        logger.warning("%s: %s", source, notice)


def _sample(dataset: Dataset, columns: Columns, *, has_flags: bool) -> _Sample:
    names, stride = own_columns(dataset), -(-len(dataset) // _SAMPLED_ROWS)
    stored = (dataset[index] for index in range(0, len(dataset), stride))
    rows = ({name: row[column] for column, name in names.items()} for row in stored)
    places = locate(tuple(names.values()), columns)
    return _Sample(columns, places, [(row, read_problem("", row, columns)) for row in rows], has_flags)


def _unused_last_turn(sample: _Sample) -> Iterator[str]:
    if sample.columns.answer:
        return
    problems = (problem for _, problem in sample.rows if isinstance(problem, ChatProblem))
    if any(problem.chat and final_answer_of(problem.chat) != problem.answer for problem in problems):
        answer, chat = (sample.places[part][0].column for part in ("answer", "prompt"))
        cure = f"pass {FLAG}answer-column {shlex.quote(chat)}" if sample.has_flags else "remove that column"
        yield (
            f"the answer is read from {answer!r}, and the assistant's last turn is left out of the chats. "
            f"To take that turn as the answer, {cure}."
        )


def _other_answer(sample: _Sample) -> Iterator[str]:
    if sample.columns.answer:
        return
    taken = sample.places["answer"][0].column if sample.places["answer"] else None
    is_worked = taken is None or fold_name(taken) == "solution"
    for name in sample.unused():
        folded = fold_name(name)
        if not (_ANSWER.fullmatch(folded) or (is_worked and _SHORTER_THAN_A_SOLUTION.fullmatch(folded))):
            continue
        if any(
            problem.answer is not None and not is_blank(row[name]) and str(row[name]) != str(problem.answer)
            for row, problem in sample.rows
        ):
            yield (
                f"the answer is read from {repr(taken) if taken else 'the last turn of the chat'}. "
                f"To use {name!r} instead, pass {FLAG}answer-column {shlex.quote(name)}."
            )


def _rest_of_the_question(sample: _Sample) -> Iterator[str]:
    unseen = [
        name
        for name in sample.unused()
        if _QUESTION.fullmatch(fold_name(name))
        and not all(_is_shown(row[name], problem) for row, problem in sample.rows)
    ]
    if not unseen:
        return
    if sample.columns.template:
        cure = "name it in prompt_template"
    elif sample.has_flags and isinstance(sample.rows[0][1].prompt, str):
        flag = template_flag([sample.places["prompt"][0].column, *unseen])
        cure = f"pass {flag}" + (" in place of the prompt column" if sample.columns.prompt else "")
    else:
        cure = "write it into the prompts"
    yield f"the model does not see {', '.join(map(repr, unseen))}. If that is part of the question, {cure}."


def _is_shown(cell: Any, problem: Problem) -> bool:
    text = _text(problem)
    choices = labelled_choices(cell) or [("", cell)]
    return all(is_blank(each) or str(each).strip() in text for _, each in choices)


def _text(problem: Problem) -> str:
    prompt = problem.prompt
    return prompt if isinstance(prompt, str) else "\n".join(message["content"] for message in prompt)


def _numbered_choices(sample: _Sample) -> Iterator[str]:
    if not sample.columns.template or sample.columns.answer_index_base is not None:
        return
    for place in sample.places["prompt"]:
        if all(
            str(problem.answer) in map(str, range(len(choices) + 1))
            if (choices := labelled_choices(place.read(row)))
            else False
            for row, problem in sample.rows
        ):
            yield (
                f"{place.column!r} is shown as lettered lines, but replies are compared with the answers as "
                f"they stand, which are numbers. If 0 means A, pass {FLAG}answer-index-base 0; "
                "if 1 means A, make it 1."
            )


def _templated(sample: _Sample) -> Iterator[str]:
    markers = (_TURN_MARKER.search(_text(problem)) for _, problem in sample.rows)
    if not sample.columns.raw_prompt and (marker := next(filter(None, markers), None)):
        yield (
            f"a prompt holds {marker[0]}, so it seems to have its chat template already, and the model's is "
            f"put around it again. To send prompts as they are written, pass {FLAG}raw-prompt"
            + ("." if sample.has_flags else " beside --data.")
        )
    if re.search(r"\\n(?![a-z])", sample.columns.template or ""):
        yield (
            "prompt_template holds a backslash and an n, which the model sees as they are. "
            "For a line break, write $'...\\n...' in a shell, or \"...\\n...\" in TOML."
        )


def _images(sample: _Sample) -> Iterator[str]:
    def holds_one(name: str, cell: Any) -> bool:
        cells = cell if isinstance(cell, list) else [cell]
        is_named = bool(_IMAGE.fullmatch(fold_name(name)))
        return any(is_image(each) or (is_named and isinstance(each, str | dict) and each) for each in cells)

    for name in sample.unused():
        if any(holds_one(name, row[name]) for row, _ in sample.rows):
            yield f"{name!r} seems to hold images. The model sees only the text, since {NO_IMAGES}."


def _copies(parts: Dataset) -> Iterator[str]:
    distinct = pc.count_distinct(content_hashes(parts)).as_py()
    if len(parts) - distinct >= max(distinct, _FEWEST_COPIES):
        yield (
            f"its {len(parts):,} rows hold only {distinct:,} distinct problems, by prompt and answer. "
            "Each copy is drawn as a problem of its own. To draw each once in an epoch, remove the copies."
        )
