"""Rank 0's trainer: each call goes to the other ranks too, so the loop sees one trainer."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

from ...core.errors import RunError, UserError
from ...core.stateful import Slot, Snapshot, Stateful
from ..errors import Diverged, LossFailed, StepCancelled, StepFailed
from ..trainer import Trainer
from .follower import Setup
from .fsdp import FSDPCommunicator
from .link import LeaderLink
from .rank import RankInfo
from .rendezvous import COLLECTIVE_SECONDS
from .wire import pack_arguments

logger = logging.getLogger(__name__)

T = TypeVar("T")

# A collective that fails here is usually the echo of a failure elsewhere, which says more.
_NEWS_SECONDS = 1.0


class Leader(Trainer):
    def __init__(self, setup: Setup, rank_info: RankInfo, link: LeaderLink) -> None:
        self._link = link
        build = super().__init__

        def start() -> None:
            torch.set_num_threads(setup.threads)
            communicator = FSDPCommunicator(rank_info, setup.config.device)
            link.on_failure.append(communicator.abort)
            build(**setup.trainer_arguments(), communicator=communicator)

        ticket = link.send("start", setup=setup.model_dump_json())
        _together(link, start)
        link.wait(ticket, COLLECTIVE_SECONDS)

    def parts(self) -> dict[str, Stateful]:
        return {name: _Part(name, part, self._link) for name, part in super().parts().items()}

    def _dispatch(self, method: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Never raises `StepFailed`: the other ranks are then in mid-pass, so nothing can be saved."""
        ticket = self._link.send("call", method=method.__name__, arguments=pack_arguments(method, args))
        result = _together(self._link, partial(method, self, *args))
        self._link.wait(ticket, None)
        return result


@dataclass(frozen=True)
class _Part:
    """The same part on every rank. Its snapshot is written when all have written, inside the one commit."""

    name: str
    own: Stateful
    link: LeaderLink

    def snapshot(self) -> Snapshot:
        taken = self.link.send("snapshot", part=self.name)
        write_own = _together(self.link, self.own.snapshot)

        def write(slot: Slot) -> None:
            ticket = self.link.send("write", snapshot=taken, root=slot.root, part=slot.name)
            try:
                write_own(slot)
            finally:
                # Also after a failure here, or the others would write into a folder that is being removed.
                self.link.wait(ticket, None)

        return write

    def restore(self, slot: Slot) -> None:
        ticket = self.link.send("restore", root=slot.root, part=slot.name)
        _together(self.link, partial(self.own.restore, slot))
        self.link.wait(ticket, COLLECTIVE_SECONDS)


def _together(link: LeaderLink, call: Callable[[], T]) -> T:
    """Rank 0's part in an order. After an error the ranks are out of step, so all of them stop."""
    try:
        return link.run(call)
    except (StepCancelled, LossFailed, Diverged):
        raise
    except UserError as error:
        link.fail(error)
        raise
    except Exception as error:
        if error is link.failure:
            raise
        logger.debug("Rank 0's traceback:", exc_info=True)
        cause = error.__cause__ if isinstance(error, StepFailed) else error
        own = RunError(f"Trainer rank 0: {type(cause).__name__}: {cause}")
        raise link.fail(own, patience=_NEWS_SECONDS) from error
