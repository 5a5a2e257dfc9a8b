"""Cutting a step's rollouts into the pieces that the model reads: whole traces, or windows of long ones."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...core.records import Sample, Trace
from ...model.tree import Tokens


@dataclass(frozen=True, slots=True)
class Windows:
    length: int
    """The most tokens in a window, burn-in included."""
    burn_in: int


@dataclass(frozen=True, slots=True)
class Piece:
    """A trace, or a window of one, with at least one trainable token."""

    rollout: int
    """The sample's index in the step."""
    trace: Trace
    positions: tuple[int, ...]
    """Where the trainable tokens lie in the trace."""
    inputs: Tokens
    """The tokens that the model must read: all those before the last trainable one."""
    first_action: int
    """How many trainable tokens its rollout has before this piece's."""
    temperature: float

    @property
    def actions(self) -> slice:
        """Its share of a value for each of the rollout's trainable tokens."""
        return slice(self.first_action, self.first_action + len(self.positions))


def pieces_of(samples: Sequence[Sample], windows: Windows | None = None) -> list[Piece]:
    """Every trainable token is in exactly one piece. The pieces are in the order of the tokens."""
    pieces = []
    for index, sample in enumerate(samples):
        # Greedy sampling has no distribution of its own, so its tokens are scored untempered.
        temperature, actions = sample.rollout.temperature or 1.0, 0
        for whole in sample.rollout.traces:
            for trace in [whole] if windows is None else tile(whole, windows):
                if positions := _trainable_positions(trace):
                    inputs = trace.token_ids[: positions[-1]]
                    pieces.append(Piece(index, trace, positions, inputs, actions, temperature))
                    actions += len(positions)
    return pieces


def tile(trace: Trace, windows: Windows) -> Iterator[Trace]:
    """Overlapping windows, each of which trains the tokens that those before it did not.

    A window at the trace's start has all the history there is, so it needs no burn-in. One that its
    trainable tokens do not fill takes more history.
    """
    positions, done = _trainable_positions(trace), 0
    while done < len(positions):
        first = positions[done]
        # Even without burn-in, a token needs one before it to be predicted from.
        latest_start = 0 if first < windows.length else first - max(windows.burn_in, 1)
        done = bisect_left(positions, latest_start + windows.length)
        stop = positions[done - 1] + 1
        start = max(stop - windows.length, 0)
        yield Trace(
            trace.token_ids[start:stop],
            (False,) * (first - start) + trace.trainable[first:stop],
            (0.0,) * (first - start) + trace.logprobs[first:stop],
        )


def _trainable_positions(trace: Trace) -> tuple[int, ...]:
    return tuple(at for at, trainable in enumerate(trace.trainable) if trainable and at > 0)
