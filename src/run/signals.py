"""Turns stop signals into a request that the loop can act on."""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, Self

from ..core.processes import STOP_SIGNALS


class StopSignals:
    """Until `arm` there is nothing to save, so any signal quits. After it, only a second Ctrl-C does."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self.before_quitting: Callable[[], None] = lambda: None
        self._request_stop: Callable[[signal.Signals], None] | None = None
        self._interrupts = 0
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.getsignal(number) for number in STOP_SIGNALS}
            # Under nohup, a hang-up must stay ignored.
            if self._previous[signal.SIGHUP] == signal.SIG_IGN:
                del self._previous[signal.SIGHUP]
        self._install()
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def arm(self, request_stop: Callable[[signal.Signals], None]) -> None:
        self._request_stop = request_stop
        # Again, since a library that the user's code imported may have put in its own handlers.
        self._install()

    def _install(self) -> None:
        for number in self._previous:
            signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._interrupts += number == signal.SIGINT
        if self._request_stop is None or self._interrupts > 1:
            self._quit(number)
        elif self.received is None:
            self.received = signal.Signals(number)
            with suppress(RuntimeError):  # The loop has closed, so the run is over already.
                self._request_stop(self.received)

    def _quit(self, number: int) -> None:
        # Not by an exception: one raised inside an import or a finaliser can be swallowed.
        try:
            self.before_quitting()
        finally:
            # Last, so that the live view cannot draw over it.
            with suppress(OSError):
                os.write(2, f"Stopped by {signal.Signals(number).name}, without saving.\n".encode())
            os._exit(128 + number)
