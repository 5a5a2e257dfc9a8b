"""The functions and tables that `rl.train` was given, as the run's processes find them.

A config names one as `<python>:name`, which no file or module can be. Each lies in a file without a name,
whose descriptor every child inherits. A function's is in memory, so nothing is unpickled from disk.
"""

import mmap
import pickle
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from .errors import UserError

OBJECT_PREFIX = "<python>:"


@dataclass(frozen=True)
class GivenObject:
    descriptor: int
    digest: str
    """Takes the place of a file's: it changes when the object does."""

    def content(self) -> mmap.mmap:
        return mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)


Objects = Mapping[str, GivenObject]

given_objects: dict[str, GivenObject] = {}
"""Those of this process, by the names that the config has for them. Filled as a child starts."""


def names_object(text: object) -> bool:
    is_prefixed = isinstance(text, str) and text.startswith(OBJECT_PREFIX)
    return is_prefixed and str(text).removeprefix(OBJECT_PREFIX).isidentifier()


def find_object(spec: str) -> GivenObject:
    if spec not in given_objects:
        raise UserError(
            f"{spec} stands for an object that was given to rl.train, and a run does not store those. "
            "Give it to rl.train again, or name a file in its place."
        )
    return given_objects[spec]


@cache
def load_object(spec: str) -> Any:
    with find_object(spec).content() as content:
        # First comes the caller's import path, on which the modules that the object uses are found.
        sys.path += [entry for entry in pickle.load(content) if entry not in sys.path]
        return pickle.load(content)
