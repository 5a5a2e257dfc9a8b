"""Tables of problems, read from the files and folders that people keep them in."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from datasets import Dataset


def read_table(
    name: str,
    split: str | None = None,
    *,
    subset: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    has_flags: bool = True,
) -> "Dataset":
    """A hub dataset, a dataset folder or a data file, memory-mapped, with its values as they were written.

    `has_flags` is whether the user can give `encoding` and `delimiter` for it, so that notices may say so.
    """
    from .sources import Overrides, open_table

    return open_table(name, split, subset, Overrides(encoding, delimiter, has_flags))
