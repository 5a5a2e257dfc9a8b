"""`rl check`: what a run would do."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..core.errors import UserError
from ..core.memory import heavy_imports, tune_memory
from .options import TrustCode
from .terminal import show

if TYPE_CHECKING:
    from ..run.preview.examples import Example
    from ..run.preview.preview import Preview
    from ..run.preview.trials import Finding
    from ..run.resume.plan import LaunchPlan
    from .settings.resolve import Layers
    from .view.logs import Logs

_LONGEST_SHOWN = 4000


def check(
    context: typer.Context,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    trust_code: TrustCode = False,
) -> None:
    """Load the model and the data of a run, and say what it would do. Nothing is trained or written.

    It takes every flag of `rl --help`, and exits with status 2 if the run would be refused.
    """
    from .settings.dry_run import checked_plan
    from .settings.resolve import read_layers
    from .stages.progress import find_plan

    layers = read_layers(context.args)
    if staged := find_plan(layers, trust_code=trust_code):
        return _check_stages(staged, context.obj, as_json, trust_code)
    found = _preview(checked_plan(layers, trust_code=trust_code), context.obj)
    if as_json:
        sys.stdout.write(json.dumps(_as_record(found)) + "\n")
    else:
        _show(found)
    _enforce(found)


def _check_stages(layers: Layers, logs: Logs, as_json: bool, trust_code: bool) -> None:
    """The JSON is that of the next stage to run, with all that are left under `stages`."""
    from .stages.checks import launches
    from .stages.progress import read_progress
    from .stages.settings import about, read_plan

    plan, previews = read_plan(layers), {}
    left = list(launches(plan, read_progress(plan, trust_code=trust_code), trust_code=trust_code))
    for stage, launch in left:
        with about(f"Stage {stage.number}"):
            previews[stage.number] = found = launch and _preview(launch, logs)
        if not as_json:
            show("\n" * (len(previews) > 1) + plan.describe(stage), "bold")
            if found:
                _show(found)
            else:
                show("It reads what an earlier stage writes, so only its settings were checked.")
    if as_json:
        records = [{"stage": at, **(_as_record(each) if each else {})} for at, each in previews.items()]
        sys.stdout.write(json.dumps({**next(iter(records), {}), "stages": records}) + "\n")
    elif not left:
        show(f"The plan in {plan.folder} is finished.")
    for number, found in previews.items():
        with about(f"Stage {number}"):
            if found:
                _enforce(found)


def _preview(plan: LaunchPlan, logs: Logs) -> Preview:
    tune_memory()
    with heavy_imports():
        from ..run.preview.preview import preview

    return preview(plan, logs)


def _show(found: Preview) -> None:
    for label, text in _lines(found):
        show(f"{label:<10}{text}")
    for example in found.examples:
        _show_example(example, found)


def _enforce(found: Preview) -> None:
    found.fit.enforce(found.plan)
    if not found.examples:
        raise UserError("None of the problems that were tried reached the model. A notice above says why.")


def _as_record(found: Preview) -> dict[str, Any]:
    config, peaks, chat = found.fit.config, found.fit.peaks, found.tokenizer.chat
    device = found.machine.device(config.trainer.device)
    return {
        "model": config.model.name,
        "parameters": found.shape.parameters,
        "trained_parameters": found.trained_parameters,
        "quantisation": found.quantisation,
        "algorithm": config.algorithm,
        "resumes_from_step": found.plan.resume.checkpoint.step if found.plan.resume else None,
        "device": device,
        "dtype": config.trainer.dtype,
        "sampler_dtype": config.inference.dtype if config.has_embedded_server else None,
        "tried": found.tried,
        "batched_sampling": found.sampling.is_fast,
        "batched_sampling_reason": found.sampling.reason,
        "prefix_trees": found.training.is_fast,
        "prefix_trees_reason": found.training.reason,
        "tool_format": chat.tool_format,
        "reasoning_format": chat.reasoning_format,
        "end_tokens": _end_tokens(found),
        "exact_resume": found.is_exact,
        "inexact_reason": found.inexact_reason,
        "peak_memory_bytes": peaks.peak(device),
        "memory": {
            name: {"peak_bytes": peaks.peak(name), "total_bytes": found.machine.memory(name), "parts": parts}
            for name, parts in peaks.parts.items()
        },
        "fits": found.fit.shortage is None,
        "examples": [asdict(example) for example in found.examples],
    }


def _lines(found: Preview) -> Iterator[tuple[str, str]]:
    config, chat, resume = found.fit.config, found.tokenizer.chat, found.plan.resume
    undone = f", with {found.quantisation} undone" if found.quantisation else ""
    yield "Model", f"{config.model.name}: {found.shape.parameters:,} parameters{undone}."
    first = resume.checkpoint.step + 1 if resume else 1
    steps = f"steps {first} to {config.max_steps}" if first <= config.max_steps else "no step is left"
    aside = " The run that is there would be set aside." if found.sets_aside else ""
    yield "Run", f"{config.algorithm}, {steps}, in {config.output_dir}.{aside}"
    yield "Data", f"{found.data.removesuffix('.')}."
    if chat.tool_format == "text":
        yield "Tools", f"The template has no format that rl knows, so a call is {chat.traits.calls.example}."
    else:
        yield "Tools", f"In the model's own format ({chat.tool_format})."
    yield "Reasoning", f"Read apart from the answer, in the format {chat.reasoning_format}."
    yield (
        "Turns end",
        f"At {' or '.join([*_end_tokens(found), *map(repr, config.orchestrator.sampling.stop)])}.",
    )
    what = (
        f"An adapter of about {found.trained_parameters:,} parameters"
        if config.trainer.lora
        else "All weights"
    )
    workers = f" with {config.trainer.workers} workers" if config.trainer.workers > 1 else ""
    place = f"on {found.machine.device(config.trainer.device)}{workers} in {config.trainer.dtype}"
    yield "Training", f"{what}, {place}. {_path(found.training, 'On prefix trees', 'On plain rows')}"
    again = (
        ", and layers are computed again to save memory" if config.trainer.activation_checkpointing else ""
    )
    yield "", f"A pass takes up to {config.trainer.pass_tokens:,} tokens{again}."
    if config.needs_server:
        yield "Sampling", f"{_server(found)}. {_path(found.sampling, 'In batches', 'One sequence at a time')}"
    if found.tried == "miniature":
        yield "", "The model is too large to load here, so these paths were tried on a miniature of it."
    exactness = {True: "Bit for bit.", False: f"Not bit for bit: {found.inexact_reason}.", None: "Not known."}
    saves = "" if config.ckpt else " Without --ckpt, the run saves only when it is stopped."
    yield "Resume", exactness[found.is_exact] + saves
    for at, device in enumerate(found.fit.peaks.parts):
        total = f", of {size / 2**30:.1f}" if (size := found.machine.memory(device)) else ""
        yield "" if at else "Memory", f"About {found.fit.peaks.describe(device)}{total}."


def _server(found: Preview) -> str:
    config = found.fit.config
    if urls := config.orchestrator.client.base_urls:
        return f"By the server at {', '.join(urls)}"
    if not config.has_embedded_server:
        return "By vLLM, which was not started"
    device = found.machine.device(config.inference.device)
    return f"By the embedded server, on {device} in {config.inference.dtype}"


def _path(finding: Finding, fast: str, plain: str) -> str:
    if finding.is_fast:
        return f"{fast}."
    return f"{'Its path is not known' if finding.is_fast is None else plain}: {finding.reason}."


def _end_tokens(found: Preview) -> list[str]:
    return [found.tokenizer.decode([token], False) for token in sorted(found.tokenizer.end_token_ids)]


def _show_example(example: Example, found: Preview) -> None:
    config, count = found.fit.config, sum(len(span.token_ids) for span in example.spans)
    origin = f" of {example.environment}" if example.environment else ""
    side = f"{example.side}, " if example.side else ""
    show(f"\nProblem {example.problem_id}{origin}, {side}{count:,} tokens", "bold")
    for span in example.spans:
        text = span.text
        if (cut := len(text) - _LONGEST_SHOWN) > 0:
            text = f"{text[: _LONGEST_SHOWN // 2]}[... {cut:,} more ...]{text[-_LONGEST_SHOWN // 2 :]}"
        # A line break at the end of a prompt is a token, and would not show.
        for line in text.replace("\n", "\\n\n").removesuffix("\n").split("\n"):
            show(f"  {'trained' if span.trained else 'context'} | {line}", "green" if span.trained else "")
    if not config.is_offline:
        room = found.seq_len - count
        most = min(room, config.orchestrator.sampling.max_tokens or room)
        show(f"  trained | (each turn of the model's, with its end token: up to {most:,} tokens)", "green")
