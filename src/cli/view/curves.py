"""A run's metrics so far, by name."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence


class Curves:
    def __init__(self, rows: Iterable[Mapping[str, float]] = ()) -> None:
        self._values: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
        for row in rows:
            self.add(row)

    def add(self, row: Mapping[str, float]) -> None:
        for name, value in row.items():
            if math.isfinite(value):
                self._values[name].append(value)

    def __getitem__(self, name: str) -> Sequence[float]:
        """The values of the steps that had one, oldest first."""
        return self._values.get(name, ())
