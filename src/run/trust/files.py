"""The ways in which a folder's files can lead out of it: links, and file names inside its JSON files."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...model.files.source import ADAPTER_CONFIG, base_pin, is_adapter, is_inside, read_json_object

# The files in which transformers, datasets and a run's `inputs/` look up the names of other files.
_INDEXES = ("config.json", "index.json")
_NAMING_KEYS = ("_file", "_files", "weight_map", "transformers_weights")


@dataclass(frozen=True)
class Escape:
    path: Path
    target: str

    def __str__(self) -> str:
        return f"{self.path} leads to {self.target!r}"


def escapes(start: Path, root: Path) -> Iterator[Escape]:
    """What leads out of `root`, at or under `start`. Nothing outside is opened."""
    pending, seen = [start], set()
    while pending:
        path = pending.pop()
        # A run under way may be deleting a checkpoint.
        with suppress(FileNotFoundError):
            if path.is_symlink() and not is_inside(path, root):
                yield Escape(path, os.path.realpath(path))
            elif path.is_dir() and path.resolve() not in seen:
                seen.add(path.resolve())
                pending += sorted(path.iterdir(), reverse=True)
            elif (path.name.endswith(_INDEXES) or _is_dataset_state(path)) and path.is_file():
                yield from (Escape(path, name) for name in _named_files(path) if _leads_out(name, path, root))


def unpinned_base(model: Path) -> Escape | None:
    """An adapter's base is read only against a checksum or a commit, which only its holder knows."""
    if not is_adapter(model):
        return None
    name, pin = str(read_json_object(model / ADAPTER_CONFIG).get("base_model_name_or_path")), base_pin(model)
    is_pinned = pin is not None and (pin.startswith("sha256:") or not Path(name).expanduser().is_dir())
    return None if is_pinned else Escape(model / ADAPTER_CONFIG, name)


def _is_dataset_state(path: Path) -> bool:
    return path.name == "state.json" and (path.parent / "dataset_info.json").exists()


def _named_files(path: Path) -> Iterator[str]:
    # Whoever reads a broken file reports it.
    with suppress(ValueError, RecursionError):
        yield from _names(json.loads(path.read_bytes()), path.name == "index.json")


def _names(value: Any, is_name: bool) -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _names(inner, is_name or key.endswith(_NAMING_KEYS))
    elif isinstance(value, list):
        for inner in value:
            yield from _names(inner, is_name)
    elif is_name and isinstance(value, str):
        yield value


def _leads_out(name: str, index: Path, root: Path) -> bool:
    """A tokenizer takes such a name from the working folder, and the others from their own."""
    places = [index.parent / name, *([Path(name)] if index.name == "tokenizer_config.json" else [])]
    return any(os.path.exists(place) and not is_inside(place, root) for place in places)  # noqa: PTH110 (Path's may raise)
