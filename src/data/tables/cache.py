"""Arrow copies of data files, named by content, so that an edited file can never meet its old copy."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import datasets
import pyarrow as pa
import xxhash

from ...core.errors import UserError

logger = logging.getLogger(__name__)

_END_OF_STREAM = b"\xff\xff\xff\xff\x00\x00\x00\x00"


def cached_table(
    paths: Sequence[Path], write: Callable[[Path, Callable[[str], None]], None], options: str = ""
) -> datasets.Dataset:
    """The dataset that `write` makes of `paths` with `options`, from the cache if it is there and whole.

    A copy about which `write` gives a notice is not kept, so that every reading gives it.
    """
    key = _content_key(paths, options)
    folder = Path(datasets.config.HF_DATASETS_CACHE) / "rl"
    entry = folder / f"{key}.arrow"
    with suppress(OSError, pa.ArrowException):
        return _open(entry, key)
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    keep = os.access(folder, os.W_OK)
    notices: list[str] = []
    try:
        with tempfile.TemporaryDirectory(dir=folder if keep else None, ignore_cleanup_errors=True) as scratch:
            draft = Path(scratch) / entry.name
            write(draft, notices.append)
            if _content_key(paths, options) != key:
                raise UserError(f"{paths[0]} changed while it was being read. Try again once it is complete.")
            return _open(draft.replace(entry) if keep and not notices else draft, key)
    except OSError as error:
        raise UserError(
            f"Cannot cache {paths[0]}: {error}. Set HF_DATASETS_CACHE to a folder with room."
        ) from error
    finally:
        for notice in dict.fromkeys(notices):
            logger.warning("%s", notice)


def detached(table: pa.Table, fingerprint: str, info: datasets.DatasetInfo | None = None) -> datasets.Dataset:
    """A memory-mapped dataset that does not know its file, so `map` and `filter` write nothing there."""
    return datasets.Dataset(datasets.table.InMemoryTable(table), info=info, fingerprint=fingerprint)


def _open(entry: Path, key: str) -> datasets.Dataset:
    mapped = pa.memory_map(str(entry))
    # A stream that was cut between two batches would otherwise read as a shorter table.
    if mapped.size() < 8 or mapped.read_at(8, mapped.size() - 8) != _END_OF_STREAM:
        raise OSError(f"{entry} is incomplete")
    mapped.seek(0)
    return detached(pa.ipc.open_stream(mapped).read_all(), key)


def _content_key(paths: Sequence[Path], options: str) -> str:
    # The readers' own source is part of the key, so that no fix to them is hidden by an old copy.
    package = Path(__file__).parent
    digest = xxhash.xxh3_128()
    digest.update(options.encode())
    for path in (*sorted(package.glob("*.py")), package.parents[1] / "core" / "text.py", *paths):
        try:
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
                digest.update(f"{file.tell()}{''.join(path.suffixes[-2:])}".encode(errors="replace"))
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    return digest.hexdigest()
