"""Trying a reward, without a model, on replies whose worth is known."""

import asyncio
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal

from ...core.records import Problem, Score
from ..rewards.answers import references
from ..rewards.final_answer import count_words, final_answer, is_unmarked_prose
from ..rewards.numbers import final_number
from .base import Episode
from .qa import QAEnvironment

_AT_ONCE = 32
_ALWAYS_WRONG = "I am not sure. Perhaps it is -987654."
_TOO_MANY_WORDS_TO_MATCH = 20

FORMS = {
    "boxed": "That takes 2 steps, and gives $\\boxed{X}$.",
    "tagged": "<think>That takes 2 steps.</think>\n<answer>X</answer>",
    "hashes": "That takes 2 steps.\n#### X",
    "labelled": "That takes 2 steps.\nAnswer: X",
    "sentence": "After 2 steps, the answer is X.",
    "bare": "X",
}
"""How models write the final answer X."""
NEAR_MISSES = ("changed", "longer", "negated", "plus", "hedged")

Doubt = Literal["unmatchable", "no_better", "too_lax", "too_strict"]


@dataclass(slots=True)
class Trial:
    """What each kind of reply to one problem got: a reward, or an error.

    The kinds are `reference`, `empty`, `wrong`, and those of `FORMS` and `NEAR_MISSES`.
    """

    problem: Problem
    replies: dict[str, str] = field(default_factory=dict)
    rewards: dict[str, float] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    doubts: dict[Doubt, list[str]] = field(default_factory=dict)
    """Each with the kinds of reply that show it."""

    def rewards_of(self, kinds: Collection[str]) -> dict[str, float]:
        return {kind: self.rewards[kind] for kind in kinds if kind in self.rewards}


@dataclass(frozen=True)
class RewardTester:
    environment: QAEnvironment
    reward_types: Collection[str]
    encode: Callable[[str], Sequence[int]] = lambda _: ()

    async def try_all(self, problems: Sequence[Problem]) -> list[Trial]:
        slots = asyncio.Semaphore(_AT_ONCE)

        async def try_one(index: int) -> Trial:
            async with slots:
                return await self._try(problems[index], _wrong_answer(problems, index))

        return await asyncio.gather(*map(try_one, range(len(problems))))

    async def _try(self, problem: Problem, wrong: str) -> Trial:
        """First the right replies, and then the wrong ones, in the form that the reward liked best."""
        trial, accepted = Trial(problem), self._accepted(problem)
        # A reference program has no final answer to write in other forms.
        is_code = "code" in self.reward_types
        answers = [] if is_code else [answer for answer in map(_short_answer, accepted) if answer]
        if accepted:
            has_forms = bool(answers) and not accepted[0].startswith(('{"', '["', "[{", "[["))
            forms = {kind: _written(kind, answers[0]) for kind in FORMS if has_forms}
            await self._grade(trial, {"reference": accepted[0], **forms})
        misses: dict[str, str] = {}
        if scored := trial.rewards_of(FORMS):
            best = max(scored, key=scored.__getitem__)
            misses = {
                kind: _written(best, miss) for kind, miss in _near_misses(answers[0]) if miss not in answers
            }
            if scored[best] > trial.rewards.get("reference", scored[best]):
                wrong = _written(best, _short_answer(wrong) or wrong)
        await self._grade(trial, {"empty": "", "wrong": wrong, **misses})
        trial.doubts = dict(_doubts(trial))
        if accepted and not (answers or is_code) and self._needs_a_short_answer(problem, accepted[0]):
            trial.doubts["unmatchable"] = ["reference"]
        return trial

    async def _grade(self, trial: Trial, replies: Mapping[str, str]) -> None:
        opening = self.environment.messages(trial.problem)
        episodes = [
            Episode(
                trial.problem,
                [*opening, {"role": "assistant", "content": text}],
                completion=text,
                completion_ids=tuple(self.encode(text)),
            )
            for text in replies.values()
        ]
        trial.replies |= replies
        for kind, verdict in zip(replies, await self.environment.score_group(episodes), strict=True):
            if isinstance(verdict, Score):
                trial.rewards[kind] = verdict.reward
            else:
                trial.errors[kind] = str(verdict)

    def _accepted(self, problem: Problem) -> list[str]:
        if "number" in self.reward_types and isinstance(problem.answer, list):
            return [text for each in problem.answer for text in references(each)]
        return [] if problem.answer is None else references(problem.answer)

    def _needs_a_short_answer(self, problem: Problem, prose: str) -> bool:
        """Prose will do for a judge, for partial credit, and if it is made of the prompt's words."""
        if "judge" in self.reward_types or set(self.reward_types) == {"similarity"}:
            return False
        if set(re.findall(r"\w+", prose.lower())) <= set(re.findall(r"\w+", str(problem.prompt).lower())):
            return False
        is_too_long = "exact" in self.reward_types and count_words(prose) >= _TOO_MANY_WORDS_TO_MATCH
        return is_too_long or bool(re.search(r"[\d$\\]", prose))


