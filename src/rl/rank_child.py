"""The life of a trainer rank other than 0, whether `rl` or torchrun started it."""

import json
import logging
import os
import shutil
import signal
import sys
import time
from functools import partial
from pathlib import Path

from rl._packages import PACKAGES
from rl.run.torchrun import torchrun_seat, when_orphaned
from rlcore.errors import RunError
from rlcore.heap import tune_memory
from rlcore.signals import STOP_SIGNALS
from trainer.distributed.seat import Seat

# torchrun signals a host's ranks as soon as one fails, and rank 0 has yet to say what went wrong.
_LAST_WORDS_SECONDS = 2.0


def main() -> int:
    """A child of `rl`, with its orders on stdin."""
    tune_memory()
    # A scheduler signals every process of a job, and rank 0 needs the others in order to save.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    orders = json.loads(sys.stdin.readline() or sys.exit())
    seat = Seat(orders["rank"], orders["size"], orders["rank"], Path(orders["file"]))
    try:
        _follow(seat, orders["parent"])
    except RunError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


def follow_under_torchrun() -> bool:
    """Be one of torchrun's further ranks until the run has ended well. False if this process is none."""
    if (seat := torchrun_seat()) is None or seat.rank == 0:
        return False
    _follow(seat, os.getppid())
    return True


def _follow(seat: Seat, parent: int) -> None:
    leave = partial(_leave, seat)
    when_orphaned(partial(leave, 1), parent)

    from trainer.distributed.follower import obey
    from trainer.distributed.link import FollowerLink
    from trainer.distributed.meeting import meet, part

    link = FollowerLink(meet(seat), leave)
    for number in STOP_SIGNALS:
        # Rank 0 decides when to stop. It may be on a host that was not signalled.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, frame: link.tell(signalled=True))
    for name in PACKAGES:
        # Rank 0 gives the same notices.
        logging.getLogger(name).setLevel(logging.ERROR)
    obey(seat, link)
    part()


def _leave(seat: Seat, status: int) -> None:
    if seat.file is not None:
        shutil.rmtree(seat.file.parent, ignore_errors=True)
    else:
        time.sleep(_LAST_WORDS_SECONDS)
    # The main thread may be inside a collective that will never end.
    os._exit(status)
