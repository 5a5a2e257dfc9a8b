"""Several graders, each with a weight, as one reward."""

import asyncio
import logging
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ...core.errors import UserError, suggest
from ...core.plugins import split_spec
from ...core.records import Score
from .answers import exact, expected_expressions
from .config import CodeReward, FunctionReward, PlainReward, RegexReward, RewardConfig
from .functions import Attempt, GraderError, checked_score, read_scores, reason_in, summed_notice
from .numbers import as_decimal, expected_numbers, final_number, number
from .pool import WorkerPool

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Graded:
    """One grader's word on one attempt. Empty if a batched function says that it does not apply."""

    scores: dict[str, float] = field(default_factory=dict)
    reason: str = ""


Outcome = _Graded | GraderError

_LINEAR_TIME = {"exact": exact, "number": number}
_REFERENCE_READERS: dict[str, Callable[[Any], object]] = {
    "number": expected_numbers,
    "math": expected_expressions,
}
_IF_TRLS = " If it was written for TRL, add completions to its parameters."


class _InlineGrader:
    """One of ours that takes microseconds whatever the completion, and so needs no process."""

    batched = False

    def __init__(self, name: str, config: RewardConfig) -> None:
        self.name, self.weight, self.needs_answer = name, config.weight, True
        self._function = _LINEAR_TIME[config.type]

    async def grade(self, attempts: Sequence[Attempt]) -> list[Outcome]:
        return [self._grade_one(attempt) for attempt in attempts]

    def _grade_one(self, attempt: Attempt) -> Outcome:
        reply = attempt.without_reasoning().completion
        try:
            score = self._function(reply, attempt.answer)
        except ValueError as error:
            return GraderError(str(error))
        return _Graded({self.name: score}, "" if score else self._why_not(reply, attempt))

    def _why_not(self, reply: str, attempt: Attempt) -> str:
        if attempt.reasoning and not reply:
            return "No answer follows the reasoning."
        if self._function is not number:
            return ""
        given = final_number(reply)
        return "No final number was found." if given is None else f"The final number is {as_decimal(given)}."


class _WorkerGrader:
    def __init__(self, name: str, config: RewardConfig, pool: WorkerPool) -> None:
        self.name, self.weight, self.pool = name, config.weight, pool
        self.batched = pool.signature.batched
        self.needs_answer = isinstance(config, PlainReward) or (
            isinstance(config, RegexReward) and re.compile(config.pattern).groups > 0
        )
        self._skips_reasoning = not isinstance(config, FunctionReward | RegexReward)
        self._is_code = isinstance(config, CodeReward)
        self._notices: set[str] = set()

    async def grade(self, attempts: Sequence[Attempt]) -> list[Outcome]:
        if self.pool.signature.reads_ids and any(
            each.completion and not each.completion_ids for each in attempts
        ):
            self._notice(
                "ids",
                f"The reward {self.name} reads completion_ids, which are empty here, so its scores are not "
                "those of a run. A chat endpoint gives no ids, and rl problems needs --model-name for them.",
            )
        if self._skips_reasoning:
            attempts = [attempt.without_reasoning() for attempt in attempts]
        if self._is_code:  # The column may be the start of the program, and a template adds words to it.
            attempts = [replace(each, prompt=each.columns.get("prompt", "")) for each in attempts]
        calls = [attempts] if self.batched else [[attempt] for attempt in attempts]
        return [outcome for outcomes in await asyncio.gather(*map(self._call, calls)) for outcome in outcomes]

    async def _call(self, attempts: Sequence[Attempt]) -> list[Outcome]:
        try:
            result = await self.pool.call(self.pool.signature.arguments(attempts))
        except GraderError as error:
            return [self._with_hint(error)] * len(attempts)
        if not self.batched:
            return [self._read(result)]
        if not isinstance(result, list) or len(result) != len(attempts):
            message = f"The reward {self.name} must return a list of {len(attempts)}, not {result!r:.80}."
            return [GraderError(message)] * len(attempts)
        return [_Graded() if each is None else self._read(each) for each in result]

    def _read(self, result: object) -> Outcome:
        is_verls = self.pool.signature.is_verls and isinstance(result, dict) and "score" in result
        total_key = "score" if is_verls else "reward"
        try:
            scores = read_scores(result, self.name, total_key)
        except GraderError as error:
            return self._with_hint(error)
        if isinstance(result, dict) and len(result) > 1 and total_key not in result:
            self._notice("sum", summed_notice(f"The reward {self.name}", result))
        return _Graded(scores, reason_in(result))

    def _with_hint(self, error: GraderError) -> GraderError:
        signature = self.pool.signature
        may_be_trls = signature.takes_any and not signature.batched and not signature.is_verls
        if may_be_trls and "completion" not in signature.names and type(error) is GraderError:
            return GraderError(f"{error}{_IF_TRLS}")
        return error

    def _notice(self, kind: str, text: str) -> None:
        if kind not in self._notices:
            self._notices.add(kind)
            logger.warning("%s", text)


