import time
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from rl.trainer.distributed.rendezvous import _ask, _welcome


def test_ranks_that_restart_on_a_used_store_agree_on_a_new_prefix():
    store, prefixes = dist.HashStore(), []
    deadline = time.monotonic() + 30

    def pause(missing):
        assert time.monotonic() < deadline
        time.sleep(0.001)

    for late_rank in (0, 1, 2):

        def join(rank, late_rank=late_rank):
            time.sleep(0.05 * (rank == late_rank))
            return _ask(store, rank, pause) if rank else _welcome(store, 3, pause)

        with ThreadPoolExecutor(3) as pool:
            [prefix] = set(pool.map(join, range(3)))
        prefixes.append(prefix)
    assert len(set(prefixes)) == 3
