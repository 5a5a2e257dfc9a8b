"""A task that a tiny random model can learn: answer with letters. Its arguments inject faults."""

from rl import Environment


class Letters(Environment):
    def __init__(self, problems, constant, failing, padding):
        self.problems, self.constant, self.failing, self.padding = problems, constant, failing, padding

    def dataset(self):
        return [
            {"id": f"p{index}", "prompt": f"say {index}{self.padding}", "answer": "abc"}
            for index in range(self.problems)
        ]

    def eval_dataset(self):
        return [{"id": f"held{index}", "prompt": f"held {index}"} for index in range(3)]

    def score(self, episode):
        if episode.rng.random() < self.failing:
            raise ValueError("the grader broke")
        if self.constant is not None:
            return self.constant
        letters = sum(character.isascii() and character.isalpha() for character in episode.completion)
        return letters / len(episode.completion_ids)


def load_environment(problems=5, constant=None, failing=0.0, padding=""):
    return Letters(problems, constant, failing, padding)
