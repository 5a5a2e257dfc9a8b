"""The `number` grader. It runs on the event loop, so every pattern here takes linear time."""

import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

from .answers import after_thinking, references
from .final_answer import count_words, final_answer, opens_with_a_word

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
        (r"(?<=[A-Za-z])(?<!\d[A-Z])\}?\^\{?-?\d(?!\d)\}?", ""),
        (r"(?<=[\w)])\*\*(?=\d)", "^"),
        (r"\\(?:text[a-z]{0,2}|math[a-z]{2}|mbox|displaystyle|left|right|q?quad)\b|\\[][(),;! ]|\*\*", " "),
        (r"\\approx|≈", "="),
    )
]
_DIGITS = r"(?:\d{1,3}(?:,\d\d){0,9}(?:,\d{3}(?!\d))++|\d++)(?:\.\d++)?|(?<![\w.])\.\d++"
_NUMBER = re.compile(
    rf"(?P<minus>(?<![A-Za-z\d)])-)?(?<![A-Za-z\d])(?:(?P<whole>\d++) {{1,2}}(?=\d++/\d))?"
    rf"(?P<digits>{_DIGITS})(?:[eE](?P<exponent>[-+]?\d{{1,3}})(?!\d))?(?: ?/ ?(?P<divisor>{_DIGITS}))?"
)
_BEFORE_A_PART = re.compile(r"(?:\^|\\sqrt|sqrt|√|\} ?\{) ?[{(]?\Z")
_AFTER_A_PART = re.compile(r" ?(?:\\pi|π|\\sqrt|√|\^(?!\{?\\circ))|[\xb2\xb3\xbc-\xbe]")
# In a marked answer, what shows that its number is one term of a formula: x + 1, \log 2, 3i, 2 - y.
_BEFORE_A_TERM = re.compile(
    r"(?:(?:\b[A-Za-z]|\\[a-z]++|[)}\]π]) ?[-+*/_]|\d_|(?<!-)[<>≤≥≠±]=?|\\[a-z]++|\b(?:log|ln|sin|cos|tan))"
    r" *[{(]? *\Z"
)
_AFTER_A_TERM = re.compile(
    r"[abdefjkopqruvw]\b|[a-z]{1,2} ?\+|\(| ?\\(?!circ|degree|mu\b|Omega)[a-z]"
    r"| ?(?:[inxyz]\b|pi\b|sqrt|[<>≤≥±_]|[-+*] ?(?:[A-Za-z]\b(?! [a-z]{2})|[\\(π√]|sqrt)"
    r"|/ ?[xyzn\\(π√]\b|, ?-?[\\∞])"
)
_EQUATION = re.compile(r"(?:[-+] ?\d*+[a-z]\b|(?<![A-Za-z])[a-z](?:\^\S)? ?[-+])[^=\n]{0,80}+=[^=]*+\Z")
# What stands between a number and the one before it.
_REMARK = re.compile(r"[%\s]*+(?:[A-Za-z]++ ){1,3}(?:in|per|for|after|over|every) (?:[a-z]++ )?")
_RESULT = re.compile(r"(?:[^\w,;=]|[A-Za-z]{2,}+)*+=[^\w=]*+")
_JOINS = re.compile(r"\\[a-z]++|\b(?:[A-Za-z]|and|or|to|by|in|out of|plus|minus|times|sqrt)\b")
_DECIMAL_COMMA = re.compile(r"[^\d,]*+(?:[\d. \xa0]++,(?:\d{1,2}|\d{4,})|0,\d++|\d++(?:\.\d{3})++,\d++)\D*+")


def number(completion: str, answer: Any) -> float:
    expected = expected_numbers(answer)
    given = final_number(after_thinking(completion))
    return float(given is not None and any(_agree(given, value) for value in expected))


def expected_numbers(answer: Any) -> list[Fraction]:
    """Raises `ValueError` for a reference that is not one plain number."""
    offered = answer if isinstance(answer, list) and answer else [answer]
    return [_reference_number(reference) for each in offered for reference in references(each)]


