"""Recurrent layers over cached states, in which a token's result depends on its own sequence alone.

Every token takes one step of the recurrence, in a prompt too. A scan in chunks would round by where its
chunks begin, while a state that is made step by step is the same wherever it was saved. The steps use only
sums and products of single numbers, and `embedding_bag`, which adds rows one after another.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ....model.recurrent import NORM_EPSILON, Convolution, Scan
from .attention import BlockStore
from .layers import in_tiles, in_whole_vectors
from .states import Strand

_CPU_TEAM_BYTES = 1 << 20  # Of states that step together, so that they stay in the processor's cache.
_ELEMENTWISE = {torch.sigmoid, Tensor.sigmoid, torch.exp, Tensor.exp, F.silu, F.softplus}


class InvariantCalls(TorchFunctionMode):
    """Does for the gates and gated norms, which are bare calls, what `make_invariant` does for modules."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        options = kwargs or {}
        if func in _ELEMENTWISE and args[0].is_cpu:
            return in_whole_vectors(lambda inputs: func(inputs, *args[1:], **options), args[0])
        if func is Tensor.mean and args[1:] == (-1,) and options == {"keepdim": True} and not args[0].is_cpu:
            return in_tiles(partial(torch.mean, dim=-1, keepdim=True), args[0])
        return func(*args, **options)


@dataclass(frozen=True)
class _Step:
    strands: int
    """How many of the team's are this long."""
    saves: tuple[Tensor | None, Tensor] | None
    """Which of those save their state, with None for all, and their slots."""


@dataclass(frozen=True)
class _Team:
    """Strands that step side by side, the longest first."""

    sources: Tensor
    steps: list[_Step]


@dataclass(frozen=True)
class _Lockstep:
    teams: list[_Team]
    rows: Tensor
    """The pass's rows, team by team and step by step."""


@dataclass(frozen=True)
class _Windows:
    """Indices into the saved inputs of every strand, followed by the inputs of the pass."""

    sources: Tensor
    taps: Tensor  # [tap, token]
    saved: Tensor  # [save, tap but the first]
    targets: Tensor


