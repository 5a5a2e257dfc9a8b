"""Which sequences run next: in turns among clients, and on the right side of a weight update."""

import bisect
import heapq
import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from ...protocol.errors import ApiError
from .generation import Generation, OutputChunk, SequenceRequest


@dataclass(frozen=True, eq=False)
class Job:
    """One request. The engine's thread calls `deliver` with its chunks, or last of all with an error."""

    orders: Sequence[SequenceRequest]
    deliver: Callable[[OutputChunk | ApiError], None]
    stream: bool = False
    weight_version: str | None = None
    client: Hashable = None
    cancelled: threading.Event = field(default_factory=threading.Event)

    def fail(self, error: ApiError) -> None:
        if not self.cancelled.is_set():
            self.cancelled.set()
            self.deliver(error)


@dataclass(frozen=True, eq=False)
class Command:
    """Runs once earlier requests have finished. It raises `ApiError` only if it has changed nothing."""

    run: Callable[[], None]
    done: Future[None]
    in_flight: bool = False
    """Whether it runs before the next pass instead. Even so, it never overtakes another command."""

    def fail(self, error: ApiError) -> None:
        if not self.done.done():
            self.done.set_exception(error)


@dataclass(eq=False)
class Choice:
    """One sequence of a job. It keeps what it has sampled while it is paused."""

    job: Job
    index: int
    priority: tuple[int, float, int]
    """The commands before it, its turn, and its arrival. The lowest goes first, and it never changes."""
    generation: Generation | None = None


@dataclass
class _Progress:
    first_turn: float
    unfinished: int


class Scheduler:
    """Start-time fair queueing. A client's requests take successive turns, and so do a request's sequences.

    A client that had nothing unfinished starts at the earliest turn that is still open. So it goes ahead
    of another's backlog, while a lone client's single sequences run in the order of their arrival.
    """

    def __init__(self, capacity: int, *, may_pause: bool) -> None:
        self.running: list[Choice] = []
        """In order of priority."""
        self._capacity, self._may_pause = capacity, may_pause
        self._waiting: list[tuple[tuple[int, float, int], Choice | Command]] = []
        self._clients: dict[Hashable, dict[Job, _Progress]] = {}
        self._overtaking: deque[Command] = deque()
        self._commands = 0
        self._arrivals = itertools.count()

    def __bool__(self) -> bool:
        return bool(self.running or self._waiting or self._overtaking)

    def add(self, work: Job | Command) -> None:
        if isinstance(work, Command):
            if work.in_flight and not self._waiting_commands():
                self._overtaking.append(work)
            else:
                heapq.heappush(self._waiting, ((self._commands, math.inf, 0), work))
                self._commands += 1
            return
        open_turns = [choice.priority[1] for choice in self.running[:1]]
        open_turns += [turn for (_, turn, _), _ in self._waiting[:1] if turn < math.inf]
        turn, arrival = min(open_turns, default=0), next(self._arrivals)
        if jobs := self._clients.setdefault(work.client, {}):
            turn = max(turn, next(reversed(jobs.values())).first_turn + 1)
        jobs[work] = _Progress(turn, len(work.orders))
        for index in range(len(work.orders)):
            self._wait(Choice(work, index, (self._commands, turn + index, arrival)))

    def take_command(self) -> Command | None:
        """The next command, once it may run."""
        if self._overtaking:
            return self._overtaking.popleft()
        if self.running or not self._waiting or not isinstance(command := self._waiting[0][1], Command):
            return None
        heapq.heappop(self._waiting)
        return command

    def fill(self) -> list[Choice]:
        """Run the first in priority. Returns the sequences that were paused to make room."""
        paused = []
        while self._waiting and isinstance(choice := self._waiting[0][1], Choice):
            is_full = len(self.running) >= self._capacity
            if is_full and not (self._may_pause and choice.priority < self.running[-1].priority):
                break
            heapq.heappop(self._waiting)
            if is_full:
                paused.append(self.running.pop())
                self._wait(paused[-1])
            bisect.insort(self.running, choice, key=lambda each: each.priority)
        return paused

    def finish(self, choice: Choice) -> None:
        self.running.remove(choice)
        progress = self._clients[choice.job.client][choice.job]
        progress.unfinished -= 1
        if not progress.unfinished:
            self._close(choice.job)

    def drop_cancelled(self) -> list[Choice]:
        """Returns those of them that were running."""
        jobs = {job for job in self.jobs() if job.cancelled.is_set()}
        if not jobs:
            return []
        for job in jobs:
            self._close(job)
        dropped = [choice for choice in self.running if choice.job in jobs]
        self.running = [choice for choice in self.running if choice.job not in jobs]
        self._waiting = [
            (key, work) for key, work in self._waiting if isinstance(work, Command) or work.job not in jobs
        ]
        heapq.heapify(self._waiting)
        return dropped

    def unfinished(self) -> list[Job | Command]:
        return [*self.jobs(), *self._overtaking, *self._waiting_commands()]

    def jobs(self) -> Iterator[Job]:
        return (job for jobs in self._clients.values() for job in jobs)

    def _waiting_commands(self) -> list[Command]:
        return [work for _, work in self._waiting if isinstance(work, Command)]

    def _wait(self, choice: Choice) -> None:
        heapq.heappush(self._waiting, (choice.priority, choice))

    def _close(self, job: Job) -> None:
        del self._clients[job.client][job]
        if not self._clients[job.client]:
            del self._clients[job.client]
