"""Where our log records go: the terminal, and a run's `logs/rl.log`."""

import logging
import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from ...core.text import printable
from ..terminal import show

if TYPE_CHECKING:
    from .screen import Content, Screen

_STYLES = {logging.DEBUG: "dim", logging.WARNING: "yellow", logging.ERROR: "bold red"}
_PREFIXES = {logging.WARNING: "Note: ", logging.ERROR: "Error: "}
_FILE_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s")


class Logs(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._terminal_level = logging.INFO
        self._progress_on_stdout = False
        self._file: TextIO | None = None
        self._before_file: deque[str] = deque(maxlen=1000)
        self._screen: Screen | None = None
        self._settings_notices: set[str] = set()

    def show_progress(self, level: str) -> None:
        """From here on stdout carries progress. Other commands keep it for their result."""
        self._terminal_level = logging.getLevelNamesMapping()[level.upper()]
        self._progress_on_stdout = True

    def show_run(self, level: str) -> None:
        self.show_progress(level)
        self.show_activity("Loading the model and the problems")

    def show_activity(self, label: str) -> None:
        """On a terminal, say what is being waited for, until something else is shown."""
        if self._is_live:
            from .widgets import Activity

            self.show_live(Activity(label))

    def show_live(self, content: "Content") -> None:
        if self._screen is not None:
            self._screen.content = content
        elif self._is_live:
            from .screen import Screen

            self._screen = Screen(content)

    def end_live(self) -> None:
        if self._screen is not None:
            self._screen.close()
            self._screen = None

    @property
    def _is_live(self) -> bool:
        return self._progress_on_stdout and self._terminal_level <= logging.INFO and _can_show_live()

    def write_to(self, path: Path) -> None:
        """Append everything to `path`, beginning with what was logged before the run had a folder."""
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("a", encoding="utf-8", buffering=1)
        self._file.writelines(self._before_file)

    def emit(self, record: logging.LogRecord) -> None:
        # A launch merges its settings more than once.
        if record.name.startswith("rl.cli.settings."):
            if record.getMessage() in self._settings_notices:
                return
            self._settings_notices.add(record.getMessage())
        if record.levelno >= self._terminal_level:
            stream = (
                sys.stdout if self._progress_on_stdout and record.levelno < logging.WARNING else sys.stderr
            )
            text = _PREFIXES.get(record.levelno, "") + self.format(record)
            show(text, _STYLES.get(record.levelno, ""), stream=stream)
            if screen := self._screen:
                screen.restore()
        line = printable(_FILE_FORMAT.format(record)) + "\n"
        if self._file is None:
            self._before_file.append(line)
        else:
            with suppress(OSError, ValueError):
                self._file.write(line)

    def close(self) -> None:
        self.end_live()
        if self._file is not None:
            with suppress(OSError):
                self._file.close()
        super().close()


def _can_show_live() -> bool:
    """Whether stdout is a terminal that can move its cursor and draw curves."""
    stream = sys.stdout
    is_unicode = (getattr(stream, "encoding", None) or "").lower().startswith("utf")
    return is_unicode and stream.isatty() and os.environ.get("TERM", "dumb") not in ("dumb", "unknown", "")


@contextmanager
def capture_logs() -> Iterator[Logs]:
    logs = Logs()
    logger = logging.getLogger("rl")
    logger.addHandler(logs)
    logger.setLevel(logging.DEBUG)
    # A plug-in's basicConfig would otherwise print every record again, raw.
    logger.propagate = False
    try:
        yield logs
    finally:
        logger.removeHandler(logs)
        logger.setLevel(logging.NOTSET)
        logger.propagate = True
        logs.close()