def final_number(text: str) -> Fraction | None:
    """The one number of the marked answer, or if none is marked, the last number of the text."""
    found = final_answer(text)
    return _read(found.text, is_marked=found.is_marked, must_stand_alone=found.is_marked)


def as_decimal(value: Fraction) -> str:
    """To 28 digits. A float cannot hold every number that a model writes."""
    return str(Decimal(value.numerator) / value.denominator)


def _reference_number(reference: str) -> Fraction:
    found = final_answer(reference)
    if _DECIMAL_COMMA.fullmatch(found.text) and not re.search(r"[(\[{]", found.text):
        raise ValueError(
            f"The reference answer {found.text!r} has a decimal comma or is a list. Write 12.5 for 12,5, "
            "and grade a list with --reward math."
        )
    value = _read(found.text, is_marked=found.is_marked, must_stand_alone=True)
    is_an_equation = not count_words(found.text) and _EQUATION.search(found.text)
    if value is None or is_an_equation or re.fullmatch(r"\d++!", found.text):
        raise ValueError(
            f"The reference answer {reference[-80:]!r} is not one plain number. For a pair, a ratio or a "
            "formula, use --reward math. End a worked solution with a line such as #### 18."
        )
    return value


def _read(text: str, *, is_marked: bool, must_stand_alone: bool) -> Fraction | None:
    if re.fullmatch(r"\D{0,3}\d{1,3}(?: \d{3})++(?:\.\d++)?\D*+", text):
        text = re.sub(r"(?<=\d) (?=\d)", ",", text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    if is_marked and not opens_with_a_word(text):
        text = _without_remark(text)
    numbers = list(_NUMBER.finditer(text))
    if not numbers or len((last := numbers[-1])[0]) > _MAX_DIGITS:
        return None
    before, end = text[max(0, last.start() - 16) : last.start()], last.end()
    # The 2 of \sqrt{2} or 2\pi is a part of an expression, which only the `math` grader can judge.
    if _BEFORE_A_PART.search(before) or _AFTER_A_PART.match(text, end):
        return None
    if must_stand_alone and (
        _BEFORE_A_TERM.search(before)
        or _AFTER_A_TERM.match(text, end)
        or (len(numbers) > 1 and _joins(text[numbers[-2].end() : last.start()]))
    ):
        return None
    return _value(last)


def _without_remark(text: str) -> str:
    """`18 eggs` of `18 eggs in 2 days` and of `18 eggs (9 * 2)`."""
    text = re.sub(r"(?<=[\w%]) \((?:[^()A-Za-z]|[A-Za-z]{2,}+)*+\)\W*+\Z", "", text)
    match list(_NUMBER.finditer(text)):
        case [*_, previous, last] if _REMARK.fullmatch(text, previous.end(), last.start()):
            return text[: last.start()]
    return text


def _joins(gap: str) -> bool:
    """Whether it makes one thing of two numbers: `4, 5`, `2:5`, `1 + 2`, `5 kg or 6`, `3 hours 20`."""
    if _RESULT.fullmatch(gap):
        return False
    words = re.findall(r"[^\W\d]++", _JOINS.sub(" ", gap))
    is_a_unit = len(words) == 1 and re.fullmatch(r"[\s{]*+[a-z]++[\s},]*+(?:(?:and|or) )?", gap)
    return not words or bool(is_a_unit and words[0] not in ("is", "are", "was", "makes", "gives", "equals"))


def _value(match: re.Match[str]) -> Fraction | None:
    value = Fraction(match["digits"].replace(",", "")) * Fraction(10) ** int(match["exponent"] or 0)
    divisor = Fraction((match["divisor"] or "1").replace(",", ""))
    if not divisor:
        return None
    value = value / divisor + int(match["whole"] or 0)
    return -value if match["minus"] else value


def _agree(given: Fraction, expected: Fraction) -> bool:
    """Whole numbers must be equal. Others may differ by the rounding of a float."""
    if given.denominator == expected.denominator == 1:
        return given == expected
    return abs(given - expected) * 10**12 <= abs(expected)
