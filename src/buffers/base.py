"""The base of every buffer. It keeps the history, the held groups and the checkpoint."""

import copy
import json
import logging
import random
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import safetensors.numpy
from datasets import Dataset
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from ..core.errors import UserError
from ..core.records import DrawPlan, Dropped, Group, Origin, Problem
from ..core.seeds import derive_seed
from ..core.stateful import Slot, Snapshot, json_snapshot, read_json_snapshot
from ..data.problems import Catalog, ProblemSet
from .best import BestRollouts
from .deck import Deck, DeckState, next_turn
from .history import History
from .storage.reading import Marks, read_groups, read_history, require_history, scored_by_another
from .storage.writing import buffer_rows, write_folder

log = logging.getLogger(__name__)

MAX_CANDIDATES = 1000
"""After this many problems in a row are passed over, the likeliest of them is drawn."""


@dataclass
class Tallies:
    environment_credit: dict[str, float] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    """Events since the metrics were last taken."""


@dataclass(frozen=True)
class SavedState:
    kind: str
    """The name of the class that saved it. Only that class can read `own`."""
    own: str
    generator: list[Any]
    tallies: Tallies
    held_rows: list[int]
    """The row of each held group, next to be released first."""
    user_names: dict[str, str]

    def write(self, deck: DeckState, slot: Slot) -> None:
        json_snapshot(json.dumps(asdict(self)))(slot)
        (slot.state / "deck.safetensors").write_bytes(safetensors.numpy.save(vars(deck)))

    @classmethod
    def read(cls, slot: Slot) -> tuple[Self, DeckState]:
        values = json.loads(read_json_snapshot(slot))
        deck: dict[str, Any] = safetensors.numpy.load((slot.state / "deck.safetensors").read_bytes())
        return cls(**values | {"tallies": Tallies(**values["tallies"])}), DeckState(**deck)


@dataclass(frozen=True, slots=True)
class Candidate:
    """A problem whose turn it is, with its history."""

    id: str
    attempts: int
    reward_mean: float | None
    reward_recent: tuple[float, ...]
    _row: int = field(repr=False)
    _catalog: Catalog = field(repr=False)

    @property
    def problem(self) -> Problem:
        return self._catalog.problem(self._row)


@dataclass(frozen=True, slots=True)
class Release:
    """The groups of one batch."""

    fresh: list[Group]
    replayed: list[Group]
    """Trained in an earlier batch too."""


