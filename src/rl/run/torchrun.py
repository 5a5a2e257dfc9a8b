"""Being one of the processes that torchrun started."""

import os
import threading
import time
from collections.abc import Callable

from trainer.distributed.seat import Seat

_POLL_SECONDS = 0.25


def torchrun_seat() -> Seat | None:
    """None also for torchrun's only process, which has nobody to meet."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return None
    return Seat(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_RANK"]))


def when_orphaned(act: Callable[[], None], parent: int | None = None) -> None:
    """A launcher that is killed outright cannot end its ranks."""
    parent = parent or os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        act()

    threading.Thread(target=watch, name="orphan watch", daemon=True).start()
