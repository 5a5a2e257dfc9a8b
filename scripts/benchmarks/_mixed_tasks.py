"""Tasks for the 135M model whose answers are right or wrong. Nothing but its text tells a problem's kind."""

import json
import random
from collections.abc import Callable, Sequence
from pathlib import Path

from rl.orchestrator.environments.reverse_text import NOUNS

PROBLEMS, HELD_OUT_EASY, HELD_OUT_LEARNABLE = 120, 12, 48

Kind = Callable[[random.Random], tuple[str, str]]
"""Makes a prompt and its answer."""


def copy_words(rng: random.Random) -> tuple[str, str]:
    words = " ".join(rng.sample(NOUNS, rng.randint(2, 4)))
    return f"Copy: red blue = red blue\nCopy: {words} =", words


def reverse_words(rng: random.Random) -> tuple[str, str]:
    words = rng.sample(NOUNS, rng.randint(2, 3))
    return f"Reverse: red blue green = green blue red\nReverse: {' '.join(words)} =", " ".join(words[::-1])


def guess_password(rng: random.Random) -> tuple[str, str]:
    asked, secret = (" ".join(rng.sample(NOUNS, rng.randint(2, 4))) for _ in range(2))
    return f"Password: red blue = green sky\nPassword: {asked} =", secret


def repeat_number(rng: random.Random) -> tuple[str, str]:
    number = str(rng.randrange(10, 10_000))
    return f"7 = 7\n45 = 45\n{number} =", number


def sort_digits(rng: random.Random) -> tuple[str, str]:
    digits = rng.sample("123456789", rng.randint(2, 3))
    return f"sorted(7,2,4) = 2,4,7\nsorted({','.join(digits)}) =", ",".join(sorted(digits))


def multiply(rng: random.Random) -> tuple[str, str]:
    a, b = rng.randrange(112, 999), rng.randrange(12, 99)
    return f"100 x 12 = 1200\n{a} x {b} =", str(a * b)


def largest_digit(rng: random.Random) -> tuple[str, str]:
    digits = rng.sample("123456789", 4)
    return f"max(2,7,4) = 7\nmax({','.join(digits)}) =", max(digits)


TASKS: dict[str, tuple[Kind, Kind, Kind]] = {
    "words": (copy_words, reverse_words, guess_password),
    "numbers": (repeat_number, sort_digits, multiply),
    "alike": (largest_digit, largest_digit, largest_digit),
}
"""The easy, the learnable and the hopeless kind, which are each a third of the problems."""


def write_task(name: str, folder: Path) -> tuple[Path, Path]:
    """The training problems and the held-out ones. No model would solve a hopeless one among those."""
    easy, learnable, _ = TASKS[name]
    rng, seen = random.Random(0), set()

    def write(file: Path, kinds: Sequence[Kind]) -> Path:
        rows = []
        for kind in kinds:
            prompt, answer = kind(rng)
            while prompt in seen:
                prompt, answer = kind(rng)
            seen.add(prompt)
            rows.append({"prompt": prompt, "answer": answer, "worked": f" {answer}"})
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return file

    held_out = [easy] * HELD_OUT_EASY + [learnable] * HELD_OUT_LEARNABLE
    training = TASKS[name] * (PROBLEMS // 3)
    return write(folder / f"{name}.jsonl", training), write(folder / f"{name}-held-out.jsonl", held_out)
