"""A rank other than 0: it repeats rank 0's calls on a trainer of its own."""

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel

from ...core.concurrency import run_in_thread
from ...core.config import ModelConfig
from ...core.disk import sync
from ...core.errors import RunError, UserError
from ...core.stateful import Slot, Snapshot
from ...model.files.source import ModelSource, resolve_model
from ..config import AlgorithmName, TrainerConfig
from ..errors import Diverged, LossFailed, StepCancelled, StepFailed
from ..trainer import Trainer
from .fsdp import FSDPCommunicator
from .link import FollowerLink, Message
from .rank import RankInfo
from .wire import unpack_arguments

# A network file system may take a while to show another host's new file.
_MARKER_SECONDS = 10.0


class Setup(BaseModel, frozen=True):
    """Rank 0 sends it, so no other rank reads a config file."""

    config: TrainerConfig
    source: ModelSource
    teacher: ModelSource | None
    max_steps: int | None
    seed: int
    micro_batch_size: int | None
    algorithm: AlgorithmName
    threads: int
    marker_file: Path
    """A file that rank 0 has just made in the run's folder."""

    def trainer_arguments(self) -> dict[str, Any]:
        names = ("config", "max_steps", "seed", "micro_batch_size", "algorithm")
        sources = {"source": _found_here(self.source), "teacher": self.teacher and _found_here(self.teacher)}
        return {**sources, **{name: getattr(self, name) for name in names}}


def _found_here(source: ModelSource) -> ModelSource:
    """A host may have a cache of its own for models from the hub."""
    if source.path.is_dir():
        return source
    if source.is_folder:
        raise UserError(f"This host cannot see the model in {source.path}. Put it on a shared file system.")
    return replace(source, path=resolve_model(ModelConfig(name=source.name, revision=source.pin)).path)


def follow_rank_0(rank_info: RankInfo, link: FollowerLink) -> None:
    """The link bounds every wait here: it ends the process when rank 0 says so, dies or falls silent."""
    with _reporting(link):
        order = link.orders.get()
        while order["verb"] == "start":
            follower = _Follower(Setup.model_validate_json(order["setup"]), rank_info, link)
            link.tell(done=order["ticket"])
            while (order := link.orders.get())["verb"] not in ("start", "exit"):
                follower.carry_out(order)
        return
    # After a failure, until rank 0 has heard of it.
    while link.orders.get()["verb"] != "exit":
        pass


class _Follower:
    def __init__(self, setup: Setup, rank_info: RankInfo, link: FollowerLink) -> None:
        torch.set_num_threads(setup.threads)
        self._link = link
        self._communicator = FSDPCommunicator(rank_info, setup.config.device)
        _require_shared(setup.marker_file)
        self._trainer = Trainer(**setup.trainer_arguments(), communicator=self._communicator)
        self._snapshots: dict[int, Snapshot] = {}

    def carry_out(self, order: Message) -> None:
        match order["verb"]:
            case "call":
                method = getattr(Trainer, order["method"])
                # All ranks come to these together, and rank 0 acts on them.
                with suppress(StepCancelled, LossFailed, Diverged):
                    method(self._trainer, *unpack_arguments(method, order["arguments"]))
                self._link.tell(done=order["ticket"])
            case "snapshot":
                # The other parts are the same on every rank, and rank 0 writes them.
                if order["part"] in ("trainer", "optimizer"):
                    self._snapshots[order["ticket"]] = self._trainer.parts()[order["part"]].snapshot()
            case "write":
                run_in_thread(partial(self._write, order))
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
                    for file in folder.glob(self._communicator.file_name("*")):
                        sync(file)
            self._link.tell(done=order["ticket"])


def _require_shared(marker_file: Path) -> None:
    deadline = time.monotonic() + _MARKER_SECONDS
    while not marker_file.exists():
        if time.monotonic() > deadline:
            raise UserError(
                f"{socket.gethostname()} does not see what rank 0 writes in {marker_file.parent}. Every rank "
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
