"""`RL_*` environment variables as layers: `RL_TRAINER__OPTIM__LR` is `--trainer.optim.lr`."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...core.errors import UserError, suggest
from .flags import parse_value
from .layers import Layer, leaves, nest
from .schema import Key, Model, Shape

logger = logging.getLogger(__name__)

_PREFIX = "RL_"
_NOT_SETTINGS = ("RL_COMMAND", "RL_SERVER_TOKEN")


def read_variables(model: Model, aliases: Sequence[str], unalias: Callable[[Key], Key]) -> list[Layer]:
    present = [name for name in os.environ if name.startswith(_PREFIX) and name not in _NOT_SETTINGS]
    if not present:
        return []
    shapes = {name: Shape.of(model).at(unalias((name,))) for name in [*model.model_fields, *aliases]}
    known = [_PREFIX + name.upper() for name in shapes]
    for name in present:
        # Only a notice: other programs may use the same prefix.
        if name.partition("__")[0] not in known:
            logger.warning("%s is not a setting, and is ignored.%s", name, suggest(name, known))
    layers = []
    for written, value in leaves(_read(shapes)):
        key = unalias(written)
        source = _PREFIX + "__".join(written).upper()
        shape = Shape.of(model).at(key)
        if shape.takes_text:
            # The source reads a nested "7" as a number.
            value = os.environ.get(source, value)
        layers.append(
            Layer(source, nest(key, parse_value(value, shape, source) if isinstance(value, str) else value))
        )
    return layers


def _read(shapes: Mapping[str, Shape]) -> dict[str, Any]:
    # Imported here, since most launches set no variable and should not wait for it.
    from pydantic import create_model
    from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsError

    fields: dict[str, Any] = {
        name: (dict[str, Any] if shape.is_table else str, None) for name, shape in shapes.items()
    }
    variables = create_model("Variables", __base__=BaseSettings, **fields)
    try:
        return EnvSettingsSource(
            variables, env_prefix=_PREFIX, env_nested_delimiter="__", env_ignore_empty=True
        )()
    except SettingsError as error:
        raise UserError(f"An {_PREFIX}* variable for a table is not valid JSON: {error}.") from None
