"""From a `[buffer]` table to a buffer."""

import logging

from pydantic import BaseModel, ValidationError

from ..core.errors import UserError, suggest
from ..core.plugins import load_plugin
from ..core.records import Origin
from ..data.history_columns import history_columns
from ..data.problems import ProblemSet
from .base import Buffer
from .builtin import AdaptiveBuffer, DifficultyPoolBuffer, OnlineDifficultyBuffer, SimpleBuffer
from .config import BaseBufferConfig, CustomBufferConfig
from .guided import GuidedBuffer
from .replay import ReplayBuffer

log = logging.getLogger(__name__)

_BUILT_IN: dict[str, type[Buffer]] = {
    "simple": SimpleBuffer,
    "online-difficulty": OnlineDifficultyBuffer,
    "difficulty-pool": DifficultyPoolBuffer,
    "adaptive": AdaptiveBuffer,
    "guided": GuidedBuffer,
    "replay": ReplayBuffer,
}


def build_buffer(
    config: BaseBufferConfig, problems: ProblemSet, *, seed: int, origin: Origin | None
) -> Buffer:
    """Without `origin` it is about to be restored, so the history in `problems` plays no part."""
    kind, options = _resolve(config)
    if not len(problems):
        raise UserError("The dataset has no problems to train on.")
    if origin and config.from_scratch and (names := history_columns(problems.dataset)):
        log.info(
            "A new buffer ignores the dataset's history (%s). To use it, pass --no-buffer.from-scratch.",
            ", ".join(names),
        )
    return kind(options, problems, seed, None if config.from_scratch else origin)


def check_buffer(config: BaseBufferConfig) -> None:
    """Load the user's own type and validate its options, without reading any problem."""
    _resolve(config)


def _resolve(config: BaseBufferConfig) -> tuple[type[Buffer], BaseModel]:
    if not isinstance(config, CustomBufferConfig):
        return _BUILT_IN[config.type], config
    try:
        kind = load_plugin(config.type, group="rl.buffers")
    except UserError as error:
        hint = "" if ":" in config.type else suggest(config.type, _BUILT_IN)
        raise UserError(f"--buffer.type: {error}{hint}") from error
    _check_class(config.type, kind)
    return kind, _read_options(config, kind.Options)


def _check_class(spec: str, kind: type[Buffer]) -> None:
    if not (isinstance(kind, type) and issubclass(kind, Buffer)):
        raise UserError(f"--buffer.type: {spec} is not a subclass of rl.Buffer.")
    for name in ("Options", "State"):
        model = getattr(kind, name)
        if not (isinstance(model, type) and issubclass(model, BaseModel)):
            raise UserError(f"{kind.__name__}.{name} must be a subclass of pydantic.BaseModel.")
    for name, field in kind.State.model_fields.items():
        if field.is_required():
            raise UserError(f"{kind.__name__}.State.{name} needs a default, for the start of a run.")
    for name in kind.Options.model_fields:
        if name in BaseBufferConfig.model_fields:
            raise UserError(f"{kind.__name__}.Options.{name} is already a key of every buffer. Rename it.")


def _read_options(config: BaseBufferConfig, model: type[BaseModel]) -> BaseModel:
    given = config.model_extra or {}
    known = [field.alias or name for name, field in model.model_fields.items()]
    for key in given:
        if key not in known:
            nearest = suggest(key, [*known, *BaseBufferConfig.model_fields])
            raise UserError(f"The buffer {config.type} has no option {key}.{nearest}")
    try:
        return model.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        flag = ".".join(["--buffer", *map(str, first["loc"])]).replace("_", "-")
        raise UserError(f"{flag}: {first['msg']}.") from error
