"""What the logged completions show: references that they agree against, and a reward for length alone."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import combinations

import numpy as np
import pyarrow as pa

from ...data.ids import IdIndex
from ...orchestrator.eval_statistics import confidence_interval
from ...orchestrator.rewards.final_answer import final_answer
from ...orchestrator.rewards.numbers import as_decimal, final_number
from ..logged import LoggedGroup, LoggedRollout
from .findings import Check, Finding

_LONGEST_ANSWER = 200
_FEWEST_VOTES = 4
_AGREEING_SHARE = 2 / 3
_FEWEST_GROUPS = 10
_LONGER_WINS_SHARE = 0.6
"""What the lower end of the 95% interval must exceed. Chance gives a half."""


class Tally:
    """One pass over the logs. It keeps only the answers that a group repeats, to save memory."""

    def __init__(self, ids: pa.Array, solved_at: float) -> None:
        self._index, self._solved_at = IdIndex(ids), solved_at
        self.groups = 0
        self._finished = np.zeros(len(ids), np.int32)
        self._votes: Counter[tuple[int, str]] = Counter()
        self._longer_won: list[bool] = []
        self._won_by_length: dict[int, tuple[float, Finding]] = {}

    def add(self, groups: Iterable[LoggedGroup]) -> None:
        for group in (each for each in groups if not each.help_tokens):
            try:
                row = self._index.row(group.problem_id)
            except (KeyError, UnicodeError):
                continue
            self.groups += 1
            # A reply that was cut off gives no answer, and it is right that it scores less.
            scored = [each for each in group.rollouts if each.reward is not None and not each.is_cut_off]
            self._finished[row] += len(scored)
            by_answer: defaultdict[tuple[str | None, bool], list[LoggedRollout]] = defaultdict(list)
            for each in scored:
                reads_numbers = not each.scores.keys().isdisjoint(("number", "math"))
                answer = _answer(each.last_turn.content, reads_numbers)
                by_answer[answer, (each.reward or 0.0) >= self._solved_at].append(each)
            for (answer, is_solved), alike in by_answer.items():
                if answer and not is_solved and (len(alike) > 1 or len(group.rollouts) <= 2):
                    self._votes[row, answer] += len(alike)
            self._weigh_length(row, by_answer)

    def references(self) -> Check:
        accused = [
            (votes / self._finished[row], votes, row, answer)
            for (row, answer), votes in self._votes.items()
            if votes >= max(_FEWEST_VOTES, _AGREEING_SHARE * self._finished[row] - 1e-9)
        ]
        findings = [
            Finding(
                row,
                f"{votes} of {self._finished[row]} rollouts answer {answer!r}, which is marked wrong.",
            )
            for _, votes, row, answer in sorted(accused, reverse=True)
        ]
        answer, count = max(
            Counter(each[-1] for each in accused).items(), key=lambda each: each[1], default=("", 0)
        )
        is_a_habit = count >= _FEWEST_GROUPS and count > len(accused) / 2
        return Check(
            findings,
            f"{count:,} of these answers are {answer!r}, so that may be a habit of the model." * is_a_habit,
        )

    def length(self) -> Check:
        wins, groups = sum(self._longer_won), len(self._longer_won)
        if not groups:
            return Check([])
        note = (
            f"Between rollouts that answer alike, the longer scored higher in {wins:,} of {groups:,} groups."
        )
        if groups < _FEWEST_GROUPS or confidence_interval(self._longer_won)[0] <= _LONGER_WINS_SHARE:
            return Check([], note)
        ranked = sorted(self._won_by_length.values(), key=lambda each: -each[0])
        return Check(
            [finding for _, finding in ranked], f"{note} The fault is the reward's, not the problems'."
        )

    def _weigh_length(self, row: int, by_answer: dict[tuple[str | None, bool], list[LoggedRollout]]) -> None:
        """Rollouts answer alike if they state the same answer, or state none and both fail or both pass."""
        classes: defaultdict[object, list[tuple[int, float]]] = defaultdict(list)
        for (answer, is_solved), alike in by_answer.items():
            classes[is_solved if answer is None else answer] += [
                (each.length, each.reward or 0.0) for each in alike
            ]
        pairs = [pair for each in classes.values() for pair in _unequal_pairs(each)]
        if not (lead := sum(1 if long[1] > short[1] else -1 for short, long in pairs)):
            return
        self._longer_won.append(lead > 0)
        short, long = max(pairs, key=lambda pair: pair[1][1] - pair[0][1])
        if lead > 0 and long[1] - short[1] > self._won_by_length.get(row, (0.0,))[0]:
            why = f"Length {short[0]:,} scored {short[1]:g}, and length {long[0]:,} scored {long[1]:g}."
            self._won_by_length[row] = long[1] - short[1], Finding(row, why)


def _unequal_pairs(
    rollouts: Sequence[tuple[int, float]],
) -> list[tuple[tuple[int, float], tuple[int, float]]]:
    """Of lengths and rewards, the shorter first."""
    return [(a, b) for a, b in combinations(sorted(set(rollouts)), 2) if a[0] != b[0] and a[1] != b[1]]


@lru_cache(maxsize=1024)
def _answer(content: str, reads_numbers: bool) -> str | None:
    """The final answer in a form that is the same however it is worded. None if the text states none."""
    if reads_numbers and (number := final_number(content)) is not None:
        return as_decimal(number)
    found = final_answer(content, may_be_words=True)
    text = " ".join(found.text.split()).removesuffix(".")
    is_an_answer = found.is_marked or len(text.split()) <= 8
    return text if is_an_answer and len(text) <= _LONGEST_ANSWER else None
