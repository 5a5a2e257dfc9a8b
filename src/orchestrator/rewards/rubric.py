"""Several graders, each with a weight, as one reward."""

import asyncio
import math
import re
from collections.abc import Collection, Iterator, Sequence

from ...core.errors import UserError, suggest
from ...core.plugins import split_spec
from ...core.records import Score
from .answers import exact
from .config import FunctionReward, PlainReward, RegexReward, RewardConfig
from .functions import BATCH_KEYWORDS, KEYWORDS, Attempt, GraderError, read_scores
from .numbers import number
from .pool import WorkerPool

Outcome = dict[str, float] | GraderError
"""One grader's scores of one attempt. Empty if a batched function says that it does not apply."""

_LINEAR_TIME = {"exact": exact, "number": number}


class _InlineGrader:
    """One of ours that takes microseconds whatever the completion, and so needs no process."""

    batched = False

    def __init__(self, name: str, config: RewardConfig) -> None:
        self.name, self.weight, self.needs_answer = name, config.weight, True
        self._function = _LINEAR_TIME[config.type]

    async def grade(self, attempts: Sequence[Attempt]) -> list[Outcome]:
        return [self._grade_one(attempt) for attempt in attempts]

    def _grade_one(self, attempt: Attempt) -> Outcome:
        try:
            return {self.name: self._function(attempt.completion, attempt.answer)}
        except ValueError as error:
            return GraderError(str(error))


class _WorkerGrader:
    def __init__(self, name: str, config: RewardConfig, pool: WorkerPool) -> None:
        self.name, self.weight, self.pool = name, config.weight, pool
        self.batched = pool.signature.batched
        self.needs_answer = isinstance(config, PlainReward) or (
            isinstance(config, RegexReward) and re.compile(config.pattern).groups > 0
        )

    async def grade(self, attempts: Sequence[Attempt]) -> list[Outcome]:
        calls = [attempts] if self.batched else [[attempt] for attempt in attempts]
        return [outcome for outcomes in await asyncio.gather(*map(self._call, calls)) for outcome in outcomes]

    async def _call(self, attempts: Sequence[Attempt]) -> list[Outcome]:
        try:
            result = await self.pool.call(self.pool.signature.arguments(attempts))
        except GraderError as error:
            return [error] * len(attempts)
        if not self.batched:
            return [self._read(result)]
        if not isinstance(result, list) or len(result) != len(attempts):
            message = f"The reward {self.name} must return a list of {len(attempts)}, not {result!r:.80}."
            return [GraderError(message)] * len(attempts)
        return [{} if each is None else self._read(each) for each in result]

    def _read(self, result: object) -> Outcome:
        try:
            return read_scores(result, self.name)
        except GraderError as error:
            return error


class Rubric:
    """The reward is the weighted sum of the graders' scores. If one of them fails, there is no reward."""

    def __init__(self, rewards: Sequence[RewardConfig], *, workers: int, timeout: float) -> None:
        self._graders: list[_InlineGrader | _WorkerGrader] = []
        self._pools: dict[str, WorkerPool] = {}
        try:
            for name, config in zip(_names(rewards), rewards, strict=True):
                if config.type in _LINEAR_TIME:
                    self._graders.append(_InlineGrader(name, config))
                else:
                    self._pools[name] = WorkerPool(
                        name, config.model_dump(), workers=workers, timeout=timeout
                    )
                    self._graders.append(_WorkerGrader(name, config, self._pools[name]))
        except BaseException:
            self.close()
            raise

    @property
    def batched(self) -> bool:
        """Whether a grader wants to see a problem's attempts together."""
        return any(grader.batched for grader in self._graders)

    @property
    def answer_needed_by(self) -> str | None:
        return next((f"the reward {grader.name}" for grader in self._graders if grader.needs_answer), None)

    def check_arguments(self, columns: Collection[str]) -> None:
        """Refuse a function that needs a keyword which neither we nor the dataset can give."""
        for name, pool in self._pools.items():
            offered = dict.fromkeys([*(BATCH_KEYWORDS if pool.signature.batched else KEYWORDS), *columns])
            for wanted in pool.signature.required:
                if wanted not in offered:
                    raise UserError(
                        f"The reward {name} takes {wanted!r}, but can only be given "
                        f"{', '.join(offered)}.{suggest(wanted, offered)}"
                    )

    async def score(self, attempts: Sequence[Attempt]) -> list[Score | GraderError]:
        by_grader = await asyncio.gather(*(grader.grade(attempts) for grader in self._graders))
        return [self._combine(outcomes) for outcomes in zip(*by_grader, strict=True)]

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()

    def _combine(self, outcomes: Sequence[Outcome]) -> Score | GraderError:
        parts: dict[str, float] = {}
        for outcome in outcomes:
            if isinstance(outcome, GraderError):
                return outcome
            parts |= outcome
        terms = [
            grader.weight * parts[grader.name]
            for grader in self._graders
            if grader.weight and grader.name in parts
        ]
        if not terms:
            return GraderError("Every reward that has a weight returned None.")
        return Score(math.fsum(terms), parts)


def _names(rewards: Sequence[RewardConfig]) -> Iterator[str]:
    taken: set[str] = set()
    for config in rewards:
        name = stem = config.name or (
            (split_spec(config.function)[1] or config.function)
            if isinstance(config, FunctionReward)
            else config.type
        )
        repeat = 1
        while name in taken:
            repeat += 1
            name = f"{stem}_{repeat}"
        taken.add(name)
        yield name
