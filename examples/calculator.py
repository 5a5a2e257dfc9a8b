"""A tool task: arithmetic that is too hard to do in one's head, and a calculator to do it with.

rl --trainer @configs/calculator/train.toml --orchestrator @configs/calculator/orch.toml
"""

import random
import re
from typing import Literal

from rl import Environment, Episode


def calculate(a: int, operator: Literal["+", "-", "*"], b: int, episode: Episode) -> int:
    """Add, subtract or multiply two integers."""
    episode.state["calls"] = episode.state.get("calls", 0) + 1
    return a + b if operator == "+" else a - b if operator == "-" else a * b


class Calculator(Environment):
    tools = (calculate,)
    max_turns = 4

    def __init__(self, digits: int) -> None:
        self.digits = digits

    def dataset(self):
        rng = random.Random(0)
        for _ in range(1000):
            a, b, c = (rng.randrange(10 ** (self.digits - 1), 10**self.digits) for _ in range(3))
            yield {"prompt": f"What is {a} * {b} - {c}?", "answer": str(a * b - c)}

    def score(self, episode: Episode):
        numbers = re.findall(r"-?\d+", episode.completion.replace(",", ""))
        return {"reward": numbers[-1:] == [episode.problem.answer], "calls": episode.state.get("calls", 0)}


def load_environment(digits: int = 4) -> Environment:
    return Calculator(digits)
