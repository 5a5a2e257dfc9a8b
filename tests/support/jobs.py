"""Jobs for a real `Supervisor`, which need no torch."""

import os
import signal

from rl.core.errors import UserError


def signal_the_supervisor(logs, number, status):
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])
    os.kill(os.getppid(), number)
    assert signal.sigtimedwait([number], 60)
    return status


def refuse(logs):
    raise UserError("a mistake")


def die(logs):
    os.kill(os.getpid(), signal.SIGKILL)
