"""The `number` grader. It runs on the event loop, so every pattern here takes linear time."""

import re
from collections import deque
from fractions import Fraction
from typing import Any

from .answers import after_thinking, references

_TAIL = 10_000
_MAX_DIGITS = 1000
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\{,\}|,\\!", ","),
        (r"(?<=\d)(?:\\[,;! ]|[\xa0\u2009\u202f])(?=\d{3}(?!\d))", ","),
        (r"[\u2212\u2013\uff0d]", "-"),
        (r"\\?[$€£¥₹]", ""),
        (r"\\[dt]?frac *(\d)(\d)", r" \1/\2"),
        (r"(-?)\\[dt]?frac *\{ *(-?[\d.,]++) *\} *\{ *([\d.,]++) *\}", r" \1\2/\3"),
        (r"(?<=\d) ?(?:\\times|\\cdot|[\xd7x*]) ?10\^\{?([-+]?\d{1,3})(?!\d)\}?", r"e\1"),
        # The power of a unit, as in m^2, is not the answer.
        (r"(?<=[A-Za-z])\}?\^\{?-?\d(?!\d)\}?", ""),
    )
]
_DIGITS = r"(?:\d{1,3}(?:,\d\d){0,9}(?:,\d{3}(?!\d))++|\d++)(?:\.\d++)?|(?<![\w.])\.\d++"
_NUMBER = re.compile(
    rf"(?P<minus>(?<![A-Za-z\d)])-)?(?<![A-Za-z\d])(?:(?P<whole>\d++) {{1,2}}(?=\d++/\d))?"
    rf"(?P<digits>{_DIGITS})(?:[eE](?P<exponent>[-+]?\d{{1,3}})(?!\d))?(?: ?/ ?(?P<divisor>{_DIGITS}))?"
)
# `#### 18` marks an answer; `#### Step 2` and `#### 1. Add` are Markdown headings.
_HASHES = re.compile(r"#### *+(?!\d++[.)] +\S)([^\w\n#]{0,6}\d.*+)")
_BEFORE_A_PART = re.compile(r"(?:\^|\\sqrt|sqrt|√|\} ?\{) ?[{(]?\Z")
_AFTER_A_PART = re.compile(r" ?(?:\\pi|π|\\sqrt|√|\^(?!\{?\\circ))|[\xb2\xb3\xbc-\xbe]")


def number(completion: str, answer: Any) -> float:
    expected = [_reference_number(reference) for reference in references(answer)]
    given = final_number(after_thinking(completion))
    return float(given is not None and any(_agree(given, value) for value in expected))


def final_number(text: str) -> Fraction | None:
    """The last number in the last `####` line, `\\boxed{}` or `<answer>`, or failing those, in the text."""
    text = _marked_answer(text)[-_TAIL:].strip()
    if re.fullmatch(r"\D?\d{1,3}(?: \d{3})++(?:\.\d++)?\D*+", text):
        text = re.sub(r"(?<=\d) (?=\d)", ",", text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    last = deque(_NUMBER.finditer(text), maxlen=1)
    if not last or len(last[0][0]) > _MAX_DIGITS:
        return None
    start, end = last[0].span()
    # The 2 of \sqrt{2} or 2\pi is a part of an expression, which only the `math` grader can judge.
    if _BEFORE_A_PART.search(text[max(0, start - 8) : start]) or _AFTER_A_PART.match(text, end):
        return None
    return _value(last[0])


def _marked_answer(text: str) -> str:
    marked = {-1: text} | {match.start(): _without_remark(match[1]) for match in _HASHES.finditer(text)}
    if (start := text.rfind("\\boxed{")) >= 0:
        marked[start] = _up_to_closing_brace(text[start + len("\\boxed{") :])
    if (start := text.rfind("<answer>")) >= 0:
        marked[start] = text[start + len("<answer>") :].partition("</answer>")[0]
    return marked[max(marked)]


def _without_remark(line: str) -> str:
    """`18` of `9 * 2 = 18 eggs in 2 days`."""
    return re.split(r"(?<=\d)[%*.,]* (?:[A-Za-z]{2}|\()", line.rpartition("=")[2], maxsplit=1)[0]


def _up_to_closing_brace(text: str) -> str:
    """Nothing if it never closes: `\\boxed{12` may have been cut off on its way to 125."""
    depth = 1
    for brace in re.finditer("[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return text[: brace.start()]
    return ""


def _value(match: re.Match[str]) -> Fraction | None:
    value = Fraction(match["digits"].replace(",", "")) * Fraction(10) ** int(match["exponent"] or 0)
    divisor = Fraction((match["divisor"] or "1").replace(",", ""))
    if not divisor:
        return None
    value = value / divisor + int(match["whole"] or 0)
    return -value if match["minus"] else value


def _reference_number(reference: str) -> Fraction:
    if re.fullmatch(
        r"[^\d,]*+(?:[\d. \xa0]++,(?:\d{1,2}|\d{4,})|0,\d++|\d++(?:\.\d{3})++,\d++)\D*+", reference
    ):
        raise ValueError(
            f"The reference answer {reference!r} has a decimal comma or is a list. Write 12.5 for 12,5."
        )
    value = final_number(reference)
    if value is None:
        raise ValueError(
            f"The reference answer {reference[-80:]!r} does not end in a plain number. Try --reward math."
        )
    return value


def _agree(given: Fraction, expected: Fraction) -> bool:
    """Whole numbers must be equal. Others may differ by the rounding of a float."""
    if given.denominator == expected.denominator == 1:
        return given == expected
    return abs(given - expected) * 10**12 <= abs(expected)
