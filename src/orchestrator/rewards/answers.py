"""The graders that compare a completion with the reference answer as text."""

import difflib
import json
import re
import unicodedata
from typing import Any

from .final_answer import final_answer, is_unmarked_prose


def after_thinking(completion: str) -> str:
    """What follows the model's reasoning. Reasoning that was cut off is no answer."""
    return completion.rpartition("</think>")[2].partition("<think>")[0]


def references(answer: Any) -> list[str]:
    """The accepted answers as text. A list of strings offers several."""
    if answer is None:
        raise ValueError("The problem has no reference answer.")
    if isinstance(answer, list) and answer and all(isinstance(item, str) for item in answer):
        return answer
    return [
        json.dumps(answer, ensure_ascii=False, default=str)
        if isinstance(answer, bool | list | dict)
        else str(answer)
    ]


def expected_expressions(answer: Any) -> list[str]:
    """What `math` looks for. Raises `ValueError` for a reference in which there is nothing to compare."""
    expected = []
    for reference in references(answer):
        text = final_answer(reference, may_be_words=not re.search(r"\d", reference)).text
        braces = re.sub(r"\\.", "", text)
        if not text.strip("$ ") or braces.count("{") != braces.count("}"):
            raise ValueError(f"The reference answer {reference[-80:]!r} is empty or has an unmatched brace.")
        if is_unmarked_prose(text) and not re.search(r"[\d$\\]", text):
            raise ValueError(
                f"The reference answer {reference[-80:]!r} is prose without a formula, which math cannot "
                "grade. Put its final answer in \\boxed{}, or use a judge."
            )
        expected.append(text)
    return expected


def exact(completion: str, answer: Any) -> float:
    return float(_plain(after_thinking(completion)) in map(_plain, references(answer)))


def similarity(completion: str, answer: Any) -> float:
    given = _plain(after_thinking(completion)).lower()
    return max(
        # With autojunk, common letters stop matching once a text reaches 200 characters.
        difflib.SequenceMatcher(None, given, _plain(reference).lower(), autojunk=False).ratio()
        for reference in references(answer)
    )


def regex(pattern: re.Pattern[str], completion: str, answer: Any) -> float:
    matches = list(pattern.finditer(completion))
    if not matches or not pattern.groups:
        return float(bool(matches))
    captured = next((group for group in matches[-1].groups() if group is not None), "")
    return float(_plain(captured) in map(_plain, references(answer)))


def _plain(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()
