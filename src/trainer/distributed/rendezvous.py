"""How the ranks find each other."""

import os
import time
import uuid
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import FileStore, PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from ...core.errors import RunError
from .rank import RankInfo

JOIN_SECONDS = 600.0
COLLECTIVE_SECONDS = 1800.0
"""The slowest rank may be loading a large model from a shared disk."""
SILENCE_SECONDS = 120.0
"""The link has a thread of its own, so only a frozen rank or a cut network is silent for this long."""


def init_process_groups(rank_info: RankInfo, check: Callable[[], None] = lambda: None) -> dist.ProcessGroup:
    """Make the default group, and return a second one for the link. `check` raises if waiting is useless."""
    try:
        store = _open_store(rank_info)
        give_up = time.monotonic() + JOIN_SECONDS

        def pause(missing: str) -> None:
            check()
            if time.monotonic() > give_up:
                raise RunError(f"Trainer rank {missing} has not joined in {JOIN_SECONDS:g} s.")
            time.sleep(0.02)

        launch = (
            _welcome(store, rank_info.world_size, pause)
            if rank_info.rank == 0
            else _ask(store, rank_info.rank, pause)
        )
        store = PrefixStore(launch, store)
        # Now, while all are known to be here: making a gloo group does not notice that a rank has gone.
        deadline, silence = timedelta(seconds=COLLECTIVE_SECONDS), timedelta(seconds=SILENCE_SECONDS)
        dist.init_process_group(
            "gloo", store=store, rank=rank_info.rank, world_size=rank_info.world_size, timeout=deadline
        )
        link: dist.ProcessGroup = dist.new_group(backend="gloo", timeout=silence)
        return link
    except RuntimeError as error:
        raise RunError(
            f"The trainer's ranks cannot reach each other: {str(error).splitlines()[0]}\n"
            "Between hosts, set GLOO_SOCKET_IFNAME to the network interface that joins them."
        ) from error


def destroy_process_groups() -> None:
    """Free this process to join other ranks."""
    if dist.is_initialized():
        dist.destroy_process_group()


def _open_store(rank_info: RankInfo) -> Store:
    if rank_info.store_file is not None:
        return FileStore(str(rank_info.store_file))
    is_host = rank_info.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    return TCPStore(
        os.environ["MASTER_ADDR"],
        int(os.environ["MASTER_PORT"]),
        is_master=is_host,
        timeout=timedelta(seconds=JOIN_SECONDS),
        wait_for_workers=False,
        multi_tenant=True,
    )


# torchrun's store outlives a restart, with the addresses of dead ranks in it, and its nodes do not agree on
# the number of restarts. So each launch gets a fresh prefix, which a rank learns by asking with a fresh word.
def _welcome(store: Store, size: int, pause: Callable[[str], None]) -> str:
    launch = f"rl/{uuid.uuid4().hex}"
    answered: set[str] = set()
    while missing := [rank for rank in range(1, size) if not store.check([f"{launch}/joined/{rank}"])]:
        for key in (f"rl/asks/{rank}" for rank in missing):
            if store.check([key]) and (word := store.get(key).decode()) not in answered:
                store.set(f"rl/answers/{word}", launch)
                answered.add(word)
        pause(", ".join(map(str, missing)))
    return launch


def _ask(store: Store, rank: int, pause: Callable[[str], None]) -> str:
    word = uuid.uuid4().hex
    store.set(f"rl/asks/{rank}", word)
    while not store.check([f"rl/answers/{word}"]):
        pause("0")
    launch = store.get(f"rl/answers/{word}").decode()
    store.set(f"{launch}/joined/{rank}", "")
    return launch
