"""How the benchmarks report."""

import math
from collections.abc import Sequence
from statistics import median


def spread(values: Sequence[float]) -> str:
    """The median, and the range."""
    middle = f"{median(values):.2f}"
    return middle if len(values) == 1 else f"{middle} ({min(values):.2f} to {max(values):.2f})"


def meets(name: str, ratios: Sequence[float], *, at_least: float = 0, at_most: float = math.inf) -> bool:
    is_met = at_least <= median(ratios) <= at_most
    target = f"at least {at_least:g}" if at_least else f"at most {at_most:g}"
    print(f"{name}: {spread(ratios)}. Target: {target}, {'met' if is_met else 'MISSED'}.", flush=True)
    return is_met
