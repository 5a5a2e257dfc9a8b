"""Filling in what the user and the checkpoint have left open, from the model's config and the hardware."""

import itertools
import math
from collections.abc import Iterator

import torch

from ...model.devices import pick_device, pick_dtype
from ...server.config import DEFAULT_CACHE_GB
from ..config import RunConfig
from ..resume.choices import Choices, chooses_for_server, with_choices
from ..resume.plan import LaunchPlan
from .estimate import (
    cache_bytes,
    estimate,
    longest_rollout,
    longest_sampled,
    sequences_at_once,
    server_devices,
    trainer_devices,
)
from .machine import GIB, HOST, Machine
from .shape import ModelShape

_PASS_TOKENS = (8192, 4096, 2048, 1024, 512)
_LARGEST_PASS_ON_CPU = 2048
_SMALLEST_CACHE_GB = 0.25
_USABLE = 0.85
"""The rest of a device's memory is left for the estimate's error."""


def settle_precisions(plan: LaunchPlan, shape: ModelShape) -> RunConfig:
    """The plan's config, with all that its checkpoint had chosen, and with both precisions."""
    config, resume = plan.config, plan.resume
    kept: Choices = dict(resume.choices) if resume else {}
    if resume and resume.record.choices is None and pick_device(config.trainer.device).type == "cpu":
        kept.setdefault("trainer.dtype", "float32")  # That release did not note whether it had a GPU.

    def precision(device: str) -> str:
        return (
            "float32"
            if pick_dtype("auto", pick_device(device), lambda: shape.width) == torch.float32
            else "bfloat16"
        )

    fresh: Choices = {"trainer.dtype": precision(config.trainer.device)}
    if config.has_embedded_server:
        fresh["inference.dtype"] = precision(config.inference.device)
    return with_choices(config, fresh | kept)


def settle_sizes(config: RunConfig, shape: ModelShape, machine: Machine) -> RunConfig:
    """`config` with the fastest choices that fit, or with the leanest. Its precisions must be settled."""
    options = [with_choices(config, choices) for choices in _fastest_first(config, shape, machine)]
    peaks = [estimate(option, shape, machine) for option in options]
    # A device that no choice can relieve must not make the others go short.
    allowed = {
        device: max(_whole_gib(machine, device) * GIB * _USABLE, min(each.peak(device) for each in peaks))
        for device in peaks[0].parts
    }
    fits = (all(each.peak(device) <= most for device, most in allowed.items()) for each in peaks)
    return next(itertools.compress(options, fits), options[-1])


def _fastest_first(config: RunConfig, shape: ModelShape, machine: Machine) -> Iterator[Choices]:
    """A cache that is too small leaves the sampler idle, which costs more than computing layers again."""
    is_on_cpu = machine.device(config.trainer.device) == HOST
    passes = [tokens for tokens in _PASS_TOKENS if tokens <= _LARGEST_PASS_ON_CPU or not is_on_cpu]
    recomputes = (False, True) if shape.layers else (False,)
    for cache, is_recomputed, tokens in itertools.product(
        _caches(config, shape, machine), recomputes, passes
    ):
        yield {
            "inference.cache_gb": cache,
            "trainer.activation_checkpointing": is_recomputed,
            "trainer.micro_batch_tokens": tokens,
        }


def _caches(config: RunConfig, shape: ModelShape, machine: Machine) -> list[float]:
    """Powers of two, from the one that holds every rollout under way to the one that holds the longest."""
    if not chooses_for_server(config):
        return [DEFAULT_CACHE_GB]
    length, device = longest_rollout(config, shape), server_devices(config, machine)[0]
    one = cache_bytes(config, shape, sequences=1, length=longest_sampled(config, shape)) / GIB
    every = cache_bytes(config, shape, sequences=sequences_at_once(config), length=length) / GIB
    is_shared = config.has_embedded_server and device in trainer_devices(config, machine)
    room = max(_whole_gib(machine, device), 1) / (4 if is_shared else 1)
    least = math.ceil(math.log2(max(one, _SMALLEST_CACHE_GB)))
    most = min(math.ceil(math.log2(max(every, DEFAULT_CACHE_GB))), math.floor(math.log2(room)))
    return [2.0**power for power in range(max(most, least), least - 1, -1)]


def _whole_gib(machine: Machine, device: str) -> int:
    """Hosts of one kind, and boots of one host, differ by a few megabytes."""
    return round((machine.memory(device) or 0) / GIB)