class Buffer:
    """Draws problems in shuffled epochs and releases every group, until a subclass says otherwise.

    Override `chance`, `observe` or `judge`. Declare `Options` for settings (`self.options`) and `State` for
    whatever must survive a resume (`self.state`). Take random numbers from `self.rng`.
    """

    class Options(BaseModel):
        pass

    class State(BaseModel):
        pass

    options: Any
    state: Any
    _pools: ClassVar[int] = 1
    _events: ClassVar[tuple[str, ...]] = ()
    """Counts that stand in every step's metrics, also when they are 0."""

    def chance(self, candidate: Candidate) -> float:
        """The probability, from 0 to 1, that a problem is drawn when its turn in the epoch comes."""
        return 1.0

    def observe(self, group: Group) -> None:
        """Learn from a group. Called in draw order, for each group that has a reward."""

    def judge(self, group: Group) -> str | None:
        """A short reason not to train on a group, such as "too_easy", or None to train on it."""
        return None

    def __init__(self, options: Any, problems: ProblemSet, seed: int, stored: Origin | None) -> None:
        """With `stored`, start from the dataset's history, and keep its groups that fit that origin."""
        self.options = options
        self.state = self.State()
        self._tallies = Tallies()
        self._held: deque[Group] = deque()
        self._past: list[Group] = []  # Kept for replay. Every type carries them, and two use them.
        self._catalog = Catalog(problems)
        size = len(self._catalog)
        self._best = BestRollouts.blank(size)
        if stored is None:
            self._begin(History.blank(size), Marks.blank(size), DeckState.fresh(size))
        else:
            require_history(problems.dataset, "Leave out --no-buffer.from-scratch to start without one.")
            self._begin_from_dataset(DeckState.fresh(size))
            self._adopt_groups(stored)
        # With the history in the seed, a later stage does not open with the draws of the one before.
        self.rng = random.Random(derive_seed(seed, "buffer", int(self._history.attempts.sum())))

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and name not in ("options", "state", "rng"):
            raise UserError(
                f"{type(self).__name__} sets self.{name}, which a resume would lose. Declare it in "
                f"State and use self.state.{name}, or call it self._{name} if it need not be saved."
            )
        super().__setattr__(name, value)

    def __len__(self) -> int:
        return len(self._catalog)

    def describe(self) -> str:
        return f"{len(self):,} problems, {self._tried:,} of them tried before"

    def problem(self, problem_id: str) -> Problem:
        return self._catalog.problem(self._catalog.index.row(problem_id))

    def held(self) -> list[Group]:
        return list(self._held)

    def draws_needed(self, groups: int) -> int:
        """How many problems to draw next, for a batch of `groups` groups."""
        return max(0, groups - len(self._held))

    def sample_problems(self, count: int) -> list[Problem]:
        self._count("drawn", count)
        return [self._catalog.problem(self._draw()) for _ in range(count)]

    def update(self, groups: Sequence[Group]) -> list[Dropped]:
        """Take scored groups in draw order. Each is either held for release or returned as dropped."""
        dropped = []
        for group in groups:
            if reason := self._score(group):
                dropped.append(self._drop(group, reason))
            else:
                self._held.append(group)
        return dropped

    def sample_rollouts(self, groups: int) -> list[Group]:
        """Release up to `groups` held groups, oldest first."""
        return [self._held.popleft() for _ in range(min(groups, len(self._held)))]

    def release(self, groups: int) -> Release:
        return Release(self.sample_rollouts(groups), [])

    def expire(self, oldest_version: int) -> list[Dropped]:
        self._past = [group for group in self._past if group.origin.policy_version >= oldest_version]
        stale = [group for group in self._held if group.origin.policy_version < oldest_version]
        self._held = deque(group for group in self._held if group.origin.policy_version >= oldest_version)
        return [self._drop(group, "stale") for group in stale]

    def take_metrics(self) -> dict[str, float]:
        """The buffer's sizes now, and its counts since the last call."""
        values = dict.fromkeys(("drawn", "dropped", *self._events), 0) | self._tallies.counts | self._sizes()
        self._tallies.counts = {}
        return {f"buffer/{name}": float(values[name]) for name in sorted(values)}

    def save(self, folder: Path) -> None:
        self.snapshot()(Slot(folder, "buffer"))

    def load(self, folder: Path) -> None:
        self.restore(Slot(folder, "buffer"))

    def snapshot(self) -> Snapshot:
        catalog, history, deck = self._catalog, self._history.copy(), self._deck.state()
        held = [(catalog.index.row(group.problem_id), group) for group in self._held]
        past = [(catalog.index.row(group.problem_id), group) for group in self._past]
        metadata, best = self._metadata_snapshot(), self._best.copy()
        saved = SavedState(
            kind=type(self).__name__,
            own=to_json(self.state.model_dump(round_trip=True, by_alias=True)).decode(),
            generator=list(self.rng.getstate()),
            tallies=copy.deepcopy(self._tallies),
            held_rows=[row for row, _ in held],
            user_names={},
        )

        def write(slot: Slot) -> None:
            rows, names = buffer_rows(catalog, history, metadata(history), held, past, best)
            write_folder(rows, slot.root / "buffer")
            replace(saved, user_names=names).write(deck, slot)

        return write

    def restore(self, slot: Slot) -> None:
        saved, deck = SavedState.read(slot)
        dataset = Dataset.load_from_disk(str((slot.root / "buffer").absolute()), keep_in_memory=False)
        self.state = self._own_state(saved)
        self._catalog = Catalog(replace(self._catalog.problems, dataset=dataset), saved.user_names)
        self._begin_from_dataset(deck)
        version, words, gauss = saved.generator
        self.rng.setstate((version, tuple(words), gauss))
        self._tallies = saved.tallies
        by_row: defaultdict[int, deque[Group]] = defaultdict(deque)
        for row, group in read_groups(dataset, self._catalog.ids):
            if group is not None:
                by_row[row].append(group)
        self._held = deque(by_row[row].popleft() for row in saved.held_rows)
        self._past = []
        self._remember(self._stored_past())

    # What the built-in buffers override, besides the three public hooks.

    def _assign_pools(self, marks: Marks) -> NDArray[np.int8]:
        """Take on a new history's marks, and say which pool each row starts in."""
        return np.zeros(len(self), np.int8)

    def _choose_pool(self, environment: int) -> int:
        return 0

    def _plan_draw(self, problem: Problem) -> DrawPlan:
        """The batch queue asks once for each problem that was just drawn."""
        return DrawPlan()

    def _observe_helped(self, group: Group) -> None:
        """In place of `observe` and `judge`, and of the history, which says what the model can do alone."""

    def _note_empty_help(self, group: Group) -> None:
        """After `update`, for a group whose help came to no token, or was for an agent."""

    def _metadata_snapshot(self) -> Callable[[History], pa.Array]:
        return lambda history: pa.repeat("{}", len(history.attempts))

    def _sizes(self) -> dict[str, int]:
        return {"held": len(self._held), "tried": self._tried}

    def _begin(self, history: History, marks: Marks, deck: DeckState) -> None:
        self._history = history
        self._tried = int(np.count_nonzero(history.attempts))
        piles = self._catalog.environment_of * self._pools + self._assign_pools(marks)
        self._deck = Deck(piles, len(self._catalog.environments) * self._pools, deck)

    def _begin_from_dataset(self, deck: DeckState) -> None:
        outdated = self._outdated()
        self._best = BestRollouts.read(self._catalog.dataset, outdated)
        self._begin(*read_history(self._catalog.dataset, forget=outdated), deck)
        if outdated.any():
            log.warning(
                "Another grader scored %s of the problems, so they count as never tried. "
                "If its scores still hold, pass --orchestrator.keep-scores.",
                f"{outdated.sum():,}",
            )

    def _outdated(self) -> NDArray[np.bool_]:
        catalog = self._catalog
        return scored_by_another(catalog.dataset, catalog.graders()) & (not catalog.problems.keeps_scores)

    def _draw(self) -> int:
        catalog = self._catalog
        return self._deal(
            catalog.environments.index(next_turn(catalog.shares, self._tallies.environment_credit))
        )

    def _deal(self, environment: int) -> int:
        pile = environment * self._pools + self._choose_pool(environment)
        passed_over = []
        for _ in range(MAX_CANDIDATES):
            row = self._deck.deal(pile, self.rng)
            chance = self._chance_of(row)
            if chance >= 1 or self.rng.random() < chance:
                return row
            passed_over.append((chance, row))
        return max(passed_over, key=lambda pair: pair[0])[1]

    def _chance_of(self, row: int) -> float:
        attempts = int(self._history.attempts[row])
        mean = float(self._history.mean[row]) if attempts else None
        recent = self._history.recent_of(row)
        chance = self.chance(Candidate(self._catalog.id_of(row), attempts, mean, recent, row, self._catalog))
        if not isinstance(chance, int | float | np.number | np.bool_) or not 0 <= chance <= 1:
            raise UserError(f"{type(self).__name__}.chance returned {chance!r}, not a number from 0 to 1.")
        return float(chance)

    def _score(self, group: Group) -> str | None:
        reward = group.mean_reward
        if reward is None:
            return "no_reward"
        if group.had_help:
            self._observe_helped(group)
            return None
        if self._catalog.problems.is_graded:
            row = self._catalog.index.row(group.problem_id)
            self._tried += not self._history.attempts[row]
            self._history.record(row, reward)
            self._best.record(row, group)
        self.observe(group)
        reason = self.judge(group)
        if reason is not None and not (isinstance(reason, str) and reason):
            raise UserError(f"{type(self).__name__}.judge returned {reason!r}, not a reason or None.")
        return reason

    def _count(self, event: str, times: int = 1) -> None:
        self._tallies.counts[event] = self._tallies.counts.get(event, 0) + times

    def _drop(self, group: Group, reason: str) -> Dropped:
        self._count("dropped")
        self._count(f"dropped/{reason}")
        return Dropped(group, reason)

    def _remember(self, groups: Iterable[Group]) -> None:
        """Oldest first, in an order that the rows of a saved dataset cannot change."""
        by_age = {(g.origin.policy_version, g.draw, g.problem_id): g for g in (*self._past, *groups)}
        self._past = [by_age[key] for key in sorted(by_age)]

    def _stored_past(self) -> list[Group]:
        stored, outdated = (
            read_groups(self._catalog.dataset, self._catalog.ids, trained=True),
            self._outdated(),
        )
        return [group for row, group in stored if group and not outdated[row]]

    def _adopt_groups(self, origin: Origin) -> None:
        past = {group.draw: group for group in reversed(self._stored_past()) if _fits(group.origin, origin)}
        self._remember(past.values())
        stored = [group for _, group in read_groups(self._catalog.dataset, self._catalog.ids)]
        # By draw, so that a duplicated row does not get its groups trained twice.
        fitting = {group.draw: group for group in reversed(stored) if group and _fits(group.origin, origin)}
        self._held.extend(fitting[draw] for draw in sorted(fitting))
        if foreign := len(stored) - len(fitting):
            self._count("dropped", foreign)
            self._count("dropped/foreign", foreign)
            log.info(
                "Dropped %d of the dataset's %d stored groups, which another run or tokenizer made. "
                "Their problems keep their history.",
                foreign,
                len(stored),
            )

    def _own_state(self, saved: SavedState) -> BaseModel:
        if saved.kind != type(self).__name__:
            log.info("The buffer's type has changed. The new one starts from the saved history.")
            return self.State()
        try:
            return self.State.model_validate_json(saved.own)
        except ValidationError as error:
            first = error.errors()[0]
            raise UserError(
                f"The saved state no longer fits {saved.kind}.State ({'.'.join(map(str, first['loc']))}: "
                f"{first['msg']}). Undo the change, or pass --ckpt.skip-buffer."
            ) from error


def _fits(made: Origin, run: Origin) -> bool:
    same = (made.run_id, made.tokenizer) == (run.run_id, run.tokenizer)
    return same and made.policy_version <= run.policy_version
