"""The keys that are harmless in anybody's config. Every other key is a demand, which needs the user's word.

A new key is therefore refused until it is listed here. List one only if none of its values can run code,
reach a host, read a variable or name a file.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_origin

from pydantic import BaseModel

from ...buffers.config import is_shadowed
from ..config import RunConfig

_ENVIRONMENT = "orchestrator.environment"
_ARGS = f"{_ENVIRONMENT}.args"
REWARD = f"{_ARGS}.reward"

_ANY_VALUE = {
    "": "max_steps async_level seed check_memory",
    # Only weights are read, and those only if they have the checksum or commit that the checkpoint holds.
    "model": "name revision chat_template_kwargs",
    "log": "level tensorboard",
    "ckpt": "interval interval_minutes grace timeout keep keep_every keep_best",
    "trainer": "device threads workers dtype deterministic activation_checkpointing micro_batch_tokens "
    "max_seq_len burn_in_len",
    "trainer.optim": "lr weight_decay max_norm betas1 betas2 eps momentum nesterov",
    "trainer.scheduler": "warmup_steps decay_steps min_lr",
    "trainer.loss": "norm_type norm_length kl_coef entropy_coef clip_ratio epsilon_low epsilon_high "
    "delta_low delta_high mismatch_coef tau_positive tau_negative",
    "trainer.lora": "rank alpha target_modules",
    "trainer.ppo": "epochs minibatches gamma lam epsilon value_clip value_coef kl_coef kl_target kl_horizon",
    "trainer.dpo": "beta",
    "trainer.ilql": "tau gamma cql_coef lm_coef target_rate target_interval beta top_k",
    "orchestrator": "batch_size rollouts_per_example micro_batch_size seq_len mask_truncated_completions "
    "max_failure_rate keep_scores environment_timeout step_timeout",
    _ENVIRONMENT: "name weight",
    _ARGS: "unit system_prompt prompt_column answer_column task_column info_column reward_timeout "
    "reward_workers prompt_template raw_prompt answer_index_base encoding delimiter max_calls "
    "max_sampled_tokens max_concurrent error_reward",
    REWARD: "name weight pattern",
    "orchestrator.length_penalty": "limit margin coef",
    "orchestrator.sampling": "temperature max_tokens top_p stop",
    "orchestrator.buffer": "from_scratch max_age max_draws_factor min_reward max_reward oversampling_factor "
    "easy_border hard_border easy_fraction hard_fraction decay exploration share capacity choose "
    "stop_early replay max_help solution_column solved_at",
    "orchestrator.offline": "min_reward",
    "orchestrator.client": "server_type max_concurrent timeout max_retries connect_timeout max_restarts "
    "max_logprob_gap",
    "orchestrator.eval": "interval holdout num_examples rollouts_per_example temperature top_p max_tokens "
    "pass_threshold",
    "orchestrator.callbacks": "metric mode patience min_delta",
    "inference": "device dtype threads max_model_len max_sequences ilql_beta cache_gb gpus tensor_parallel",
}
HARMLESS = frozenset(
    f"{table}.{name}".lstrip(".") for table, names in _ANY_VALUE.items() for name in names.split()
)

# These choose code, so each choice is listed: a later one may be a file, or may run what the model wrote.
CHOICES = {
    "algorithm": "grpo rloo ppo ilql sft distill dpo",
    "trainer.optim.type": "adamw sgd",
    "trainer.scheduler.type": "constant linear cosine",
    "trainer.loss.type": "ratio clip gspo dppo sapo",
    "orchestrator.schedule": "exact streaming",
    "orchestrator.advantage_type": "grpo drgrpo drgrpo-negclipped rloo opo maxrl",
    f"{_ENVIRONMENT}.id": "reverse-text qa",
    f"{REWARD}.type": "exact number math similarity regex",
    "orchestrator.buffer.type": "simple online-difficulty difficulty-pool adaptive guided replay",
    "orchestrator.callbacks.type": "early-stopping",
    "inference.engine": "embedded vllm",
}

_OFFLINE_DATA = "orchestrator.offline.data"
DATA = frozenset({f"{_ARGS}.dataset_name", f"{_ARGS}.eval_dataset_name", _OFFLINE_DATA})
"""Demands that are met or not by what lies at the path."""

# A subset or a split may be a subfolder, so it must be a plain name.
NAMES = frozenset(f"{_ARGS}.{use}_{part}" for use in ("dataset", "eval") for part in ("subset", "split"))
_NAME = re.compile(r"\w[\w.+:%\[\] -]*")

# Plain data for a sandboxed template, which is refused the names that would replace it.
_TEMPLATE_KWARGS = "model.chat_template_kwargs"

_TAGS = ("type", "id")


@dataclass(frozen=True)
class Demand:
    """A setting that is not known to be harmless."""

    place: tuple[str | int, ...]
    """Its key, with the position in each list on the way."""
    value: Any

    @property
    def key(self) -> str:
        return ".".join(name for name in self.place if isinstance(name, str))

    def __str__(self) -> str:
        return f"{self.key} = {json.dumps(self.value, ensure_ascii=False, default=str)[:200]}"


def demands(config: BaseModel) -> list[Demand]:
    return list(_in_table(config, (), True))


def demands_of_resume(config: RunConfig) -> list[Demand]:
    """A checkpoint holds its examples, so their file is not opened unless they are skipped."""
    skips = config.ckpt is not None and config.ckpt.skip_buffer
    return [each for each in demands(config) if skips or each.key != _OFFLINE_DATA]


def _in_table(table: BaseModel, place: tuple[str | int, ...], is_known: bool) -> Iterator[Demand]:
    fields = type(table).model_fields
    tags = [Demand((*place, name), getattr(table, name)) for name in _TAGS if name in fields]
    # The keys of an unknown kind of table mean what its code makes of them, whatever they are called.
    is_known = is_known and all(map(_is_harmless, tags))
    for name, value in table:
        field = fields.get(name)
        # A saved config spells every default out. A tag is always at the default of its own variant.
        is_tag = name in _TAGS and field is not None and get_origin(field.annotation) is Literal
        if is_tag or field is None or value != field.get_default(call_default_factory=True):
            yield from _in_value(value, (*place, name), is_known and field is not None)


def _in_value(value: Any, place: tuple[str | int, ...], is_known: bool) -> Iterator[Demand]:
    demand = Demand(place, str(value) if isinstance(value, Path) else value)
    if isinstance(value, BaseModel):
        is_known = is_known and demand.key in _ANY_VALUE
        if not is_known:
            yield Demand(place, {})  # An empty table may turn something on.
        yield from _in_table(value, place, is_known)
    elif is_known and demand.key == _TEMPLATE_KWARGS:
        return
    elif isinstance(value, dict) and value:
        for name, inner in value.items():
            yield from _in_value(inner, (*place, name), False)
    elif isinstance(value, list) and value:
        for index, inner in enumerate(value):
            yield from _in_value(inner, (*place, index), is_known)
    elif not (is_known and _is_harmless(demand)):
        yield demand


def _is_harmless(demand: Demand) -> bool:
    key, value = demand.key, demand.value
    if key == "orchestrator.buffer.type" and is_shadowed(value):
        return False
    if key in NAMES:
        return bool(_NAME.fullmatch(str(value)))
    return key in HARMLESS or value in CHOICES.get(key, "").split()
