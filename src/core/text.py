"""Text from outside: reading it from files, and showing it in a terminal."""

import gzip
import logging
import os
import re
import shlex
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

from .errors import UserError

logger = logging.getLogger(__name__)

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_BEYOND_ASCII = re.compile(r"[^\x00-\x7f]")
# With fewer candidates, a short file is told apart more often.
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_WINDOWS = ("cp1250", "cp1251", "cp1252", "cp932", "cp936", "cp949")


def printable(text: str) -> str:
    """`text` with every character that could steer a terminal spelled out. Newlines and tabs stay."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def read_text(
    path: Path,
    encoding: str | None = None,
    *,
    notify: Callable[[str], None] = logger.warning,
    advice: str = "save it as UTF-8",
) -> str:
    """The text of a file, with `\\n` for every kind of line end. `advice` is the cure for a wrong guess."""
    import chardet

    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
    guesses = chardet.detect_all(
        content,
        ignore_threshold=True,
        max_bytes=len(content) + 1,
        include_encodings=_UNICODE + _WINDOWS,
        compat_names=False,
    )
    # A few accents fit several code pages about equally, and the Western one is the most common.
    found = max(guesses, key=lambda guess: guess["confidence"] + 0.05 * (guess["encoding"] == "cp1252"))
    if not (chosen := encoding or found["encoding"]):
        raise UserError(f"{path} is not text, but {found['mime_type']}. To use it, {advice}.")
    try:
        text = content.decode(chosen)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(chosen, "replace").count("\n") + 1
        raise UserError(
            f"{path}, line {line}: this is not {chosen}. The file is cut short, or else {advice}."
        ) from error
    if found["encoding"] == "utf-8" and not chosen.lower().startswith("utf"):
        notify(
            f"{path} looks like UTF-8, but is read as {chosen}, as asked. If letters look wrong, {advice}."
        )
    if not (encoding or chosen in _UNICODE):
        sample = _BEYOND_ASCII.search(text)
        shown = text[max(0, sample.start() - 12) : sample.end() + 12] if sample else ""
        notify(f"{path} is not UTF-8, and is read as {chosen}: {shown!r}. If letters look wrong, {advice}.")
    # Files joined with `cat` keep each part's byte-order mark.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n").lstrip("\ufeff")


def command_name() -> str:
    """How the user spells `rl`."""
    return shlex.quote(os.environ.get("RL_COMMAND", "rl"))


def command_line(args: Sequence[str]) -> str:
    return f"{command_name()} {shlex.join(args)}"
