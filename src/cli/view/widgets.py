"""The pieces that the live view is drawn with."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

from rich.text import Text

from ...core.text import printable

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
# A braille character is 2 by 4 dots. These are their bits, by row and column.
_DOTS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))
_AXIS = 8


@dataclass(frozen=True)
class Activity:
    """What is being waited for, and for how long it has been."""

    label: str
    since: float = field(default_factory=time.monotonic)

    def line(self) -> Text:
        seconds = time.monotonic() - self.since
        spinner = _SPINNER[int(time.monotonic() * 4) % len(_SPINNER)]
        return Text.assemble((spinner, "cyan"), f" {self.label}  ", (duration(seconds), "dim"))

    def __call__(self, width: int, height: int) -> list[Text]:
        return [cut(self.line(), width)]


def duration(seconds: float) -> str:
    minutes = int(seconds // 60)
    if minutes == 0:
        return f"{int(seconds)} s"
    return (
        f"{minutes // 60} h {minutes % 60} min" if minutes >= 60 else f"{minutes} min {int(seconds % 60)} s"
    )


def one_line(text: str) -> str:
    """The start of text from outside, unable to leave its line or to steer the terminal."""
    return printable(" ".join(text.strip()[:1000].replace("\n", " ↵ ").split()))


def cut(line: Text, width: int) -> Text:
    line.truncate(width, overflow="ellipsis")
    return line


def bar(share: float, width: int) -> Text:
    filled = int(width * min(share, 1))
    return Text.assemble(("━" * filled, "cyan"), ("─" * (width - filled), "dim"))


def chart(values: Sequence[float], width: int, height: int, style: str) -> list[Text]:
    """A curve with its highest and lowest value beside it, as `height` lines of `width` columns."""
    cells = max(1, width - _AXIS - 1)
    points = _resample(values, 2 * cells)
    extremes = min(points, values, key=len)
    low, high = min(extremes), max(extremes)
    top = 4 * height - 1
    levels = [round(top * (high - point) / (high - low)) if high > low else top // 2 for point in points]
    grid = [[0] * cells for _ in range(height)]
    for x, (before, level) in enumerate(pairwise([levels[0], *levels])):
        for y in range(min(before + 1, level), max(before - 1, level) + 1):
            grid[y // 4][x // 2] |= _DOTS[y % 4][x % 2]
    labels = {height - 1: low, 0: high} if high > low else {top // 8: high}
    return [
        Text.assemble(
            (f"{labels[row]:{_AXIS}.3g}┤" if row in labels else " " * _AXIS + "│", "dim"),
            ("".join(chr(0x2800 + dots) if dots else " " for dots in grid[row]), style),
        )
        for row in range(height)
    ]


def _resample(values: Sequence[float], count: int) -> list[float]:
    """Means where there are more values than points, and straight lines where there are fewer."""
    if len(values) == 1:
        return list(values)
    # Only now: the spinner shows before a launch has loaded anything.
    import numpy as np

    if len(values) >= count:
        return [fmean(part) for part in np.array_split(values, count)]
    return list(np.interp(np.linspace(0, len(values) - 1, count), range(len(values)), values))