class StatePass:
    """The route through one run of the model, whose rows the strands cover."""

    def __init__(self, store: BlockStore, strands: Sequence[Strand], device: torch.device) -> None:
        self._store, self._strands, self._calls = store, strands, count()
        self._indices = partial(torch.tensor, dtype=torch.int64, device=device)
        self._windows: dict[int, _Windows] = {}
        self._locksteps: dict[int, _Lockstep] = {}

    def convolve(self, convolution: Convolution) -> Tensor:
        inputs, (channels, taps) = convolution.inputs, convolution.weight.shape
        saved = self._store.states(next(self._calls), inputs.device, taps - 1, channels)
        if taps not in self._windows:
            self._windows[taps] = self._find_windows(taps)
        windows = self._windows[taps]
        table = torch.cat([saved.index_select(0, windows.sources).flatten(0, 1), inputs.float()])
        saved[windows.targets] = table[windows.saved]
        weights = convolution.weight.T.float().contiguous()
        first, *others = (
            table.index_select(0, rows).mul_(tap) for rows, tap in zip(windows.taps, weights, strict=True)
        )
        for term in others if convolution.bias is None else [*others, convolution.bias]:
            first += term
        return (F.silu(first) if convolution.has_silu else first).to(inputs.dtype)

    def scan(self, scan: Scan) -> Tensor:
        query, key, value, log_decay, rate = (term[0].float() for term in scan.terms)
        heads, key_size = value.shape[1], key.shape[2]
        saved = self._store.states(next(self._calls), value.device, heads, key_size, value.shape[2])
        size = max(_CPU_TEAM_BYTES // saved[0].nbytes, 1) if saved.is_cpu else len(self._strands)
        if size not in self._locksteps:
            self._locksteps[size] = self._form_teams(size)
        lockstep = self._locksteps[size]
        if scan.is_delta:
            query, key = _unit(query) * key_size**-0.5, _unit(key)
        query, key = (each.repeat_interleave(heads // each.shape[1], 1) for each in (query, key))
        terms = (
            query,
            key[..., None],
            value[:, :, None],
            log_decay.exp()[..., None, None],
            rate[..., None, None],
        )
        with torch._C.DisableTorchFunction():  # None of its many calls needs `InvariantCalls`.
            stepped = _step(saved, lockstep.teams, [term[lockstep.rows] for term in terms], scan.is_delta)
        return torch.empty_like(stepped).index_copy_(0, lockstep.rows, stepped)[:, :, 0]

    def _find_windows(self, taps: int) -> _Windows:
        reach, lead = taps - 1, (taps - 1) * len(self._strands)
        inputs: list[int] = []
        ends: list[int] = []
        targets: list[int] = []
        saved = []
        for index, strand in enumerate(self._strands):
            own = [*range(index * reach, (index + 1) * reach)]
            own += range(lead + strand.start, lead + strand.start + strand.length)
            ends += range(len(inputs), len(inputs) + strand.length)
            inputs += own
            saved += [own[place + 1 : place + taps] for place in strand.saves]
            targets += strand.saves.values()
        return _Windows(
            self._indices([strand.source for strand in self._strands]),
            self._indices(inputs).unfold(0, taps, 1)[self._indices(ends)].T.contiguous(),
            self._indices(saved).view(len(targets), reach),
            self._indices(targets),
        )

    def _form_teams(self, size: int) -> _Lockstep:
        strands, teams, rows = sorted(self._strands, key=lambda strand: -strand.length), [], []
        for team in (strands[start : start + size] for start in range(0, len(strands), size)):
            saves: dict[int, dict[int, int]] = defaultdict(dict)
            for member, strand in enumerate(team):
                for place, slot in strand.saves.items():
                    saves[place][member] = slot
            steps = []
            for place in range(team[0].length):
                going = [strand.start + place for strand in team if place < strand.length]
                rows += going
                if slots := saves.get(place):
                    members = None if len(slots) == len(going) else self._indices(list(slots))
                    steps.append(_Step(len(going), (members, self._indices(list(slots.values())))))
                else:
                    steps.append(_Step(len(going), None))
            teams.append(_Team(self._indices([strand.source for strand in team]), steps))
        return _Lockstep(teams, self._indices(rows))


def _unit(vectors: Tensor) -> Tensor:
    squares = (vectors * vectors).mean(-1, keepdim=True) * vectors.shape[-1]
    return vectors * (squares + NORM_EPSILON).rsqrt()


def _step(saved: Tensor, teams: list[_Team], terms: list[Tensor], is_delta: bool) -> Tensor:
    sizes = [step.strands for team in teams for step in team.steps]
    by_step, outputs = zip(*(term.split(sizes) for term in terms), strict=True), []
    for team in teams:
        states = saved.index_select(0, team.sources)
        for step, (query, key, value, decay, rate) in zip(team.steps, by_step, strict=False):
            if step.strands < len(states):
                states = states[: step.strands]
            states *= decay
            states += key * ((value - _read(states, key) if is_delta else value) * rate)
            outputs.append(_read(states, query))
            if step.saves is not None:
                members, slots = step.saves
                saved.index_copy_(0, slots, states if members is None else states[members])
    return torch.cat(outputs)


def _read(states: Tensor, weights: Tensor) -> Tensor:
    """`weights @ states` for each strand and head, as [strand, head, 1, feature]."""
    strands, heads, size, features = states.shape
    rows, starts = _bags(strands * heads, size, states.device)
    sums = torch.embedding_bag(states.view(-1, features), rows, starts, False, 0, False, weights.view(-1))[0]
    return sums.view(strands, heads, 1, features)


@lru_cache(64)
def _bags(bags: int, size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    rows = torch.arange(bags * size, dtype=torch.int32, device=device)
    return rows, rows[::size].contiguous()
