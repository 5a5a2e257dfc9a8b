"""Where a text gives its final answer. `number` calls this on the event loop, so it takes linear time."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_TAIL = 10_000
_LONGEST_STATEMENT = 1000

_BRACES = re.compile(r"(?P<box>\\(?:boxed|fbox) *\{)|\\.|(?P<open>\{)|(?P<close>\})")
_BETWEEN_BOXES = re.compile(r"[\s$\\()]*+(?:,|,? ?(?:\\text\{ ?)?(?:and|or))[\s$\\()}]*+(?:\w ?= ?)?")
# `#### 18` marks an answer; `#### Step 2` and `#### 1. Add` are Markdown headings.
_HASHES = re.compile(r"#### *+(?!\d++[.)] +\S)([^\w\n#]{0,6}\d.*+)")
_STATES_THE_ANSWER = re.compile(
    r"(?<!to find the )(?<!to get the )"
    r"(?:\banswer(?: to [\w ]{1,40}?)?[*_]{0,2} ?(?:[:=]|\bis\b:?)|\bfinal answer[*_]{0,2}(?= *\n)"
    r"|答案[是为:\uff1a]|####(?=.{1,1000}\Z))(?:\*\*(?=\s))?\s*+(?!\d++[.)] +[A-Z*].{0,200}\n\s*+\d++[.)] )",
    re.IGNORECASE,
)
_STATEMENT = re.compile(r"\$\$.+?\$\$|\\\[.+?\\\]|[^\n]*", re.DOTALL)
_SENTENCE_END = re.compile(r"(?<!\\right)\.\**(?: (?=[A-Z(*\d])|\Z)|。|,? (?:because|since|which)\b")
_CALCULATION = re.compile(r"\d ?(?:[-+*/x\xd7]|\\times|\\cdot|\\div) ?\$?[\d.,]++ ?= ?\$?\d")
_WORD = r"(?!(?:sin|cos|tan|cot|sec|csc|log|ln|exp|sqrt|pi)\b)[A-Za-z]{2,}+"
_OPENS_WITH_A_WORD = re.compile(rf"[*\s]*+(?:[A-Za-z] )?{_WORD}(?! ?[-+/^=(_]| ?\*[^*]|\d)")
_LATEX_TEXT = re.compile(
    r"\\(?:text[a-z]{0,2}|math[a-z]{2}|mbox|begin|end|operatorname) ?\{[^{}]*+\}|\\[A-Za-z]++"
)
_WORDS = re.compile(rf"\b{_WORD}\b")


@dataclass(frozen=True, slots=True)
class FinalAnswer:
    text: str
    is_marked: bool
    """If not, `text` is the end of the whole text, and the answer is the last value in it."""


def final_answer(text: str, *, may_be_words: bool = False) -> FinalAnswer:
    """The last `\\boxed{}`, `<answer>` or `#### 18`, or failing those, the last "Answer: 18".

    "The answer is correct" states no answer, unless the answer `may_be_words`.
    """
    marked = {match.start(): _first_sentence(match[1][:_TAIL]) for match in _HASHES.finditer(text)}
    marked |= _last_boxes(text)
    if (start := text.rfind("<answer>")) >= 0:
        inside = text[start + len("<answer>") :].partition("</answer>")[0][-_TAIL:].strip()
        marked[start] = next(_statements(inside, may_be_words), inside)
    if marked:
        return FinalAnswer(marked[max(marked)][-_TAIL:].strip(), True)
    tail = text[-_TAIL:].strip()
    stated = next(_statements(tail, may_be_words), None)
    return FinalAnswer(tail, False) if stated is None else FinalAnswer(stated, True)


def opens_with_a_word(text: str) -> bool:
    return bool(_OPENS_WITH_A_WORD.match(text))


def count_words(text: str) -> int:
    """Apart from LaTeX's commands and the text that they hold."""
    return len(_WORDS.findall(_LATEX_TEXT.sub(" ", text)))


def is_unmarked_prose(text: str) -> bool:
    """Whether it is a sentence or more, in which only a guess can find the answer."""
    found = final_answer(text)
    return not found.is_marked and count_words(found.text) >= 5


def _last_boxes(text: str) -> dict[int, str]:
    """The last box by its place. Boxes that only a comma, "and" or "or" parts are one list."""
    opened: list[re.Match[str]] = []
    boxes: list[tuple[re.Match[str], int]] = []
    for token in _BRACES.finditer(text):
        if token["box"] or (token["open"] and opened):
            opened.append(token)
        elif token["close"] and opened:
            opening = opened.pop()
            if opening["box"] and (not boxes or boxes[-1][0].start() < opening.start()):
                boxes.append((opening, token.start()))
    unclosed = [token.start() for token in opened if token["box"]]
    if unclosed and (not boxes or unclosed[-1] > boxes[-1][0].start()):
        return {unclosed[-1]: ""}  # `\boxed{12` may have been cut off on its way to 125.
    first = len(boxes) - 1
    while first > 0 and _BETWEEN_BOXES.fullmatch(text, boxes[first - 1][1] + 1, boxes[first][0].start()):
        first -= 1
    items = dict.fromkeys(text[opening.end() : end].strip() for opening, end in boxes[first:])
    return {boxes[-1][0].start(): ", ".join(items)} if boxes else {}


def _statements(text: str, may_be_words: bool) -> Iterator[str]:
    """What follows each "Answer:" or "the answer is", from the last to the first."""
    for opening in reversed(list(_STATES_THE_ANSWER.finditer(text))):
        line = _STATEMENT.match(text, opening.end(), opening.end() + _LONGEST_STATEMENT)
        stated = _first_sentence(line[0] if line else "").strip()
        if line and _CALCULATION.search(stated) and "=" in text[line.end() :]:
            continue  # This "Answer:" opens the working.
        if re.search(r"\w", stated) and (may_be_words or not opens_with_a_word(stated)):
            yield stated


def _first_sentence(line: str) -> str:
    """Or as many as continue a calculation: `16 - 7 = 9 eggs. 9 * 2 = 18`."""
    start = 0
    for end in _SENTENCE_END.finditer(line):
        if not (re.search(r"\d ?=", line[start : end.start()]) and line.rfind("=") > end.start()):
            return line[: end.start()]
        start = end.end()
    return line
