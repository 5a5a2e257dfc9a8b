"""The logprobs of a prompt's own tokens. To a runner, each of its prefixes is a context like any other."""

from torch import Tensor

from .runner import Context
from .sampling import Draw, SamplingParams, Token


class PromptScores:
    def __init__(self, prompt: tuple[int, ...], sampling: SamplingParams) -> None:
        self._prompt, self._sampling = prompt, sampling
        self._scored: dict[int, Token] = {}
        self._waiting: list[Context] = []
        # Lengthened and used again, since a runner finds its place in a new context from the start.
        self._spare: list[Context] = []

    @property
    def is_done(self) -> bool:
        return len(self._scored) == len(self._prompt) - 1

    @property
    def tokens(self) -> tuple[Token, ...]:
        """From the second on."""
        return tuple(self._scored[position] for position in sorted(self._scored))

    @property
    def contexts(self) -> list[Context]:
        """All that a runner may know."""
        return self._waiting + self._spare

    def next_prefixes(self, most: int) -> list[Context]:
        """The shortest ones that are still to be predicted from. Together they cost one pass."""
        first = 1 + len(self._scored) + len(self._waiting)
        for length in range(first, min(first + most - len(self._waiting), len(self._prompt))):
            context = self._spare.pop() if self._spare else Context(list(self._prompt[:length]))
            context.tokens += self._prompt[len(context.tokens) : length]
            self._waiting.append(context)
        return self._waiting[:most]

    def draw(self, context: Context, logits: Tensor) -> Draw:
        return Draw(logits, self._sampling, 0.0, self._prompt[len(context.tokens)])

    def add(self, context: Context, token: Token) -> None:
        self._scored[len(context.tokens)] = token
        self._waiting.remove(context)
        self._spare.append(context)
