"""Text from outside: reading it from files, and showing it in a terminal."""

import codecs
import gzip
import io
import logging
import os
import re
import shlex
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from .errors import UserError

logger = logging.getLogger(__name__)

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a spreadsheet or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF file",
    b"\x1f\x8b": "gzip-compressed, though its name does not end in .gz",
}
_CHUNK = 1 << 20
# What other code pages turn into when they are read as Windows-1252, and Western text does not hold.
_NOT_WESTERN = re.compile(
    r"[^\x00-\x7f\xa0]{4}"
    r"|[a-z][À-ÖØ-ÞŠŒŽŸ]"
    r"|[^\W\d][¡-¬¯-³µ¶\xb8-¿†‡‰\u02dc][^\W\d]"
    r"|[\ufffd\u0192\u201a\u02c6¤¦¨¯\xb8]"
    r"|(?<![^\W\d])[À-ÖØ-öø-ÿ]{3,}(?![^\W\d])"
    r"|[¡-¨®-±\xb4-¹»-¿][¡-©¯-±\xb4-¹¼-¿]"
)


def printable(text: str) -> str:
    """`text` with every character that could steer a terminal spelled out. Newlines and tabs stay."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def read_text(path: Path) -> str:
    """The text of a file in UTF-8, UTF-16, UTF-32 or Windows-1252, with `\\n` for every kind of line end."""
    with _open_bytes(path) as file:
        # Read once, because a pipe cannot be read again.
        content = io.BytesIO(file.read())
    encoding = _detect(content, path)
    content.seek(0)
    return io.TextIOWrapper(content, encoding).read().lstrip("\ufeff")


def detect_encoding(path: Path) -> str:
    """The encoding in which the whole file reads, found without holding the file in memory."""
    with _open_bytes(path) as file:
        return _detect(file, path)


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    with _open_bytes(path) as file:
        yield io.TextIOWrapper(file, encoding)


@contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield cast(IO[bytes], file)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def _detect(file: IO[bytes], path: Path) -> str:
    head = file.read(4096)
    for signature, kind in _NOT_TEXT.items():
        if head.startswith(signature):
            raise UserError(f"{path} is not text: it is {kind}. Save it as plain text, such as CSV UTF-8.")
    declared = next((name for mark, name in _MARKS if head.startswith(mark)), None) or _unmarked_utf16(head)
    line = _first_undecodable_line(file, declared or "utf-8")
    if line is None:
        return declared or "utf-8"
    if declared:
        name = declared.removesuffix("-sig").upper()
        raise UserError(
            f"{path}, line {line}: the file begins as {name}, but here it is cut short or is not."
        )
    _require_western(file, path, line)
    logger.warning(
        "%s is not UTF-8 (line %d), so it is read as Windows-1252. If letters look wrong, save it as UTF-8.",
        path,
        line,
    )
    return "cp1252"


def _unmarked_utf16(head: bytes) -> str | None:
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) < max(2, len(head) // 16) or min(even, odd) * 4 > max(even, odd):
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


def _first_undecodable_line(file: IO[bytes], encoding: str) -> int | None:
    file.seek(0)
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    while True:
        chunk, state = file.read(_CHUNK), decoder.getstate()
        try:
            line += decoder.decode(chunk, final=not chunk).count("\n")
        except UnicodeDecodeError:
            decoder.setstate(state)
            decoder.errors = "replace"
            return line + decoder.decode(chunk, final=True).partition("\ufffd")[0].count("\n")
        if not chunk:
            return None


def _require_western(file: IO[bytes], path: Path, first_bad_line: int) -> None:
    """Refuse other code pages: a few words do not tell them apart, and a wrong guess gets trained on."""
    file.seek(0)
    for number, raw in enumerate(iter(lambda: file.readline(_CHUNK), b""), 1):
        if raw.isascii():
            continue
        if _NOT_WESTERN.search(raw.decode("cp1252", "replace")) and not _is_utf8(raw):
            raise UserError(
                f"{path}, line {number}: the encoding is not UTF-8, UTF-16 or Windows-1252, and others "
                'cannot be told apart safely. Save the file as UTF-8 (in Excel, "CSV UTF-8").'
            )
        if _is_utf8(raw):
            raise UserError(
                f"{path}, line {first_bad_line}: this line is not UTF-8, though line {number} is. "
                "The file mixes encodings or is cut short. Save all of it as UTF-8."
            )


def _is_utf8(raw: bytes) -> bool:
    try:
        raw.decode()
    except UnicodeDecodeError:
        return False
    return True


def command_name() -> str:
    """How the user spells `rl`."""
    return shlex.quote(os.environ.get("RL_COMMAND", "rl"))


def command_line(args: Sequence[str]) -> str:
    return f"{command_name()} {shlex.join(args)}"
