"""A run's trainer ranks, which are children of rank 0 or processes that torchrun started."""

import logging
import os
import shutil
import signal
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ..core.concurrency import run_in_thread
from ..core.errors import RunError, UserError
from ..core.memory import heavy_imports, tune_memory
from ..core.processes import STOP_SIGNALS, Child
from ..model.files.source import ModelSource
from ..trainer.distributed.rank import RankInfo
from .config import RunConfig

if TYPE_CHECKING:
    from ..trainer.distributed.link import LeaderLink
    from ..trainer.trainer import Trainer

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_ORPHAN_SECONDS = 2
"""For a rank to notice by itself that rank 0 has gone, and to remove the folder where they met."""

_POLL_SECONDS = 0.25

# torchrun signals a host's ranks as soon as one fails, and rank 0 has yet to say what went wrong.
_LAST_WORDS_SECONDS = 2.0


def count_workers(config: RunConfig) -> tuple[int, int]:
    """In all, and on this host."""
    if (rank_info := torchrun_rank()) is None:
        return config.trainer.workers, config.trainer.workers
    return rank_info.world_size, int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def check_workers(config: RunConfig) -> None:
    workers, _ = count_workers(config)
    if config.trainer.workers not in (1, workers):
        raise UserError(
            f"trainer.workers is {config.trainer.workers}, but torchrun started {workers}. "
            f"Pass --trainer.workers {workers}, or leave it at 1, which takes what torchrun gives."
        )


class Ranks:
    def __init__(self) -> None:
        self.status = 1
        """What the other ranks exit with. torchrun restarts a host's ranks only if one of them fails."""
        self._rank_info = torchrun_rank()
        self._link: LeaderLink | None = None
        self._children: list[Child] = []
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        if self._rank_info is not None:
            _when_torchrun_dies(lambda: os.kill(os.getpid(), signal.SIGTERM))
            # At once, so that the others are told even if there turns out to be nothing to train.
            self._join()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, UserError):
            self.status = 2
        self._cleanup.close()

    def start(self, workers: int) -> None:
        """Start the other ranks, unless torchrun has. They import torch while this process does."""
        if self._rank_info is not None or workers == 1:
            return
        folder = Path(tempfile.mkdtemp(prefix="rl-ranks-"))
        self._cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        self._cleanup.enter_context(_on_loopback())
        self._cleanup.callback(self._end_children)
        self._rank_info = RankInfo(0, workers, 0, folder / "store")
        for rank in range(1, workers):
            arguments = {"rank": rank, "world_size": workers, "store_file": self._rank_info.store_file}
            self._children.append(Child(f"{__name__}:follow_as_child", arguments, grace=_ORPHAN_SECONDS))

    def trainer(
        self,
        config: RunConfig,
        source: ModelSource,
        threads: int,
        scratch: Path,
        teacher: ModelSource | None = None,
    ) -> "Trainer":
        from ..trainer.trainer import Trainer

        arguments: dict[str, Any] = {
            "config": config.trainer,
            "source": source,
            "teacher": teacher,
            "max_steps": config.max_steps,
            "seed": config.seed,
            "micro_batch_size": config.orchestrator.micro_batch_size,
            "algorithm": config.algorithm,
        }
        if self._rank_info is None:
            return Trainer(**arguments)
        from ..trainer.distributed.follower import Setup
        from ..trainer.distributed.leader import Leader

        marker_file = scratch.absolute() / f"ranks-{uuid.uuid4().hex}"
        scratch.mkdir(exist_ok=True)
        marker_file.touch()
        setup = Setup(**arguments, threads=threads, marker_file=marker_file)
        return Leader(setup, self._rank_info, self._link or self._join())

    async def guard(self, work: Coroutine[Any, Any, None]) -> None:
        """End `work` as soon as a rank is lost: without its shards, nothing can be trained or saved."""
        if (link := self._link) is None:
            return await work
        import asyncio  # Here, so that --dry-run does not wait for it.

        task, loop = asyncio.create_task(work), asyncio.get_running_loop()

        def cancel() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(task.cancel)

        link.on_failure.append(cancel)
        try:
            await task
        except asyncio.CancelledError:
            if link.failure is None:
                raise
            raise link.failure from None

    def _join(self) -> "LeaderLink":
        from ..trainer.distributed.link import LeaderLink
        from ..trainer.distributed.rendezvous import destroy_process_groups, init_process_groups

        assert self._rank_info is not None
        self._cleanup.callback(destroy_process_groups)
        self._link = link = LeaderLink(init_process_groups(self._rank_info, self._check_children))
        self._cleanup.callback(lambda: link.close(self.status))
        # A frozen one would keep this process in a collective.
        link.on_failure.append(self._kill_children)
        return link

    def _check_children(self) -> None:
        for rank, child in enumerate(self._children, start=1):
            if child.wait(0) is not None:
                raise RunError(
                    f"Trainer rank {rank} {child.ending} as it started. {child.error or ''}".strip()
                )

    def _kill_children(self) -> None:
        # They hold nothing that rank 0 has not waited for, and ignore gentler signals.
        for child in self._children:
            child.kill()

    def _end_children(self) -> None:
        for child in self._children:
            child.stop()


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Neither gloo nor NCCL asks who connects, and by default they listen on the host's public address."""
    before = {name: os.environ.get(name) for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")}
    os.environ.update(dict.fromkeys(before, _LOOPBACK))
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value


def torchrun_rank() -> RankInfo | None:
    """None also for torchrun's only process, which has nobody to init_process_groups."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return None
    return RankInfo(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_RANK"]))


def _when_torchrun_dies(act: Callable[[], None]) -> None:
    """Killed outright, it cannot end its ranks. They are not our children, so they have no watchdog."""
    torchrun = os.getppid()

    def watch() -> None:
        while os.getppid() == torchrun:
            time.sleep(_POLL_SECONDS)
        act()

    run_in_thread(watch)


def follow_as_child(rank: int, world_size: int, store_file: str) -> None:
    _follow(RankInfo(rank, world_size, rank, Path(store_file)))


def follow_under_torchrun() -> bool:
    """Be one of torchrun's further ranks until the run has ended well. False if this process is none."""
    if (rank_info := torchrun_rank()) is None or rank_info.rank == 0:
        return False
    _when_torchrun_dies(partial(_leave, rank_info, 1))
    _follow(rank_info)
    return True


def _follow(rank_info: RankInfo) -> None:
    tune_memory()
    with heavy_imports():
        from ..trainer.distributed.follower import follow_rank_0
        from ..trainer.distributed.link import FollowerLink
        from ..trainer.distributed.rendezvous import destroy_process_groups, init_process_groups

    link = FollowerLink(init_process_groups(rank_info), partial(_leave, rank_info))
    for number in STOP_SIGNALS:
        # Rank 0 decides when to stop. It may be on a host that was not signalled.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, frame: link.tell(signalled=True))
    logging.getLogger("rl").setLevel(logging.ERROR)  # Rank 0 gives the same notices.
    follow_rank_0(rank_info, link)
    destroy_process_groups()


def _leave(rank_info: RankInfo, status: int) -> None:
    if rank_info.store_file is not None:
        shutil.rmtree(rank_info.store_file.parent, ignore_errors=True)
    else:
        time.sleep(_LAST_WORDS_SECONDS)
    # The main thread may be inside a collective that will never end.
    os._exit(status)
