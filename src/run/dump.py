"""A config as TOML."""

from pathlib import Path
from typing import Any

import tomli_w
from pydantic import BaseModel

from ..core.errors import UserError
from ..orchestrator.checkpoint.config import RESUME_KEYS
from .config import RunConfig

Table = dict[str, Any]

_RECEIVES = {
    "trainer": ("model", "max_steps", "ckpt"),
    "orchestrator": ("model", "max_steps", "async_level", "seed", "ckpt"),
}

NONE = "None"
"""How TOML, which has no null, unsets a key."""


def saved_table(config: RunConfig) -> Table:
    """What starts the same run. Defaults are spelled out, so that a later release's cannot change it."""
    table = to_table(config)
    if "ckpt" in table:
        table["ckpt"] = {name: value for name, value in table["ckpt"].items() if name not in RESUME_KEYS}
    return table


def resolved_table(config: RunConfig) -> Table:
    """Everything, with the shared settings repeated in the tables that receive them."""
    table = to_table(config)
    for name, keys in _RECEIVES.items():
        table[name] = {key: table[key] for key in keys if key in table} | table[name]
    return table


def to_table(config: BaseModel) -> Table:
    fields = type(config).model_fields
    return {
        name: NONE if value is None else _plain(value)
        for name, value in config
        if value is not None or (name in fields and fields[name].default is not None)
    }


def to_toml(table: Table) -> str:
    try:
        return tomli_w.dumps(table)
    except TypeError as error:
        raise UserError(
            f"The config cannot be saved as TOML, which has no null inside a list: {error}."
        ) from None


def _plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return to_table(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value