class Rubric:
    """The reward is the weighted sum of the graders' scores. If one of them fails, there is no reward."""

    def __init__(self, rewards: Sequence[RewardConfig], *, workers: int, timeout: float) -> None:
        self._graders: list[_InlineGrader | _WorkerGrader] = []
        self._pools: dict[str, WorkerPool] = {}
        self._reference_readers = {
            each.type: _REFERENCE_READERS[each.type] for each in rewards if each.type in _REFERENCE_READERS
        }
        self.needs_tests = any(isinstance(each, CodeReward) for each in rewards)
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

    @property
    def answer_check(self) -> Callable[[Any], None] | None:
        """Raises `ValueError` for a reference that a grader would misread, if any grader could."""
        return self._check_answer if self._reference_readers else None

    def check_arguments(self, columns: Collection[str]) -> None:
        """Refuse a function that needs a keyword which neither we nor the dataset can give."""
        for name, pool in self._pools.items():
            offered = pool.signature.keywords(columns)
            for wanted in pool.signature.required:
                if wanted not in offered:
                    raise UserError(
                        f"The reward {name} takes {wanted!r}, but can only be given "
                        f"{', '.join(offered)}.{suggest(wanted, offered)}"
                        + _IF_TRLS
                        * (wanted in ("prompts", "trainer_state"))
                    )

    async def score(self, attempts: Sequence[Attempt]) -> list[Score | GraderError]:
        by_grader = await asyncio.gather(*(grader.grade(attempts) for grader in self._graders))
        return [self._combine(outcomes) for outcomes in zip(*by_grader, strict=True)]

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()

    def _check_answer(self, answer: Any) -> None:
        if type(answer) is int or (isinstance(answer, str) and answer.isdecimal() and len(answer) < 100):
            return  # Most rows of a large file end here.
        for name, read in self._reference_readers.items():
            try:
                read(answer)
            except ValueError as error:
                raise ValueError(
                    f"the reward {name} cannot grade it. {str(error).removesuffix('.')}"
                ) from None

    def _combine(self, outcomes: Sequence[Outcome]) -> Score | GraderError:
        parts: dict[str, float] = {}
        reasons = []
        for grader, outcome in zip(self._graders, outcomes, strict=True):
            if isinstance(outcome, GraderError):
                return outcome
            parts |= outcome.scores
            if outcome.reason:
                reasons.append(f"{grader.name}: {outcome.reason}" if len(outcomes) > 1 else outcome.reason)
        terms = {
            grader.name: grader.weight * parts[grader.name]
            for grader in self._graders
            if grader.weight and grader.name in parts
        }
        if not terms:
            return GraderError("Every reward that has a weight returned None.")
        try:
            weighted = [checked_score(term, f"{name}, times its weight,") for name, term in terms.items()]
            return Score(checked_score(math.fsum(weighted), " + ".join(terms)), parts, "\n".join(reasons))
        except GraderError as error:
            return error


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
