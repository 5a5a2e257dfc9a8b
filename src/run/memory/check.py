"""Stopping a run that cannot fit before it loads anything, and finding settings with which it would."""

import itertools
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ...core.config import flag_name
from ...core.errors import UserError
from ...model.adapter_config import LoraConfig
from ..config import RunConfig
from ..ranks import torchrun_rank
from ..resume.choices import choices_in, chooses_for_server, replaced
from ..resume.plan import LaunchPlan
from .choose import settle_precisions, settle_sizes
from .estimate import Estimate, cache_bytes, estimate, longest_rollout, longest_sampled, trainer_devices
from .machine import GIB, HOST, Machine
from .shape import ModelShape

logger = logging.getLogger(__name__)

_SHORTEST_ADVISED = 256
_MOST_CHANGES = 3


@dataclass(frozen=True)
class Fit:
    config: RunConfig
    """With nothing left open."""
    peaks: Estimate
    shortage: str | None
    """What does not fit, and the settings with which it would."""

    def enforce(self, plan: LaunchPlan) -> None:
        if self.shortage is None or not self.config.check_memory:
            return
        if plan.resume is None:
            raise UserError(f"{self.shortage}\nTo start it all the same, pass --no-check-memory.")
        # It has run before, and a requeued job must not end on an estimate.
        logger.warning("%s", self.shortage)


def settle(plan: LaunchPlan, shape: ModelShape, machine: Machine) -> RunConfig:
    """The plan's config with nothing left open, or a `UserError` if it cannot fit."""
    found = fit(plan, shape, machine)
    found.enforce(plan)
    return found.config


def fit(plan: LaunchPlan, shape: ModelShape, machine: Machine) -> Fit:
    shape = with_teacher(shape, plan)
    given = settle_precisions(plan, shape)
    config = settle_sizes(given, shape, machine)
    peaks = estimate(config, shape, machine)
    logger.debug("In effect: %s.", ", ".join(f"{key} = {value}" for key, value in choices_in(config).items()))
    logger.debug("The estimated peak is %s.", " and ".join(map(peaks.describe, peaks.parts)))
    if (device := _overfull(config, shape, machine)) is None:
        return Fit(config, peaks, None)
    shortage = (
        f"With rollouts of up to {longest_rollout(config, shape)} tokens, this run needs about "
        f"{peaks.describe(device)}, where there are {(machine.memory(device) or 0) / GIB:.1f}. "
        + _advice(given, shape, machine, is_new=plan.resume is None)
    )
    return Fit(config, peaks, shortage)


def with_teacher(shape: ModelShape, plan: LaunchPlan) -> ModelShape:
    return shape if plan.teacher is None else replace(shape, teacher=ModelShape.read(plan.teacher.path))


def fits_one_worker(config: RunConfig, shape: ModelShape, machine: Machine) -> bool:
    return _overfull(replaced(config, {"trainer.workers": 1}), shape, machine) is None


def _overfull(config: RunConfig, shape: ModelShape, machine: Machine) -> str | None:
    """A GPU that is not there gets its own message later."""
    peaks = estimate(config, shape, machine)
    sizes = {device: size for device in peaks.parts if (size := machine.memory(device))}
    return next((device for device, size in sizes.items() if peaks.peak(device) > size), None)


def _advice(config: RunConfig, shape: ModelShape, machine: Machine, *, is_new: bool) -> str:
    """The fewest changes that would do, and for each set of keys the mildest values."""
    options = {key: values for key, values in _remedies(config, shape, machine, is_new) if values}

    def fits(changes: dict[str, Any]) -> bool:
        changed = settle_sizes(replaced(config, changes), shape, machine)
        return _overfull(changed, shape, machine) is None

    for count in range(1, _MOST_CHANGES + 1):
        found = []
        for keys in itertools.combinations(options, count):
            trials = (
                dict(zip(keys, values, strict=True))
                for values in itertools.product(*map(options.__getitem__, keys))
            )
            if fits({key: options[key][-1] for key in keys}):
                found.append(" ".join(_flag(*change) for change in next(filter(fits, trials)).items()))
        if found:
            opening = "It would fit with any one of these lines:" if found[1:] else "It would fit with:"
            return "\n  ".join([opening, *found])
    return "It needs a smaller model, or more memory or more hosts."


def _remedies(
    config: RunConfig, shape: ModelShape, machine: Machine, is_new: bool
) -> Iterator[tuple[str, list[Any]]]:
    """Keys with their values, from the mildest. Those that were left open are at their leanest already."""
    trainer, inference = config.trainer, config.inference
    if trainer.activation_checkpointing is False and shape.layers:
        yield "trainer.activation_checkpointing", [True]
    yield "trainer.micro_batch_tokens", _halves(trainer.micro_batch_tokens or 0, _SHORTEST_ADVISED)
    taken = trainer_devices(config, machine)
    if chooses_for_server(config):
        one = cache_bytes(config, shape, sequences=1, length=longest_sampled(config, shape)) / GIB
        yield "inference.cache_gb", _halves(math.ceil(inference.cache_gb or 0), max(math.ceil(one), 1))
        free = [name for at in range(len(machine.gpus)) if (name := f"cuda:{at}") not in taken]
        if config.has_embedded_server and machine.device(inference.device) in taken:
            yield "inference.device", free[-1:]
    if HOST not in taken and shape.layers and torchrun_rank() is None and not inference.gpus:
        most = len(machine.gpus) - int(taken[0].partition(":")[2])
        yield "trainer.workers", list(range(trainer.workers + 1, most + 1))
    if is_new and trainer.lora is None:
        yield "trainer.lora", [LoraConfig()]
    if is_new or not config.is_offline:
        yield "orchestrator.seq_len", _halves(longest_rollout(config, shape), _SHORTEST_ADVISED)


def _halves(start: int, least: int) -> list[int]:
    return [start >> shift for shift in range(1, start.bit_length()) if start >> shift >= least]


def _flag(key: str, value: Any) -> str:
    flag = flag_name(key.split("."))
    if isinstance(value, LoraConfig):
        return f"{flag}.rank {value.rank}"
    return flag if value is True else f"{flag} {value}"
