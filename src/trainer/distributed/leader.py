"""Rank 0's trainer: each call goes to the other ranks too, so the loop sees one trainer."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rlcore.errors import RunError, UserError
from rlcore.records import Sample
from rlcore.stateful import Slot, Snapshot, Stateful
from trainer.distributed.link import LeaderLink
from trainer.distributed.meeting import COLLECTIVE_SECONDS
from trainer.distributed.seat import Seat
from trainer.distributed.setup import Setup
from trainer.distributed.sharded import AgreedEvent, ShardedTeam
from trainer.distributed.wire import pack_samples
from trainer.errors import StepCancelled, StepFailed
from trainer.trainer import Trainer

logger = logging.getLogger(__name__)

# A collective that fails here is usually the echo of a failure elsewhere, which says more.
_NEWS_SECONDS = 1.0


class Leader(Trainer):
    def __init__(self, setup: Setup, seat: Seat, link: LeaderLink) -> None:
        self._link = link
        ticket = link.send("start", setup=setup.model_dump_json())
        with _or_fail(link):
            self._sharded = ShardedTeam(seat, setup.config.device)
            link.on_failure.append(self._sharded.abort)
            super().__init__(**setup.trainer_arguments(), team=self._sharded)
        link.wait(ticket, COLLECTIVE_SECONDS)

    def step(self, samples: Sequence[Sample], step: int, cancelled: threading.Event) -> dict[str, float]:
        """Never raises `StepFailed`: the other ranks are then in mid-pass, so nothing can be saved."""
        self._link.send("step", samples=pack_samples(samples), step=step)
        with _or_fail(self._link):
            self._sharded.enter_thread()
            return super().step(samples, step, AgreedEvent(self._sharded, cancelled))

    def write_weights(self, folder: Path) -> None:
        self._write(super().write_weights, folder)

    def save_model(self, folder: Path) -> None:
        self._write(super().save_model, folder)

    def parts(self) -> dict[str, Stateful]:
        return {name: _Part(name, part, self._link, self._sharded) for name, part in super().parts().items()}

    def _write(self, write: Callable[[Path], None], folder: Path) -> None:
        ticket = self._link.send("write_weights", folder=str(folder.absolute()))
        with _or_fail(self._link):
            self._sharded.enter_thread()
            write(folder)
        self._link.wait(ticket, None)


@dataclass(frozen=True)
class _Part:
    """The same part on every rank. Its snapshot is written when all have written, inside the one commit."""

    name: str
    own: Stateful
    link: LeaderLink
    team: ShardedTeam

    def snapshot(self) -> Snapshot:
        taken = self.link.send("snapshot", part=self.name)
        with _or_fail(self.link):
            self.team.enter_thread()
            write_own = self.own.snapshot()

        def write(slot: Slot) -> None:
            ticket = self.link.send("write", snapshot=taken, root=str(slot.root.absolute()), part=slot.name)
            try:
                write_own(slot)
            finally:
                # Also after a failure here, or the others would write into a folder that is being removed.
                self.link.wait(ticket, None)

        return write

    def restore(self, slot: Slot) -> None:
        ticket = self.link.send("restore", root=str(slot.root.absolute()), part=slot.name)
        with _or_fail(self.link):
            self.own.restore(slot)
        self.link.wait(ticket, COLLECTIVE_SECONDS)


@contextmanager
def _or_fail(link: LeaderLink) -> Iterator[None]:
    """After an error the ranks are out of step, so all of them stop."""
    try:
        yield
    except StepCancelled:
        raise
    except UserError as error:
        link.fail(error)
        raise
    except Exception as error:
        logger.debug("Rank 0's traceback:", exc_info=True)
        cause = error.__cause__ if isinstance(error, StepFailed) else error
        own = RunError(f"Trainer rank 0: {type(cause).__name__}: {cause}")
        raise link.fail(own, patience=_NEWS_SECONDS) from error
