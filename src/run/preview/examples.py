"""The first tokens that a run would see, and which of them it would train."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.errors import RunError
from ...core.records import Completion, Origin, RolloutRequest, Trace
from ...data.problems import Catalog
from ...model.tokenizer import ChatTokenizer
from ...orchestrator.batches.offline import OfflineSource
from ...orchestrator.batches.pairs import SIDES
from ...orchestrator.environments.task import Task
from ...orchestrator.rollouts.dialogue import with_context
from ...orchestrator.rollouts.sampler import RolloutSampler
from ..config import RunConfig

_PROBLEMS_TRIED = 8


@dataclass(frozen=True)
class Span:
    text: str
    token_ids: tuple[int, ...]
    trained: bool


@dataclass(frozen=True)
class Example:
    problem_id: str
    environment: str | None
    spans: list[Span]
    """Of a rollout, only the prompt: the rest is for the model to write."""
    side: str | None = None
    """In a pair, `chosen` or `rejected`."""


class _Asked(RunError):
    """A sampler lets this kind of error pass, so the episode ends with no tool run and nothing graded."""

    def __init__(self, prompt_ids: Sequence[int]) -> None:
        self.prompt_ids = prompt_ids


class _Listener:
    async def complete(self, prompt_ids: Sequence[int], **settings: Any) -> Completion:
        raise _Asked(prompt_ids)


async def first_prompts(
    config: RunConfig, task: Task, tokenizer: ChatTokenizer, seq_len: int
) -> list[Example]:
    """One for each environment, as the run's sampler would send it."""
    catalog, timeout = Catalog(task.train), config.orchestrator.environment_timeout
    sampler = RolloutSampler(task, _Listener(), tokenizer, seq_len=seq_len, timeout=timeout)
    examples = []
    for environment in range(len(catalog.environments)):
        rows = np.flatnonzero(catalog.environment_of == environment)
        for row in rows[:: -(-len(rows) // _PROBLEMS_TRIED)]:
            problem = catalog.problem(int(row))
            try:
                # If this returns, the problem has failed before its first turn, and the sampler has said why.
                await sampler.sample_group([RolloutRequest(problem, is_training=True)], Origin())
            except _Asked as asked:
                trace = with_context(Trace((), (), ()), asked.prompt_ids)
                examples.append(Example(problem.id, problem.environment, _spans(trace, tokenizer)))
                break
    return examples


async def first_examples(source: OfflineSource, tokenizer: ChatTokenizer, step: int) -> list[Example]:
    """The first example or pair of the next batch."""
    await source.sample_batch(step + 1, Origin())
    entries = source.take().entries
    rollouts = [entry.rollout for entry in entries if entry.draw == entries[0].draw]
    return [
        Example(rollout.problem_id, rollout.environment, _spans(trace, tokenizer), side)
        for rollout, side in zip(rollouts, SIDES if rollouts[1:] else [None], strict=True)
        for trace in rollout.traces
    ]


def _spans(trace: Trace, tokenizer: ChatTokenizer) -> list[Span]:
    spans: list[Span] = []
    for trained, run in itertools.groupby(
        zip(trace.token_ids, trace.trainable, strict=True), lambda at: at[1]
    ):
        ids = tuple(token for token, _ in run)
        spans.append(
            Span(tokenizer.decode_continuation(ids) if spans else tokenizer.decode(ids, False), ids, trained)
        )
    return spans
