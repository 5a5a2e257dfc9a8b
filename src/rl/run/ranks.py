"""A run's trainer ranks, as rank 0 sees them: none, children of its own, or those that torchrun started."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Coroutine, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from policy.source import ModelSource
from rl.children import module_command
from rl.config import RunConfig
from rl.run.torchrun import torchrun_seat, when_orphaned
from rlcore.errors import RunError, UserError
from trainer.distributed.seat import Seat

if TYPE_CHECKING:
    from trainer.distributed.link import LeaderLink
    from trainer.trainer import Trainer

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_EXIT_SECONDS = 10.0


def count_workers(config: RunConfig) -> tuple[int, int]:
    """In all, and on this host."""
    if (seat := torchrun_seat()) is None:
        return config.trainer.workers, config.trainer.workers
    return seat.size, int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def check_workers(config: RunConfig) -> None:
    workers, here = count_workers(config)
    if config.trainer.workers not in (1, workers):
        raise UserError(
            f"trainer.workers is {config.trainer.workers}, but torchrun started {workers}. "
            f"Pass --trainer.workers {workers}, or leave it at 1, which takes what torchrun gives."
        )
    inference, device = config.inference, config.trainer.device
    if inference.engine == "vllm" and device != "cpu":
        first = int(device.partition(":")[2] or 0)
        if here > 1 and (taken := sorted(set(range(first, first + here)) & set(inference.gpus))):
            raise UserError(
                f"The trainer's {here} workers use GPUs {first} to {first + here - 1}, and vLLM would fill "
                f"the memory of GPU {taken[0]}. Change --inference.gpus or --trainer.device."
            )


class Ranks:
    def __init__(self) -> None:
        self.status = 1
        """What the other ranks exit with. torchrun restarts a host's ranks only if one of them fails."""
        self._seat = torchrun_seat()
        self._link: LeaderLink | None = None
        self._children: list[subprocess.Popen[bytes]] = []
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        if self._seat is not None:
            when_orphaned(lambda: os.kill(os.getpid(), signal.SIGTERM))
            # At once, so that the others are told even if there turns out to be nothing to train.
            self._join()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, UserError):
            self.status = 2
        self._cleanup.close()

    def start(self, workers: int) -> None:
        """Start the other ranks, unless torchrun has. They import torch while this process does."""
        if self._seat is not None or workers == 1:
            return
        folder = Path(tempfile.mkdtemp(prefix="rl-ranks-"))
        self._cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        self._cleanup.enter_context(_on_loopback())
        self._cleanup.callback(self._end_children)
        self._seat = Seat(0, workers, 0, folder / "store")
        for rank in range(1, workers):
            # A session of its own, so that the terminal's signals reach only rank 0.
            command = module_command("rl.rank_child")
            child = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
            self._children.append(child)
            orders = {"rank": rank, "size": workers, "file": str(self._seat.file), "parent": os.getpid()}
            assert child.stdin is not None
            with suppress(BrokenPipeError):
                os.write(child.stdin.fileno(), json.dumps(orders).encode() + b"\n")

    def trainer(self, config: RunConfig, source: ModelSource, threads: int, scratch: Path) -> "Trainer":
        from trainer.trainer import Trainer

        arguments: dict[str, Any] = {
            "config": config.trainer,
            "source": source,
            "max_steps": config.max_steps,
            "seed": config.seed,
            "micro_batch_size": config.orchestrator.micro_batch_size,
            "algorithm": config.algorithm,
        }
        if self._seat is None:
            return Trainer(**arguments)
        from trainer.distributed.leader import Leader
        from trainer.distributed.setup import Setup

        landmark = scratch.absolute() / f"ranks-{uuid.uuid4().hex}"
        scratch.mkdir(exist_ok=True)
        landmark.touch()
        setup = Setup(**arguments, threads=threads, landmark=landmark)
        return Leader(setup, self._seat, self._link or self._join())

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
        from trainer.distributed.link import LeaderLink
        from trainer.distributed.meeting import meet, part

        assert self._seat is not None
        self._cleanup.callback(part)
        self._link = link = LeaderLink(meet(self._seat, self._check_children))
        self._cleanup.callback(lambda: link.close(self.status))
        # A frozen one would keep this process in a collective.
        link.on_failure.append(self._kill_children)
        return link

    def _check_children(self) -> None:
        for rank, child in enumerate(self._children, start=1):
            if child.poll() is not None:
                raise RunError(f"Trainer rank {rank} ended as it started, with status {child.returncode}.")

    def _kill_children(self) -> None:
        # They hold nothing that rank 0 has not waited for, and ignore gentler signals.
        for child in self._children:
            child.kill()

    def _end_children(self) -> None:
        self._kill_children()
        for child in self._children:
            with suppress(subprocess.TimeoutExpired):
                child.communicate(timeout=_EXIT_SECONDS)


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
