"""Settings that a launch chooses where the user has set nothing, and that every resume then keeps.

A run's config.toml stays as the user gave it, so that a new run made from it chooses for its own machine.
"""

from collections.abc import Mapping
from typing import Any

from ...server.config import CHOSEN_KEYS
from ..config import RunConfig
from ..serving import vllm_shares_gpus

Choices = dict[str, str | bool | int | float]
"""By key, such as `trainer.dtype`."""

_TRAINER_KEYS = ("trainer.dtype", "trainer.activation_checkpointing", "trainer.micro_batch_tokens")
_SERVER_KEYS = tuple(f"inference.{name}" for name in CHOSEN_KEYS)
_UNSET = (None, "auto")


def chooses_for_server(config: RunConfig) -> bool:
    """With GPUs to itself, vLLM fills them."""
    return config.has_embedded_server or vllm_shares_gpus(config)


def choices_in(config: RunConfig) -> Choices:
    """What is settled, whether by the user or by a launch."""
    keys = _TRAINER_KEYS + (_SERVER_KEYS if chooses_for_server(config) else ())
    return {key: value for key in keys if (value := _get(config, key)) not in _UNSET}


def with_choices(config: RunConfig, choices: Choices) -> RunConfig:
    """`config`, with `choices` wherever it leaves a setting open."""
    if config.trainer.dtype == "float32":
        # A sampler in bfloat16 would bring back the rounding that the user asked to be rid of.
        choices = {**choices, "inference.dtype": "float32"}
    if config.inference.engine == "vllm":  # It has an `auto` of its own.
        choices = {key: value for key, value in choices.items() if key != "inference.dtype"}
    open_keys = [key for key in _TRAINER_KEYS + _SERVER_KEYS if _get(config, key) in _UNSET]
    return replaced(config, {key: choices[key] for key in open_keys if key in choices})


def replaced(config: RunConfig, values: Mapping[str, Any]) -> RunConfig:
    for key, value in values.items():
        table, name = key.split(".")
        config = config.model_copy(update={table: getattr(config, table).model_copy(update={name: value})})
    return config


def _get(config: RunConfig, key: str) -> Any:
    table, name = key.split(".")
    return getattr(getattr(config, table), name)
