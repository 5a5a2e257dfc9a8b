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
        for row in np.flatnonzero(catalog.environment_of == environment)[:_PROBLEMS_TRIED]:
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
    """What the next batch has of its first problem."""
    await source.sample_batch(step + 1, Origin())
    rollouts = [entry.rollout for entry in source.take().entries]
    traces = (
        trace for each in rollouts[:2] if each.problem_id == rollouts[0].problem_id for trace in each.traces
    )
    return [
        Example(rollouts[0].problem_id, rollouts[0].environment, _spans(trace, tokenizer))
        for trace in dict.fromkeys(traces)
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
