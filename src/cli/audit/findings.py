"""The kinds of finding, and the record of one."""

from dataclasses import dataclass
from enum import StrEnum


class Kind(StrEnum):
    REFERENCE = "reference"
    LOST = "lost"
    COPY = "copy"
    HELD_OUT = "held-out"
    LENGTH = "length"


TITLES = {
    Kind.REFERENCE: "References that the model's answers agree against",
    Kind.LOST: "Problems that were solved, and then lost",
    Kind.COPY: "Copies of an earlier problem",
    Kind.HELD_OUT: "Problems that are also held out",
    Kind.LENGTH: "Problems on which length alone raised the reward",
}


@dataclass(frozen=True, slots=True)
class Finding:
    row: int
    why: str


@dataclass(frozen=True)
class Check:
    findings: list[Finding]
    """The most telling first."""
    note: str = ""
    was_made: bool = True

    @classmethod
    def impossible(cls, why: str) -> "Check":
        return cls([], why, was_made=False)
