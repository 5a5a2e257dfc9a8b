"""In the caller of `rl.train`: takes the objects out of its keywords, and packs them for the run."""

import hashlib
import io
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from itertools import count
from types import FunctionType
from typing import IO, Any

import xxhash

from ...core.errors import UserError, first_line
from ...core.objects import OBJECT_PREFIX, GivenObject
from .pickling import FunctionPickler, captured, object_digest

Key = tuple[str, ...]

_BATCH_ROWS = 2048
_CALLBACKS = ("orchestrator", "callbacks")


class Packer(ExitStack):
    """Keeps the objects' files open until it is closed."""

    def __init__(self) -> None:
        super().__init__()
        self.objects: dict[str, GivenObject] = {}

    def replace(self, value: Any, key: Key) -> Any:
        """`value`, with a name in the place of each function, class and table."""
        if _is_data(value, key):
            return self._add(key[-1], *self._pack_table(value, ".".join(key)))
        if isinstance(value, Mapping):
            return {name: self.replace(inner, (*key, str(name))) for name, inner in value.items()}
        if isinstance(value, list | tuple):
            if key == _CALLBACKS:
                value = [each if isinstance(each, Mapping) else {"type": each} for each in value]
            return [self.replace(inner, key) for inner in value]
        is_callback = key == (*_CALLBACKS, "type") and not isinstance(value, str | os.PathLike)
        if callable(value) or is_callback:
            return self._add(_name(value, key), *self._pack_code(value, ".".join(key)))
        return value

    def _add(self, name: str, file: IO[bytes], digest: str) -> str:
        file.flush()
        specs = (OBJECT_PREFIX + name + f"_{number}" * (number > 1) for number in count(1))
        spec = next(each for each in specs if each not in self.objects)
        self.objects[spec] = GivenObject(file.fileno(), digest)
        return spec

    def _pack_code(self, value: Any, key: str) -> tuple[IO[bytes], str]:
        file = self.enter_context(os.fdopen(os.memfd_create("rl-object"), "wb"))
        pickle.dump([str(entry) for entry in sys.path], file)
        try:
            FunctionPickler(file).dump(value)
            return file, object_digest(value)
        except Exception as error:  # An object's own __reduce__ may raise anything.
            what = " -> ".join(_unsendable(value)) or "it"
            raise UserError(
                f"{key} cannot be sent to the run's process, because {what} cannot be pickled "
                f"({first_line(error)}). Make clients, locks and open files inside a function."
            ) from error

    def _pack_table(self, value: Any, key: str) -> tuple[IO[bytes], str]:
        import pyarrow as pa

        from ...data.rows import as_dataset

        if getattr(value, "_format_type", None) == "custom":
            raise UserError(f"{key} has a transform, which a run would not apply. Use map instead.")
        dataset = as_dataset(value, key)
        if not len(dataset):
            raise UserError(f"{key} has no rows.")
        try:
            # On disk, since a Dataset may be larger than the memory.
            file = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            with pa.ipc.new_stream(file, dataset.features.arrow_schema) as writer:
                for batch in dataset.with_format("arrow").iter(_BATCH_ROWS):
                    writer.write_table(batch.combine_chunks())
            file.seek(0)
        except OSError as error:
            raise UserError(
                f"Cannot copy {key} for the run: {error}. Set TMPDIR to a folder with room."
            ) from error
        return file, hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _is_data(value: Any, key: Key) -> bool:
    if value is None or isinstance(value, str | os.PathLike):
        return False
    if key == ("data",) or key[-2:] == ("offline", "data"):
        return not isinstance(value, int)
    # One's own environment may take other values under these names, such as a list of names.
    is_rows = isinstance(value, list | tuple) and any(isinstance(row, Mapping) for row in value[:1])
    is_table = hasattr(value, "column_names") or hasattr(value, "columns")
    return key[-1] in ("dataset_name", "eval_dataset_name") and (is_rows or is_table)


def _name(value: Callable[..., Any], key: Key) -> str:
    """Its own, under which a reward is logged. A lambda goes by its key."""
    named = getattr(value, "func", value)  # That of a partial.
    name = str(getattr(named, "__name__", type(named).__name__))
    keys = [each for each in key if each.isidentifier() and each not in ("type", "function", "id")]
    return name if name.isidentifier() else keys[-1] if keys else "function"


def _unsendable(value: Any, seen: tuple[int, ...] = ()) -> list[str]:
    """The names that lead from a function or an object to what is at fault."""
    held = captured(value) if isinstance(value, FunctionType) else getattr(value, "__dict__", {})
    is_the_users = not seen or isinstance(value, FunctionType)
    for name, inner in held.items() if is_the_users else ():
        if id(inner) not in (*seen, id(value)):
            try:
                FunctionPickler(io.BytesIO()).dump(inner)
            except Exception:
                return [name, *_unsendable(inner, (*seen, id(value)))]
    return []
