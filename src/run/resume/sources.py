"""The files that a config names: the model, the data and the user's code."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from pydantic import BaseModel

from ...core.disk import files_under
from ...core.errors import UserError
from ...core.plugins import plugin_file, split_spec
from ..config import RunConfig

MODEL_KEY = "model.name"
TEACHER_KEY = "trainer.teacher.name"
_MAY_NAME_FILES = ("environment", "buffer", "callbacks", "advantage_type")


@dataclass(frozen=True)
class Setting:
    """A text in the config, which may be the name of a file."""

    key: str
    text: str

    @property
    def is_data(self) -> bool:
        return self.key.endswith("dataset_name")

    @property
    def is_model(self) -> bool:
        return self.key in (MODEL_KEY, TEACHER_KEY)

    @property
    def path(self) -> Path:
        return Path(os.path.expanduser(split_spec(self.text)[0]))  # noqa: PTH111 (Path's raises for ~word)

    @property
    def exists(self) -> bool:
        """Any text can be a folder's name by chance, so only a model's or a dataset's counts as one."""
        with suppress(OSError, ValueError):
            return self.path.is_file() or ((self.is_data or self.is_model) and self.path.is_dir())
        return False

    def at(self, path: Path) -> str:
        """The same text, for the file at another place."""
        name = split_spec(self.text)[1]
        return f"{path}:{name}" if name else str(path)


def texts(config: RunConfig) -> list[Setting]:
    found: list[Setting] = []

    def note(setting: Setting) -> str:
        found.append(setting)
        return setting.text

    rewrite(config, note)
    return found


def rewrite(config: RunConfig, change: Callable[[Setting], str]) -> RunConfig:
    """`config`, with `change` applied to each text that may name a file."""
    code = config.user_code()

    def visit(value: Any, key: str) -> Any:
        if isinstance(value, BaseModel):
            return value.model_copy(update=visit(dict(value), key))
        if isinstance(value, dict):
            return {name: visit(inner, f"{key}.{name}") for name, inner in value.items()}
        if isinstance(value, list):
            return [visit(inner, f"{key}.{index}") for index, inner in enumerate(value)]
        if not isinstance(value, str):
            return value
        # A built-in's name stays a name, even beside a file called `qa` or `exact`.
        is_a_word = value.replace("-", "_").isidentifier()
        may_be_a_file = not is_a_word or key.endswith("dataset_name") or value in code
        return change(Setting(key, value)) if may_be_a_file else value

    model = config.model.model_copy(update={"name": change(Setting(MODEL_KEY, config.model.name))})
    tables = {name: getattr(config.orchestrator, name) for name in _MAY_NAME_FILES}
    orchestrator = config.orchestrator.model_copy(update=visit(tables, "orchestrator"))
    trainer = config.trainer.model_copy(update=visit({"loss": config.trainer.loss}, "trainer"))
    if (teacher := trainer.local_teacher) and teacher.name:
        teacher = teacher.model_copy(update={"name": change(Setting(TEACHER_KEY, teacher.name))})
        trainer = trainer.model_copy(update={"teacher": teacher})
    return config.model_copy(update={"model": model, "orchestrator": orchestrator, "trainer": trainer})


def source_file(setting: Setting, config: RunConfig) -> Path | None:
    """The file or folder behind a setting. For a plug-in given as a module, that is the module's file."""
    if setting.exists:
        return setting.path
    return plugin_file(setting.text) if setting.text in config.user_code() else None


def digest(path: Path) -> str:
    """Of a file's content, or of a folder's names and contents. Only for noticing change, so a fast one."""
    state = xxhash.xxh3_128()
    try:
        for file in files_under(path) if path.is_dir() else [path]:
            state.update(os.fsencode(file.relative_to(path)))
            with file.open("rb") as stream:
                hashlib.file_digest(stream, lambda: state)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None
    return state.hexdigest()
