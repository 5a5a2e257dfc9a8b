"""Batches read from a store. Their order follows from the seed, the epoch and a cursor, and nothing else."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from statistics import fmean, pstdev

import torch

from ...core.errors import UserError
from ...core.records import Origin, Rollout, Trace
from ...core.seeds import derive_seed
from ...core.stateful import Slot, Snapshot, Stateful, json_snapshot, read_json_snapshot
from ...model.tokenizer import ChatTokenizer
from ...trainer.trlx import ILQLElement, ILQLRolloutStorage
from ..config import OrchestratorConfig
from ..environments.config import QAConfig
from ..environments.task import Task
from .batch import TRAINED, Batch, Entry
from .encoding import ExampleEncoder, Unusable
from .examples import Example, ExampleReader

logger = logging.getLogger(__name__)


class OfflineSource:
    samples_the_policy = False
    _noun = "example"

    def __init__(self, config: OrchestratorConfig, *, uses_rewards: bool, seed: int) -> None:
        """It is empty until it is filled or restored."""
        self._config, self._uses_rewards, self._seed = config, uses_rewards, seed
        self._store = ILQLRolloutStorage()
        """The form in which a checkpoint holds the examples."""
        self._cursor = 0
        """How many examples have been trained, over all epochs."""
        self.batches: list[Batch] = []

    async def fill(self, task: Task, tokenizer: ChatTokenizer) -> None:
        config = self._config
        raw_prompt = all(isinstance(each, QAConfig) and each.args.raw_prompt for each in config.environments)
        seq_len = min(config.seq_len, tokenizer.context_length or config.seq_len)
        encoder = ExampleEncoder(task, tokenizer, seq_len=seq_len, timeout=config.environment_timeout)
        elements, reasons = await self._encode(task, encoder, raw_prompt)
        left_out = ", ".join(f"{count} {reason}" for reason, count in reasons.most_common())
        if not elements:
            origin = config.offline.data if config.offline else "The environment"
            raise UserError(f"{origin} has no {self._noun} to train on. Left out: {left_out or 'none'}.")
        if left_out:
            logger.warning("%ss left out: %s.", self._noun.capitalize(), left_out)
        self._store.push(elements)

    def describe(self) -> str:
        size = len(self._examples)
        return f"{size} {self._noun}s, so an epoch is {size / self._config.batch_size:.3g} steps."

    async def sample_batch(self, step: int, origin: Origin) -> None:
        """A batch that an epoch's end would cut short goes on into the next epoch."""
        entries, size, count = [], len(self._examples), self._config.batch_size
        for draw in range(self._cursor, self._cursor + count):
            epoch, position = divmod(draw, size)
            index = int(_order(size, derive_seed(self._seed, "epoch", epoch))[position])
            entries += [self._entry(draw, [self._store[at] for at in own]) for own in self._examples[index]]
        metrics = {
            "epoch": (self._cursor + count) / size,
            "completion/mean_tokens": fmean(entry.rollout.sampled_tokens for entry in entries),
        }
        self.batches.append(Batch(step, tuple(entries), count, {}, metrics))

    def take(self) -> Batch:
        batch = self.batches.pop(0)
        self._cursor += batch.groups
        return batch

    def parts(self) -> dict[str, Stateful]:
        return {"store": self._store, "cursor": self}

    def snapshot(self) -> Snapshot:
        return json_snapshot(json.dumps({"examples": self._cursor}))

    def restore(self, slot: Slot) -> None:
        self._cursor = json.loads(read_json_snapshot(slot))["examples"]

    async def _encode(
        self, task: Task, encoder: ExampleEncoder, raw_prompt: bool
    ) -> tuple[list[ILQLElement], Counter[str]]:
        """And how many examples were left out, by reason."""
        reader = ExampleReader(task, needs_rewards=self._uses_rewards, raw_prompt=raw_prompt)
        usable: list[tuple[Example, Trace]] = []
        for example in reader.read(self._config.offline):
            try:
                traces = await encoder.encode(example)
                # A reward is earned by the whole episode, whereas each part can be imitated alone.
                if self._uses_rewards and len(traces) > 1:
                    raise Unusable("with earlier turns that the chat template rewrites")
                usable += [(example, trace) for trace in traces]
            except Unusable as reason:
                reader.left_out[str(reason)] += 1
        rewards = [example.reward or 0.0 for example, _ in usable]
        scale = _standardiser(rewards) if self._uses_rewards and usable else lambda reward: 0.0
        return [as_element(each, trace, scale(each.reward or 0.0)) for each, trace in usable], reader.left_out

    @cached_property
    def _examples(self) -> Sequence[Sequence[Sequence[int]]]:
        """For each rollout of each example, where the store has its traces. Ask only once that is full."""
        return [((at,),) for at in range(len(self._store))]

    def _entry(self, draw: int, elements: Sequence[ILQLElement]) -> Entry:
        traces, earned = tuple(each.trace() for each in elements), float(elements[0].rewards.sum())
        rollout = Rollout(**json.loads(elements[0].label), traces=traces, temperature=1.0, origin=Origin())
        return Entry(draw, rollout, earned if self._uses_rewards else None, TRAINED)


def as_element(example: Example, trace: Trace, earned: float) -> ILQLElement:
    problem, completion = example.problem, example.completion
    if not isinstance(completion, str):
        later = (f"[{turn['role']}] {turn['content']}" for turn in completion[1:])
        completion = "\n".join([completion[0]["content"], *later])
    label = {
        "problem_id": problem.id,
        "prompt": problem.prompt,
        "completion": completion,
        "finish_reason": "length" if example.is_cut_off else "stop",
        "reward": example.reward,
        "environment": problem.environment,
    }
    return ILQLElement.of(trace, earned, json.dumps(label, default=str))


def _standardiser(rewards: list[float]) -> Callable[[float], float]:
    mean, spread = fmean(rewards), pstdev(rewards)
    if not spread:
        raise UserError(
            f"Every sample has the reward {mean:g}, so ILQL has nothing to prefer. To imitate them, use "
            "--algorithm sft."
        )
    return lambda reward: (reward - mean) / spread


@lru_cache(maxsize=1)
def _order(size: int, seed: int) -> torch.Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed))
