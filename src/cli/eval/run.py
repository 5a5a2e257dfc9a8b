"""One evaluation outside a run: on its own server as training samples, or on an endpoint by chat."""

import asyncio
import datetime
import logging
import os
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rich.console import Console
from rich.progress import Progress

from ...buffers.storage.export import check_destination, write_history
from ...core.errors import RunError, UserError
from ...core.records import Group, Origin, RolloutRequest
from ...core.seeds import derive_seed
from ...core.stateful import Slot, read_json_snapshot
from ...data.problems import ProblemSet
from ...model.files.source import resolve_model
from ...model.tokenizer import load_tokenizer
from ...orchestrator.clients.connection import open_client
from ...orchestrator.clients.endpoint import Endpoint, served_model
from ...orchestrator.config import EvalConfig
from ...orchestrator.environments.task import Task, load_task
from ...orchestrator.evaluation import Evaluation, Evaluator, classes_of
from ...orchestrator.rollouts.checks import refuse_unembedded_tokens
from ...orchestrator.rollouts.dialogue import ChatDialogue
from ...orchestrator.rollouts.sampler import RoutedSampler, Sampler
from ...run.config import RunConfig
from ...run.resume.record import PART, LaunchRecord
from ...run.serving import start_serving
from .settings import UNNAMED, EvalSettings

logger = logging.getLogger(__name__)

Split = Literal["held-out", "train"]

_HOPELESS_PROBLEMS = 16
"""If this many problems fail before any gets a reward, the rest are not worth the wait."""


@dataclass(frozen=True)
class Outputs:
    samples: Path | None
    buffer: Path | None

    def check(self) -> None:
        """Refuse now what could not be written once the work is done."""
        if self.buffer is not None:
            check_destination(self.buffer)
        if self.samples is not None and (self.samples.exists() or self.samples == self.buffer):
            raise UserError(f"{self.samples} is taken. Give --samples a new file.")
        for path in filter(None, (self.samples, self.buffer)):
            folder = next(parent for parent in path.absolute().parents if parent.exists())
            if not folder.is_dir() or not os.access(folder, os.W_OK):
                raise UserError(f"Cannot write {path}: {folder} is not a folder that can be written to.")


def run_evaluation(
    settings: EvalSettings, split: Split | None, outputs: Outputs, by: Sequence[str] = ()
) -> Evaluation:
    outputs.check()
    orchestrator = settings.config.orchestrator
    if not orchestrator.has_reward:
        raise UserError("An evaluation needs a reward, and these settings have none. Give --reward.")
    holdout = orchestrator.eval.holdout if orchestrator.eval else None
    with closing(load_task(orchestrator.environment, holdout=holdout)) as task:
        if split is None:
            # A buffer is for training on, so it must not be made of the held-out problems by accident.
            split = "held-out" if outputs.buffer is None and (task.held_out or holdout) else "train"
        problems = task.train if split == "train" else task.held_out
        if problems is None:
            raise UserError(
                "No problem is held out. Pass --split train, or set --eval.holdout as the run did."
            )
        which = split if task.held_out is not None else "all"
        classes = classes_of(problems, by) if by else {}
        evaluation = asyncio.run(_evaluate(settings, task, problems, which, outputs.samples))
        if outputs.buffer is not None and evaluation.reward is not None:
            write_history(problems, evaluation.groups, outputs.buffer)
        return evaluation.broken_down(classes, (orchestrator.eval or EvalConfig()).pass_threshold)


async def _evaluate(
    settings: EvalSettings, task: Task, problems: ProblemSet, which: str, samples: Path | None
) -> Evaluation:
    config = settings.config
    on_endpoint = config.orchestrator.client.base_url
    connected = (
        _on_endpoint(config, task)
        if on_endpoint
        else _on_own_server(config, task, _first_day(settings.saved))
    )
    async with connected as (sampler, model):
        options = config.orchestrator.eval or EvalConfig()
        evaluator = Evaluator(
            options,
            task,
            sampler,
            seed=config.seed,
            max_tokens=config.orchestrator.sampling.max_tokens,
            stop=config.orchestrator.sampling.stop,
            problems=problems,
        )
        count = len(evaluator.problems)
        logger.info(
            "Evaluating %s on %d of %d problems (%s), at temperature %g and top-p %g.",
            *(model, count, len(problems), which, options.temperature, options.top_p),
        )
        with _watching(count) as on_group:
            return await evaluator.evaluate(Origin(policy_version=settings.step), samples, on_group)


def _first_day(saved: Path | None) -> datetime.date | None:
    """What the run's chat template took for today."""
    if saved is None or not (slot := Slot(saved, PART)).state.is_dir():
        return None
    return LaunchRecord.model_validate_json(read_json_snapshot(slot)).date


@asynccontextmanager
async def _on_own_server(
    config: RunConfig, task: Task, today: datetime.date | None
) -> AsyncIterator[tuple[Sampler, str]]:
    orchestrator = config.orchestrator
    source = resolve_model(config.model, loads=config.inference.engine != "vllm")
    with start_serving(config, source, config.inference.threads, trains=False) as serving:
        tokenizer = load_tokenizer(source.path, config.model.chat_template_kwargs, today)
        refuse_unembedded_tokens(tokenizer, task.train, task.held_out)
        client = serving.client()
        try:
            limit = (await serving.connect(client)).max_model_len or orchestrator.seq_len
            seq_len, timeout = min(orchestrator.seq_len, limit), orchestrator.environment_timeout
            yield RoutedSampler(task, client, tokenizer, seq_len=seq_len, timeout=timeout), source.name
        finally:
            await client.close()


@asynccontextmanager
async def _on_endpoint(config: RunConfig, task: Task) -> AsyncIterator[tuple[Sampler, str]]:
    options, model = config.orchestrator.client, config.model.name
    share = max(1, options.max_concurrent // len(options.base_urls))
    deadline = options.timeout * (options.max_retries + 1)
    endpoints: list[Endpoint] = []

    def open_dialogue(request: RolloutRequest) -> ChatDialogue:
        # By problem, so that a group finds its prompt in one server's cache.
        return ChatDialogue(request, endpoints[derive_seed(request.problem.id) % len(endpoints)])

    async with AsyncExitStack() as cleanup:
        for url in options.base_urls:
            client = open_client(
                url, options.read_key(), max_retries=options.max_retries, timeout=options.timeout
            )
            await cleanup.enter_async_context(client)
            if model == UNNAMED:
                model = await served_model(client, "--model-name")
            endpoints.append(
                Endpoint(
                    client,
                    model,
                    max_concurrent=share,
                    timeout=deadline,
                    template_kwargs=config.model.chat_template_kwargs,
                )
            )
        sampler = Sampler(task, open_dialogue, config.orchestrator.environment_timeout)
        yield sampler, f"{model} at {', '.join(options.base_urls)}"


@contextmanager
def _watching(total: int) -> Iterator[Callable[[Group], None]]:
    """Show progress on a terminal, and give up early when nothing at all gets a reward."""
    failed, rewarded = 0, False

    def on_group(group: Group) -> None:
        nonlocal failed, rewarded
        progress.advance(bar)
        rewarded = rewarded or bool(group.rewards)
        error = group.rollouts[0].error
        failed += error is not None and error.kind != "prompt_too_long"
        if error is not None and not rewarded and failed >= _HOPELESS_PROBLEMS:
            raise RunError(f"The first {failed} problems all failed. The latest cause: {error.message}")

    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress:
        bar = progress.add_task("Evaluating", total=total)
        yield on_group
