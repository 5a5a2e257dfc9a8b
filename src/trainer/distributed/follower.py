"""A rank other than 0: it repeats rank 0's calls on a trainer of its own."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from rlcore.disk import sync
from rlcore.errors import RunError, UserError
from rlcore.stateful import Slot, Snapshot
from trainer.distributed.link import FollowerLink, Message
from trainer.distributed.seat import Seat
from trainer.distributed.setup import Setup
from trainer.distributed.sharded import AgreedEvent, ShardedTeam
from trainer.distributed.wire import unpack_samples
from trainer.errors import StepCancelled, StepFailed
from trainer.trainer import Trainer

# A network file system may take a while to show another host's new file.
_LANDMARK_SECONDS = 10.0


def obey(seat: Seat, link: FollowerLink) -> None:
    """The link bounds every wait here: it ends the process when rank 0 says so, dies or falls silent."""
    with _reporting(link):
        order = link.orders.get()
        while order["verb"] == "start":
            follower = _Follower(Setup.model_validate_json(order["setup"]), seat, link)
            link.tell(done=order["ticket"])
            while (order := link.orders.get())["verb"] not in ("start", "exit"):
                follower.carry_out(order)
        return
    # After a failure, until rank 0 has heard of it.
    while link.orders.get()["verb"] != "exit":
        pass


class _Follower:
    def __init__(self, setup: Setup, seat: Seat, link: FollowerLink) -> None:
        torch.set_num_threads(setup.threads)
        self._link = link
        self._sharded = ShardedTeam(seat, setup.config.device)
        _require_shared(setup.landmark)
        self._trainer = Trainer(**setup.trainer_arguments(), team=self._sharded)
        self._snapshots: dict[int, Snapshot] = {}

    def carry_out(self, order: Message) -> None:
        match order["verb"]:
            case "step":
                cancelled = AgreedEvent(self._sharded, threading.Event())
                with suppress(StepCancelled):
                    self._trainer.step(unpack_samples(order["samples"]), order["step"], cancelled)
            case "rescore":
                self._trainer.rescore(*order["arguments"])
            case "write_weights":
                self._trainer.write_weights(Path(order["folder"]))
                self._link.tell(done=order["ticket"])
            case "snapshot":
                # The other parts are the same on every rank, and rank 0 writes them.
                if order["part"] in ("trainer", "optimizer"):
                    self._snapshots[order["ticket"]] = self._trainer.parts()[order["part"]].snapshot()
            case "write":
                threading.Thread(target=self._write, args=(order,), daemon=True).start()
            case "restore":
                self._trainer.parts()[order["part"]].restore(Slot(Path(order["root"]), order["part"]))
                self._link.tell(done=order["ticket"])
            case verb:
                raise RunError(f"Unknown order {verb}. Install the same release of rl on every host.")

    def _write(self, order: Message) -> None:
        with _reporting(self._link):
            if write := self._snapshots.pop(order["snapshot"], None):
                slot = Slot(Path(order["root"]), order["part"])
                write(slot)
                # Rank 0 cannot flush what another host has cached.
                for folder in (slot.root / "model", slot.state):
                    for file in folder.glob(self._sharded.file_name("*")):
                        sync(file)
            self._link.tell(done=order["ticket"])


def _require_shared(landmark: Path) -> None:
    deadline = time.monotonic() + _LANDMARK_SECONDS
    while not landmark.exists():
        if time.monotonic() > deadline:
            raise UserError(
                f"{socket.gethostname()} does not see what rank 0 writes in {landmark.parent}. Every rank "
                "writes its share of the weights, so put --output-dir on a shared file system."
            )
        time.sleep(0.1)


@contextmanager
def _reporting(link: FollowerLink) -> Iterator[None]:
    try:
        yield
    except (UserError, RunError, StepFailed) as error:
        link.tell(failed=str(error), is_users=isinstance(error, UserError))
    except Exception as error:
        link.tell(failed=f"{type(error).__name__}: {error}", is_users=False)