def _short_answer(reference: str) -> str | None:
    return None if is_unmarked_prose(reference) else final_answer(reference).text


def _written(form: str, answer: str) -> str:
    return FORMS[form].replace("X", answer)


def _near_misses(answer: str) -> Iterator[tuple[str, str]]:
    # Among the first significant digits, since a later one may be lost in rounding.
    if digits := re.search(r"[1-9](?:[.,]?\d){0,4}|0", answer):
        place = digits.end() - 1
        changed = f"{answer[:place]}{int(answer[place]) % 9 + 1}{answer[place + 1 :]}"
        if re.fullmatch(r"-?[1-9]\d*", answer):
            yield "longer", f"{answer}7"
        if digits[0] != "0" and re.match(r"-?(?:\d|\\d?frac|\\sqrt)", answer):
            yield "negated", answer[1:] if answer[0] == "-" else f"-{answer}"
        yield "plus", f"{answer} + {changed}" if re.fullmatch(r"[\d.,]+", answer) else f"17 + {answer}"
    elif letter := re.search(r"(?<![\\A-Za-z])[A-Za-z]", answer):
        other = "C" if letter[0] in "Bb" else "B"
        changed = (
            answer[: letter.start()]
            + (other if letter[0].isupper() else other.lower())
            + answer[letter.end() :]
        )
    else:
        return
    yield "changed", changed
    yield "hedged", f"{changed} or {answer}"


def _doubts(trial: Trial) -> Iterator[tuple[Doubt, list[str]]]:
    right, wrong = trial.rewards_of(["reference", *FORMS]), trial.rewards_of(["empty", "wrong"])
    if not right or not wrong:
        return
    if max(right.values()) <= max(wrong.values()):
        yield "no_better", [max(wrong, key=wrong.__getitem__)]
        return
    forms = trial.rewards_of(FORMS)
    # Partial credit between the empty and the wrong answer is no rejection.
    rejected = [kind for kind in forms if forms[kind] in wrong.values() or forms[kind] < min(wrong.values())]
    if rejected:
        yield "unmatchable" if len(rejected) == len(forms) else "too_strict", rejected
    misses = trial.rewards_of(NEAR_MISSES)
    if len(rejected) < len(forms) and (
        lax := [kind for kind in misses if misses[kind] >= max(forms.values())]
    ):
        yield "too_lax", lax


def _wrong_answer(problems: Sequence[Problem], index: int) -> str:
    """The next problem's reference that differs from this one's: it has the right form and is still wrong."""
    if problems[index].answer is not None:
        right = references(problems[index].answer)
        # Two worked solutions can differ in every word and still end in the same number.
        numbers = set(map(final_number, right)) - {None}
        for other in chain(range(index + 1, len(problems)), range(index)):
            answer = problems[other].answer
            text = right[0] if answer is None else references(answer)[0]
            if text not in right and final_number(text) not in numbers:
                return text
    return _ALWAYS_WRONG
