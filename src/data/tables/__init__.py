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
) -> "Dataset":
    """A hub dataset, a dataset folder or a data file, memory-mapped, with its values as they were written."""
    from .sources import Overrides, open_table

    return open_table(name, split, subset, Overrides(encoding, delimiter))
