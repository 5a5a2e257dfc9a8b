"""Writes that survive a kill or a power cut."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import WriteFailed


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder, and need not.
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP)):
            raise
    finally:
        os.close(descriptor)


def replace_file(path: Path, text: str) -> None:
    """Write `path` so that a reader finds the old content or the new, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    sync(partial)
    partial.replace(path)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """The error of a full disk names no file by itself."""
    try:
        yield
    except OSError as error:
        raise WriteFailed(f"Cannot write {path}: {error.strerror or error}.") from error


def link_or_copy(source: str, target: str) -> None:
    """For a file that nobody changes. A link takes no room."""
    with suppress(OSError):
        return os.link(source, target)
    shutil.copyfile(source, target)


def files_under(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())
