"""What the trainer trains on: token sequences with named per-token columns."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from ...core.records import Sample, Trace
from ...model.tree import Tokens


@dataclass(frozen=True, slots=True)
class Windows:
    length: int
    """The most tokens in a window, burn-in included."""
    burn_in: int


@dataclass(frozen=True)
class Segment:
    """A trace, or a window of a long one, up to its last trainable token."""

    rollout: int
    """The sample's index in the step."""
    token_ids: Tokens
    positions: tuple[int, ...]
    """Where the trainable tokens lie. There is at least one."""
    first_action: int
    """How many trainable tokens its rollout has before this segment's."""
    temperature: float
    columns: Mapping[str, Sequence[float]]
    """Each has a value for every trainable token."""
    tie: int | None = None
    """Segments with the same one go to the same rank, and into the same pass if they fit."""

    @cached_property
    def inputs(self) -> Tokens:
        """The tokens that the model must read."""
        return self.token_ids[:-1]

    @property
    def actions(self) -> slice:
        """Its share of a value for each of the rollout's trainable tokens."""
        return slice(self.first_action, self.first_action + len(self.positions))

    def with_columns(self, **columns: Sequence[float] | float) -> Self:
        """A single number stands for every token."""
        count = len(self.positions)
        added = {name: [v] * count if isinstance(v, int | float) else v for name, v in columns.items()}
        return replace(self, columns={**self.columns, **added})


@dataclass(frozen=True)
class TrainBatch:
    segments: Sequence[Segment]
    trainable_tokens: int
    """Those of segments that were left out, for adding nothing to the gradient, count too."""

    @classmethod
    def of(cls, segments: Sequence[Segment]) -> Self:
        return cls(segments, sum(len(segment.positions) for segment in segments))


def _sampler_logprobs(sample: Sample) -> list[float]:
    return [trace.logprobs[at] for trace in sample.rollout.traces for at in _trainable_positions(trace)]


def _actions(sample: Sample) -> int:
    return sum(len(_trainable_positions(trace)) for trace in sample.rollout.traces)


def _at_the_end(sample: Sample, value: float) -> list[float]:
    return [0.0] * (_actions(sample) - 1) + [value]


COLUMNS: Mapping[str, Callable[[Sample], list[float]]] = {
    "sampler_logprobs": _sampler_logprobs,
    "advantages": lambda sample: [sample.advantage] * _actions(sample),
    "draws": lambda sample: [sample.draw] * _actions(sample),
    "teacher_logprobs": lambda sample: list(sample.teacher_logprobs),
    "rewards": lambda sample: _at_the_end(sample, sample.rollout.reward or 0.0),
    # An offline source puts the standardised reward in the advantage's place.
    "standardised_rewards": lambda sample: _at_the_end(sample, sample.advantage),
}
"""Each gives a value for every trainable token of a rollout."""


def segments_of(
    samples: Sequence[Sample], windows: Windows | None = None, columns: Sequence[str] = ()
) -> list[Segment]:
    """Every trainable token is in exactly one segment. The segments are in the order of the tokens."""
    segments = []
    for index, sample in enumerate(samples):
        # Greedy sampling has no distribution of its own, so its tokens are scored untempered.
        temperature, done = sample.rollout.temperature or 1.0, 0
        by_action = {name: COLUMNS[name](sample) for name in columns}
        for trace in sample.rollout.traces:
            for token_ids, positions in tile(trace, windows or Windows(len(trace.token_ids), 0)):
                own = {name: values[done : done + len(positions)] for name, values in by_action.items()}
                segments.append(Segment(index, token_ids, positions, done, temperature, own))
                done += len(positions)
    return segments


def tile(trace: Trace, windows: Windows) -> Iterator[tuple[Tokens, tuple[int, ...]]]:
    """Overlapping windows, each with the positions that it trains: those that the ones before it did not.

    A window at the trace's start has all the history there is, so it needs no burn-in. One that its
    trainable tokens do not fill takes more history.
    """
    positions, done = _trainable_positions(trace), 0
    while done < len(positions):
        first = positions[done]
        # Even without burn-in, a token needs one before it to be predicted from.
        latest_start = 0 if first < windows.length else first - max(windows.burn_in, 1)
        own = positions[done : (done := bisect_left(positions, latest_start + windows.length))]
        start = max(own[-1] + 1 - windows.length, 0)
        yield trace.token_ids[start : own[-1] + 1], tuple(at - start for at in own)


def _trainable_positions(trace: Trace) -> tuple[int, ...]:
    return tuple(at for at, trainable in enumerate(trace.trainable) if trainable and at > 0)
