"""The files that a config names: the model, the data and the user's code."""

import copy
import importlib.util
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from rl.config import RunConfig
from rl.settings.dump import to_table
from rl.settings.validation import build
from rlcore.disk import files_under
from rlcore.errors import UserError
from rlcore.plugins import split_spec

MODEL_KEY = "model.name"
_MAY_NAME_FILES = ("environment", "buffer", "callbacks")


@dataclass(frozen=True)
class Setting:
    """A text in the config, which may be the name of a file."""

    key: str
    text: str

    @property
    def is_data(self) -> bool:
        return self.key.endswith("dataset_name")

    @property
    def path(self) -> Path:
        return Path(os.path.expanduser(split_spec(self.text)[0]))  # noqa: PTH111 (Path's raises for ~word)

    @property
    def exists(self) -> bool:
        """Any text can be a folder's name by chance, so only a model's or a dataset's counts as one."""
        with suppress(OSError, ValueError):
            return self.path.is_file() or ((self.is_data or self.key == MODEL_KEY) and self.path.is_dir())
        return False

    def at(self, path: Path) -> str:
        """The same text, for the file at another place."""
        name = split_spec(self.text)[1]
        return f"{path}:{name}" if name else str(path)


def texts(config: RunConfig) -> list[Setting]:
    return [Setting(key, holder[name]) for key, holder, name in _places(config, to_table(config))]


def rewrite(config: RunConfig, change: Callable[[Setting], str]) -> RunConfig:
    table = copy.deepcopy(to_table(config))
    for key, holder, name in _places(config, table):
        holder[name] = change(Setting(key, holder[name]))
    return build(RunConfig, table, [])


def source_file(setting: Setting, config: RunConfig) -> Path | None:
    """The file or folder behind a setting. For a plug-in given as a module, that is the module's file."""
    if setting.exists:
        return setting.path
    if setting.text in config.orchestrator.user_code():
        with suppress(Exception):
            spec = importlib.util.find_spec(split_spec(setting.text)[0])
            if spec is not None and spec.origin and Path(spec.origin).is_file():
                return Path(spec.origin)
    return None


def digest(path: Path) -> str:
    """Of a file's content, or of a folder's names and contents. Only for noticing change, so a fast one."""
    state = xxhash.xxh3_128()
    try:
        for file in files_under(path) if path.is_dir() else [path]:
            state.update(os.fsencode(file.relative_to(path)))
            with file.open("rb") as stream:
                while block := stream.read(1 << 20):
                    state.update(block)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None
    return state.hexdigest()


def _places(config: RunConfig, table: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """The dotted key, the container and the index of each text that may name a file."""
    yield MODEL_KEY, table["model"], "name"
    code = config.orchestrator.user_code()
    for top in _MAY_NAME_FILES:
        for key, holder, name in _texts_in(table["orchestrator"], top, f"orchestrator.{top}"):
            # A built-in's name stays a name, even beside a file called `qa` or `exact`.
            is_a_word = holder[name].replace("-", "_").isidentifier()
            if not is_a_word or key.endswith("dataset_name") or holder[name] in code:
                yield key, holder, name


def _texts_in(holder: Any, name: Any, key: str) -> Iterator[tuple[str, Any, Any]]:
    value = holder[name]
    if isinstance(value, dict | list):
        for inner in value if isinstance(value, dict) else range(len(value)):
            yield from _texts_in(value, inner, f"{key}.{inner}")
    elif isinstance(value, str):
        yield key, holder, name
