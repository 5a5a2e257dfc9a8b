"""Trying a reward, without a model, on answers whose worth is known."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from ...core.records import Problem, Score
from ..rewards.answers import references
from ..rewards.numbers import final_number
from .base import Episode
from .qa import QAEnvironment

_AT_ONCE = 32
_ALWAYS_WRONG = "I am not sure. Perhaps it is -987654."


@dataclass(frozen=True, slots=True)
class Trial:
    """What the `reference`, an `empty` and a `wrong` answer to one problem got: a reward, or an error."""

    problem: Problem
    wrong_answer: str
    rewards: dict[str, float]
    errors: dict[str, str]

    @property
    def is_doubtful(self) -> bool:
        others = [reward for kind, reward in self.rewards.items() if kind != "reference"]
        return "reference" in self.rewards and any(other >= self.rewards["reference"] for other in others)


async def try_reward(environment: QAEnvironment, problems: Sequence[Problem]) -> list[Trial]:
    slots = asyncio.Semaphore(_AT_ONCE)

    async def try_one(index: int) -> Trial:
        async with slots:
            return await _try(environment, problems[index], _wrong_answer(problems, index))

    return await asyncio.gather(*map(try_one, range(len(problems))))


async def _try(environment: QAEnvironment, problem: Problem, wrong_answer: str) -> Trial:
    completions = {} if problem.answer is None else {"reference": references(problem.answer)[0]}
    completions |= {"empty": "", "wrong": wrong_answer}
    episodes = [
        Episode(
            problem, [*environment.messages(problem), {"role": "assistant", "content": text}], completion=text
        )
        for text in completions.values()
    ]
    verdicts = dict(zip(completions, await environment.score_group(episodes), strict=True))
    rewards = {kind: verdict.reward for kind, verdict in verdicts.items() if isinstance(verdict, Score)}
    errors = {kind: str(verdict) for kind, verdict in verdicts.items() if kind not in rewards}
    return Trial(problem, wrong_answer, rewards, errors)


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
