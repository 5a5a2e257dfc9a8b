"""The part of a buffer's state that is not its dataset."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import safetensors.numpy

from buffers.deck import DeckState
from rlcore.stateful import Slot, json_snapshot, read_json_snapshot


@dataclass
class Tallies:
    environment_credit: dict[str, float] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    """Events since the metrics were last taken."""


@dataclass(frozen=True)
class SavedState:
    kind: str
    """The name of the class that saved it. Only that class can read `own`."""
    own: str
    generator: list[Any]
    tallies: Tallies
    held_rows: list[int]
    """The row of each held group, next to be released first."""
    user_names: dict[str, str]

    def write(self, deck: DeckState, slot: Slot) -> None:
        json_snapshot(json.dumps(asdict(self)))(slot)
        (slot.state / "deck.safetensors").write_bytes(safetensors.numpy.save(vars(deck)))

    @classmethod
    def read(cls, slot: Slot) -> tuple[Self, DeckState]:
        values = json.loads(read_json_snapshot(slot))
        deck: dict[str, Any] = safetensors.numpy.load((slot.state / "deck.safetensors").read_bytes())
        return cls(**values | {"tallies": Tallies(**values["tallies"])}), DeckState(**deck)
