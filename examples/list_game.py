"""A multi-turn game: each turn names one more word, and the model must say the whole list so far.

rl --trainer @configs/list_game/train.toml --orchestrator @configs/list_game/orch.toml
"""

import random
from difflib import SequenceMatcher
from statistics import fmean

from rl import Environment, Episode, Problem

WORDS = ["apple", "ball", "book", "bread", "cup", "hat", "key", "lamp", "milk", "pen", "rope", "shoe", "soap"]
RULES = "Reply with all the words so far, and nothing else."


class ListGame(Environment):
    def __init__(self, turns: int) -> None:
        self.max_turns = turns
        rng = random.Random(0)
        self.lists = list(dict.fromkeys(" ".join(rng.sample(WORDS, turns)) for _ in range(400)))

    def dataset(self):
        return [{"prompt": words} for index, words in enumerate(self.lists) if index % 10]

    def eval_dataset(self):
        return [{"prompt": words} for words in self.lists[::10]]

    def messages(self, problem: Problem):
        first = problem.prompt.split()[0]
        return [{"role": "system", "content": RULES}, {"role": "user", "content": first}]

    def respond(self, episode: Episode):
        words = episode.problem.prompt.split()
        wanted = " ".join(words[: episode.turns])
        match = SequenceMatcher(None, episode.completion.strip().lower(), wanted).ratio()
        episode.state.setdefault("matches", []).append(match)
        return words[episode.turns] if episode.turns < len(words) else None

    def score(self, episode: Episode):
        # Turns that were never reached count as 0.
        matches = episode.state["matches"] + [0.0] * (self.max_turns - episode.turns)
        return {"reward": fmean(matches), "first_turn": matches[0], "last_turn": matches[-1]}


def load_environment(turns: int = 3) -> Environment:
    return ListGame(turns)
