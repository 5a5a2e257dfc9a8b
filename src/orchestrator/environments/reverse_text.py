"""`reverse-text`: a task that a small model learns in minutes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from difflib import SequenceMatcher
from functools import cached_property
from itertools import count, islice
from typing import Any

from datasets import Dataset

from ...core.errors import UserError
from ...core.records import Message, Problem
from ...core.seeds import derive_seed
from ...data.columns import check_problems, read_problem
from ...data.mixing import own_rows
from ...data.tables import read_table
from .base import Environment, Episode
from .config import ReverseTextArgs

# fmt: off
NOUNS = (
    "apple", "ball", "bed", "bird", "boat", "book", "box", "bread", "car", "cat",
    "chair", "city", "cloud", "cup", "dog", "door", "fire", "fish", "flower", "hand",
    "hat", "horse", "house", "key", "king", "lamp", "milk", "moon", "pen", "rain",
    "river", "road", "shoe", "snow", "star", "stone", "sun", "table", "tree", "water",
)
# fmt: on
HELD_OUT_PROBLEMS = 64
TRAINING_PROBLEMS = 1024

_INSTRUCTIONS = {
    "words": "Write these words in reverse order: ",
    "characters": "Write these characters in reverse order: ",
}


class ReverseText(Environment):
    def __init__(self, args: ReverseTextArgs, name: str) -> None:
        if args.dataset_split is not None and args.dataset_name is None:
            raise UserError("reverse-text has a dataset_split but no dataset_name.")
        self._args = args
        self._name = name

    def dataset(self) -> Dataset:
        return self._training

    def eval_dataset(self) -> Dataset | None:
        """Always the same generated problems, if training is on generated ones, as from an earlier buffer."""
        if self._args.eval_dataset_name is not None:
            return self._read(self._args.eval_dataset_name, None)
        seen = set()
        for row in self._training if self._args.dataset_name is not None else ():
            words = str(read_problem("", row).prompt).split()
            if not 2 <= len(words) <= 4 or not all(word in NOUNS for word in words):
                return None
            seen.add(" ".join(words))
        unseen = [text for text in islice(_generated_texts(), HELD_OUT_PROBLEMS) if text not in seen]
        return Dataset.from_dict({"prompt": unseen}) if unseen else None

    def first_rows(self) -> Dataset | None:
        """The generated problems, if `dataset_name` may be a buffer that began as those."""
        return _generated_rows() if self._args.dataset_name and not self._args.eval_dataset_name else None

    def problem(self, problem_id: str, row: Mapping[str, Any]) -> Problem:
        problem = super().problem(problem_id, row)
        if not isinstance(problem.prompt, str):
            raise UserError(f"reverse-text needs text in `prompt`, but problem {problem_id} has messages.")
        if problem.answer not in (None, ""):
            return problem
        words = self._args.unit == "words"
        return replace(
            problem, answer=" ".join(problem.prompt.split()[::-1]) if words else problem.prompt[::-1]
        )

    async def messages(self, problem: Problem) -> list[Message]:
        return [{"role": "user", "content": f"{_INSTRUCTIONS[self._args.unit]}{problem.prompt}"}]

    def score(self, episode: Episode) -> float:
        given, wanted = (str(text).strip().lower() for text in (episode.completion, episode.problem.answer))
        return SequenceMatcher(None, given, wanted, autojunk=False).ratio()

    def _read(self, name: str, split: str | None) -> Dataset:
        dataset = own_rows(read_table(name, split, has_flags=False), self._name)
        check_problems(dataset, name)
        return dataset

    @cached_property
    def _training(self) -> Dataset:
        if self._args.dataset_name is not None:
            return self._read(self._args.dataset_name, self._args.dataset_split)
        return _generated_rows()


def _generated_rows() -> Dataset:
    # No `answer` column: it would be wrong in a later stage that reverses another unit.
    texts = islice(_generated_texts(), HELD_OUT_PROBLEMS, HELD_OUT_PROBLEMS + TRAINING_PROBLEMS)
    return Dataset.from_dict({"prompt": list(texts)})


def _generated_texts() -> Iterator[str]:
    """Distinct texts of 2 to 4 nouns. From hashes, which no release of Python can change."""
    seen = set()
    for index in count():
        digits, extra = divmod(derive_seed("reverse-text", index), 3)
        pool, words = list(NOUNS), []
        for _ in range(2 + extra):
            digits, pick = divmod(digits, len(pool))
            words.append(pool.pop(pick))
        if (text := " ".join(words)) not in seen:
            seen.add(text)
            yield text
