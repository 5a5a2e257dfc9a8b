"""How our own processes manage memory. The allocator's settings do nothing outside glibc."""

import atexit
import ctypes
import gc
import mmap
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
LARGEST_REUSED_BYTES = 32 << 20
"""glibc maps a larger allocation anew each time, whatever it is told."""


_owns_process = False


def own_process() -> None:
    """Note that this process is a command or a child of ours, and nobody's notebook."""
    global _owns_process
    _owns_process = True


def tune_memory() -> None:
    """Call before torch computes and before threads start."""
    # oneDNN keeps a kernel for each number of rows that it has met. Its default of 1,024 take 650 MB.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")
    # Each pass would otherwise fault in again the pages that the last one gave back.
    with suppress(OSError, AttributeError, TypeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_ARENA_MAX, 1)  # A thread's own arena is unmapped when it empties, whatever the threshold.
        mallopt(_MMAP_THRESHOLD, LARGEST_REUSED_BYTES)
        mallopt(_TRIM_THRESHOLD, 1 << 30)


def return_freed_memory() -> None:
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def drop_mapped_pages(files: Iterable[Path]) -> None:
    """Stop holding what has been read of `files`, which a library has mapped and not written to."""
    names = {os.fsencode(file.resolve()) for file in files}
    with suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            fields = line.split(maxsplit=5)
            if fields[-1] in names:
                start, end = (int(address, 16) for address in fields[0].split(b"-"))
                size = ctypes.c_size_t(end - start)
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, mmap.MADV_DONTNEED)


@contextmanager
def heavy_imports() -> Iterator[None]:
    """The collector would walk their objects again and again, half a second each time, and keep them all."""
    with collector_paused():
        yield
        # In somebody else's process, this would also keep whatever their earlier runs have left.
        if _owns_process:
            gc.freeze()
            atexit.register(gc.unfreeze)  # Triton would report its frozen objects as leaks.


@contextmanager
def collector_paused() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
