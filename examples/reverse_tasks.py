"""A verifiers 0.4 task set. It runs in verifiers' own virtual environment, and knows nothing of rl."""

import random
from difflib import SequenceMatcher

import verifiers.v1 as vf

__all__ = ["ReverseTasks"]

WORDS = ["apple", "river", "stone", "cloud", "tiger", "lamp", "bread", "green", "house", "moon", "chair"]


class ReverseData(vf.TaskData):
    answer: str


class ReverseTask(vf.Task[ReverseData]):
    @vf.reward
    async def similarity(self, trace: vf.Trace) -> float:
        return SequenceMatcher(None, trace.last_reply, self.data.answer).ratio()


class ReverseConfig(vf.TasksetConfig):
    count: int = 110


class ReverseTasks(vf.Taskset[ReverseTask, ReverseConfig]):
    def load(self):
        pairs = [(first, second) for first in WORDS for second in WORDS if first != second]
        for first, second in random.Random(0).sample(pairs, self.config.count):
            data = ReverseData(
                prompt=f"Write these words in reverse order: {first} {second}", answer=f"{second} {first}"
            )
            yield ReverseTask(data, self.config.task)
