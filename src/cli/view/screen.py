"""A few lines that stay at the foot of the terminal, below whatever else is printed.

No terminal mode is left changed between two writes, and the cursor rests on a fresh line. So there is
nothing to restore, even after `os._exit` or a kill. rich's `Live` hides the cursor, and breaks up the
progress bars of downloads.
"""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, TextIO, cast

from rich.console import Console
from rich.text import Text

logger = logging.getLogger(__name__)

Content = Callable[[int, int], Sequence[Text]]
"""The lines to show, given the columns and rows that they may take."""

_FRAME_SECONDS = 0.25
_QUIET_SECONDS = 0.1
# From the second column, since tmux copies a screen that is erased from its corner into the scrollback.
_ERASE = "\r\x1b[{}A \x1b[J\r"
# Should the terminal take a character for wider than we do, a wrapped line would escape the next erase.
_UNWRAPPED = "\x1b[?7l{}\x1b[?7h"


class Screen:
    def __init__(self, content: Content) -> None:
        self.content = content
        self._stdout, self._stderr = sys.stdout, sys.stderr
        self._console = Console(file=self._stdout, legacy_windows=False)
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._process = os.getpid()
        self._rows = 0
        self._frame: list[tuple[Text, str]] = []
        self._line_is_open = False
        self._last_output = 0.0
        sys.stdout = cast(TextIO, _Above(self._stdout, self))
        if self._stderr.isatty():
            sys.stderr = cast(TextIO, _Above(self._stderr, self))
        threading.Thread(target=self._refresh, name="screen", daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._erase()
            sys.stdout, sys.stderr = self._stdout, self._stderr

    def write_above(self, stream: TextIO, text: str) -> int:
        # A fork may have been made while the lock was held.
        if not text or self._closed.is_set() or os.getpid() != self._process:
            return stream.write(text)
        with self._lock:
            self._erase()
            written = stream.write(text)
            stream.flush()
            self._line_is_open = not text.endswith(("\n", "\r"))
            self._last_output = time.monotonic()
            return written

    def restore(self) -> None:
        """Put the last frame back after a message, so that the view does not blink."""
        with self._lock:
            # Another's line is unfinished, as that of a progress bar is.
            if self._closed.is_set() or self._line_is_open:
                return
            if not self._is_in_foreground():
                self._rows = 0
                return
            text = _UNWRAPPED.format("".join(f"{rendered}\n" for _, rendered in self._frame))
            self._send((_ERASE.format(self._rows) if self._rows else "") + text)
            self._rows = len(self._frame)

    def draw(self) -> None:
        columns, rows = os.get_terminal_size(self._stdout.fileno())
        lines = self.content(max(1, (columns or 80) - 1), max(1, (rows or 24) - 2))
        frame = [(line, self._render(line)) for line in lines]
        with self._lock:
            self._frame = frame
            # Between two bars of a download, the line is closed for an instant.
            if self._rows or time.monotonic() - self._last_output > _QUIET_SECONDS:
                self.restore()

    def _refresh(self) -> None:
        try:
            while not self._closed.wait(_FRAME_SECONDS):
                self.draw()
        except Exception:
            logger.debug("The live view has stopped.", exc_info=True)

    def _render(self, line: Text) -> str:
        # Most lines change only once a step.
        for earlier, rendered in self._frame:
            if earlier is line:
                return rendered
        with self._console.capture() as capture:
            self._console.print(line, end="", soft_wrap=True)
        return capture.get()

    def _is_in_foreground(self) -> bool:
        with suppress(OSError):
            return os.tcgetpgrp(self._stdout.fileno()) == os.getpgrp()
        return True

    def _erase(self) -> None:
        if self._rows and self._is_in_foreground():
            self._send(_ERASE.format(self._rows))
        self._rows = 0

    def _send(self, text: str) -> None:
        with suppress(OSError, ValueError):
            self._stdout.write(text)
            self._stdout.flush()


class _Above:
    """Stands in for stdout or stderr, so that a plug-in's `print` lands above the view."""

    def __init__(self, stream: TextIO, screen: Screen) -> None:
        self._stream, self._screen = stream, screen

    def write(self, text: str) -> int:
        return self._screen.write_above(self._stream, text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
