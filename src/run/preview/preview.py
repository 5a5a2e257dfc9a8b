"""The steps of a launch up to its first rollout, and what they decide."""

import asyncio
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from ...buffers.filtering import has_task
from ...core.stateful import Slot
from ...model.adapters import choose_layers
from ...model.devices import pick_device
from ...model.files.source import ModelSource, quantisation_of, resolve_model, with_weights
from ...model.loading import empty_model
from ...model.tokenizer import ChatTokenizer
from ...orchestrator.batches.offline import OfflineSource
from ...orchestrator.clients.client import UNREPEATABLE
from ...server.vllm import check_vllm_model
from ..build import Builder
from ..config import RunConfig
from ..cores import share_cores
from ..display import Display
from ..folder import RUN_ENTRIES, RunFolder
from ..memory.check import Fit, fit, fits_one_worker, with_teacher
from ..memory.estimate import longest_rollout, trained_parameters, trainer_devices
from ..memory.machine import Machine
from ..memory.shape import ModelShape
from ..ranks import Ranks
from ..resume.changes import announce, find_changes
from ..resume.inputs import Inputs
from ..resume.plan import LaunchPlan, starting_model
from ..session import launch_record
from ..teacher import open_teacher
from .examples import Example, first_examples, first_prompts
from .trials import CONNECT_SECONDS, Finding, ask_servers, in_miniature, on_miniature, try_server, try_trainer

Tried = Literal["model", "miniature", "nothing"]


@dataclass(frozen=True)
class Preview:
    plan: LaunchPlan
    fit: Fit
    shape: ModelShape
    machine: Machine
    quantisation: str | None
    tokenizer: ChatTokenizer
    data: str
    examples: list[Example]
    seq_len: int
    tried: Tried
    """What the trials ran on."""
    training: Finding
    sampling: Finding
    inexact_reason: str | None
    sets_aside: bool
    """Whether the run's folder holds another run."""

    @property
    def trained_parameters(self) -> int:
        return trained_parameters(self.fit.config, self.shape)

    @property
    def is_exact(self) -> bool | None:
        is_unknown = self.training.is_fast is None or (
            self.fit.config.needs_server and self.sampling.is_fast is None
        )
        return False if self.inexact_reason else None if is_unknown else True


def preview(plan: LaunchPlan, display: Display) -> Preview:
    """Raises `UserError` where a launch would, but for a lack of memory."""
    is_own = bool(plan.resume and plan.resume.is_own)
    inputs = Inputs(RunFolder(plan.config.output_dir), read_only=True)
    plan = replace(plan, config=inputs.secure(plan.config, resuming=is_own))
    # A model that is too large to try need not be downloaded.
    source = starting_model(plan, None) if plan.resume else resolve_model(plan.config.model, weights=False)
    shape, machine = ModelShape.read(source.path), Machine.here()
    found = fit(plan, shape, machine)
    for device in trainer_devices(found.config, machine):
        pick_device(device)  # Each further worker would look for its own GPU.
    can_load = fits_one_worker(found.config, with_teacher(shape, plan), machine)
    if can_load and not plan.resume:
        source = with_weights(source)
    with tempfile.TemporaryDirectory(prefix="rl-check-") as scratch:
        folder, threads = RunFolder(Path(scratch)), share_cores(plan.config)
        builder = Builder(plan, found.config, folder, source, threads, None, Ranks(), display)
        return asyncio.run(_preview(builder, found, shape, machine, can_load))


def rehearse(plan: LaunchPlan, display: Display, *, tasks: list[str] | None = None) -> None:
    """Refuse what a later launch would, as far as that needs no weights and no server.

    A filter is to keep the problems of `tasks`.
    """
    config = plan.config
    source = starting_model(plan, None) if plan.resume else resolve_model(config.model, weights=False)
    found = fit(plan, ModelShape.read(source.path), Machine.here())
    found.enforce(plan)
    if config.trainer.lora:
        choose_layers(empty_model(source.path), config.trainer.lora.target_modules)

    async def load(builder: Builder) -> None:
        async with builder.cleanup:
            task, tokenizer, _ = await builder.load_data(launch_record(builder))
            if task and tasks:
                has_task(task.train.dataset, tasks)
            if plan.teacher:
                await open_teacher(plan, tokenizer, builder.cleanup)

    with tempfile.TemporaryDirectory(prefix="rl-check-") as scratch:
        folder, threads = RunFolder(Path(scratch)), share_cores(config)
        asyncio.run(load(Builder(plan, found.config, folder, source, threads, None, Ranks(), display)))


async def _preview(
    builder: Builder, found: Fit, shape: ModelShape, machine: Machine, can_load: bool
) -> Preview:
    plan, config, resume = builder.plan, builder.settled, builder.plan.resume
    async with builder.cleanup:
        record = launch_record(builder)
        task, tokenizer, data = await builder.load_data(record)
        if resume:
            announce(plan, record, resume, find_changes(plan.config, record, resume))
            parts = data.parts() if isinstance(data, OfflineSource) else {"buffer": data}
            for name, part in parts.items() if plan.restores_data else ():
                part.restore(Slot(resume.checkpoint.path, name))
        teaching = await open_teacher(plan, tokenizer, builder.cleanup, patience=CONNECT_SECONDS)
        tried = builder if can_load else in_miniature(builder, tokenizer, machine)

        def attempt(trial: Callable[[Builder], Finding]) -> Finding:
            if tried is None:
                return Finding(None, "not even a few layers of the model can be tried here")
            return trial(tried) if can_load else on_miniature(partial(trial, tried))

        training = attempt(try_trainer)
        if config.has_embedded_server:
            sampling = attempt(partial(try_server, context_length=tokenizer.context_length))
        else:
            sampling = await _other_sampling(config, builder.source)
        # A miniature's cache holds another number of tokens.
        served = sampling.longest if can_load or not config.has_embedded_server else None
        seq_len = min(longest_rollout(config, shape), served or config.orchestrator.seq_len)
        seq_len = min(seq_len, teaching.longest_rollout or seq_len)
        if isinstance(data, OfflineSource):
            examples = await first_examples(data, tokenizer, resume.checkpoint.step if resume else 0)
        else:
            assert task is not None
            examples = await first_prompts(config, task, tokenizer, seq_len)
    quantisation = quantisation_of(builder.source.path)
    holds_a_run = any((config.output_dir / name).exists() for name in RUN_ENTRIES)
    return Preview(
        plan=plan,
        fit=found,
        shape=shape,
        machine=machine,
        quantisation=quantisation.method if quantisation else None,
        tokenizer=tokenizer,
        data=data.describe(),
        examples=examples,
        seq_len=seq_len,
        tried="model" if can_load else "miniature" if tried else "nothing",
        training=training,
        sampling=sampling,
        inexact_reason=builder.inexact_reason(
            task, sampling.inexact_reason or teaching.inexact_reason, training.inexact_reason
        ),
        sets_aside=holds_a_run and not (resume and resume.is_own),
    )


async def _other_sampling(config: RunConfig, source: ModelSource) -> Finding:
    if not config.needs_server:
        return Finding(None, "nothing is sampled")
    if config.orchestrator.client.base_url:
        return await ask_servers(config, source)
    check_vllm_model(source, config.inference, reloads=config.trainer.lora is None)
    return Finding(True, None, UNREPEATABLE)
