"""Keeps a user's own `trainer.py` or `inference/` from shadowing the packages that `rl` is made of."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

PACKAGES = ("buffers", "inference", "orchestrator", "policy", "rl", "rlcore", "trainer")


class _SiblingFinder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(Path(__file__).parents[1])]) if name in PACKAGES else None


def pin() -> None:
    sys.meta_path.insert(0, _SiblingFinder())
