"""Orders from rank 0 and the other ranks' news, exchanged in rounds that never pause for long.

The rounds have a group and a thread of their own. So they show within moments that a rank has died, also
while the others sample, write a checkpoint, or wait inside NCCL.
"""

import itertools
import logging
import os
import queue
import signal
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from ...core.concurrency import JobThread, run_in_thread
from ...core.errors import RunError, UserError
from . import wire
from .rendezvous import SILENCE_SECONDS

logger = logging.getLogger(__name__)

T = TypeVar("T")
Message = dict[str, Any]

_IDLE_SECONDS = 0.25
_EAGER_SECONDS = 0.005
_PARTING_SECONDS = 5.0


class LeaderLink:
    """Rank 0's end. Any thread may use it."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.failure: RunError | UserError | None = None
        """Why the ranks cannot go on together. Once set, it stays."""
        self.on_failure: list[Callable[[], None]] = []
        self._group = group
        self._changed = threading.Condition()
        self._tickets = itertools.count()
        self._outbox: list[Message] = []
        self._done: Counter[int] = Counter()
        self._waiters = 0
        self._status: int | None = None
        self._collectives, self._rounds = JobThread("collectives"), JobThread("link")
        self._rounds.submit(self._relay)

    def send(self, verb: str, **details: Any) -> int:
        """Order every other rank to do this. Returns a ticket for `wait`."""
        with self._changed:
            if self.failure is not None:
                raise self.failure
            self._outbox.append({"verb": verb, "ticket": (ticket := next(self._tickets)), **details})
            self._changed.notify_all()
        return ticket

    def run(self, call: Callable[[], T]) -> T:
        """Make `call` on the one thread that may sit in a collective, and stop waiting if a rank is lost."""
        outcome = self._collectives.submit(call)
        outcome.add_done_callback(self._notify)
        with self._changed:
            self._changed.wait_for(lambda: outcome.done() or self.failure)
        if self.failure is not None and not outcome.done():
            raise self.failure
        return outcome.result()

    def wait(self, ticket: int, seconds: float | None) -> None:
        """Until every rank has carried out the order. Without `seconds`, the deadline is the caller's."""
        others = self._group.size() - 1
        with self._changed:
            self._waiters += 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: self.failure or self._done[ticket] == others, seconds)
            self._waiters -= 1
            if self._done.pop(ticket, 0) == others:
                return
        raise self.fail(RunError(f"A trainer rank has not answered in {seconds} s."))

    def fail(self, error: RunError | UserError, *, patience: float = 0.0) -> RunError | UserError:
        """Give up, and return the first cause. `patience` leaves time for news of an earlier one."""
        with self._changed:
            if self._changed.wait_for(lambda: self.failure, patience):
                return self.failure or error
            self.failure = error
            self._changed.notify_all()
        for listener in list(self.on_failure):
            listener()
        return error

    def close(self, status: int) -> None:
        """Dismiss the other ranks, which exit with `status`."""
        with self._changed:
            self.on_failure.clear()
            self._status = status
            self._changed.notify_all()
        self._rounds.close(_PARTING_SECONDS)
        self._collectives.close(_PARTING_SECONDS)

    def _notify(self, _: object) -> None:
        with self._changed:
            self._changed.notify_all()

    def _relay(self) -> None:
        try:
            while (orders := self._next_orders()) is not None:
                wire.broadcast(orders, self._group)
                for rank, news in enumerate(wire.all_gather([], self._group)):
                    for message in news:
                        self._take(rank, message)
            status = 1 if self._status is None else self._status
            wire.broadcast([{"verb": "exit", "status": status}], self._group)
        except Exception as error:
            logger.debug("The link between the ranks broke: %s", error)
            self.fail(RunError(f"A trainer rank has died, or has been silent for {SILENCE_SECONDS:g} s."))

    def _next_orders(self) -> list[Message] | None:
        with self._changed:
            if not self._outbox and self._status is None and self.failure is None:
                self._changed.wait(_EAGER_SECONDS if self._waiters else _IDLE_SECONDS)
            orders, self._outbox = self._outbox, []
            return orders if self._status is None and self.failure is None else None

    def _take(self, rank: int, message: Message) -> None:
        match message:
            case {"done": ticket}:
                with self._changed:
                    self._done[ticket] += 1
                    self._changed.notify_all()
            case {"failed": text, "is_users": is_users}:
                self.fail((UserError if is_users else RunError)(f"Trainer rank {rank}: {text}"))
            case {"signalled": True}:
                # As SIGTERM, because a Ctrl-C that reached every rank must not count as a second one.
                os.kill(os.getpid(), signal.SIGTERM)


class FollowerLink:
    """Another rank's end. If the run does not end well, `leave` gets the status and ends the process."""

    def __init__(self, group: dist.ProcessGroup, leave: Callable[[int], None]) -> None:
        self.orders: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._news: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._group, self._leave = group, leave
        run_in_thread(self._run)

    def tell(self, **message: Any) -> None:
        """Safe in a signal handler."""
        self._news.put(message)

    def _run(self) -> None:
        status = 1
        try:
            status = self._relay()
        except RuntimeError as error:
            logger.debug("The link between the ranks broke: %s", error)
        finally:
            if status:
                self._leave(status)
            self.orders.put({"verb": "exit"})

    def _relay(self) -> int:
        while True:
            for order in wire.broadcast(None, self._group):
                if order["verb"] == "exit":
                    return int(order["status"])
                self.orders.put(order)
            wire.all_gather([self._news.get() for _ in range(self._news.qsize())], self._group)
