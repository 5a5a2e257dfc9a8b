"""One evaluation outside a run: on the embedded server as training samples, or on an endpoint by chat."""

import asyncio
import logging
import os
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import openai
from rich.console import Console
from rich.progress import Progress

from buffers.export import check_destination, write_history
from buffers.problems import ProblemSet
from orchestrator.client import InferenceClient, _is_loopback
from orchestrator.endpoint import ChatDialogue, Endpoint, served_model
from orchestrator.environments.loading import load_task
from orchestrator.environments.task import Task
from orchestrator.eval_config import EvalConfig
from orchestrator.evaluation import Evaluation, Evaluator
from orchestrator.rollouts import RolloutSampler, Sampler
from policy.source import resolve_model
from policy.tokenizer import ChatTokenizer
from rl.config import RunConfig
from rl.eval_settings import UNNAMED, EvalSettings
from rl.server_process import embedded_server
from rlcore.errors import RunError, UserError
from rlcore.records import Group, Origin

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


def run_evaluation(settings: EvalSettings, split: Split | None, outputs: Outputs) -> Evaluation:
    outputs.check()
    orchestrator = settings.config.orchestrator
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
        evaluation = asyncio.run(_evaluate(settings, task, problems, which, outputs.samples))
        if outputs.buffer is not None and evaluation.reward is not None:
            write_history(problems, evaluation.groups, outputs.buffer)
        return evaluation


async def _evaluate(
    settings: EvalSettings, task: Task, problems: ProblemSet, which: str, samples: Path | None
) -> Evaluation:
    config = settings.config
    connect = _on_endpoint if config.orchestrator.client.base_url else _on_embedded_server
    async with connect(config, task) as (sampler, model):
        evaluator = Evaluator(
            config.orchestrator.eval or EvalConfig(),
            task,
            sampler,
            seed=config.seed,
            max_tokens=config.orchestrator.sampling.max_tokens,
            problems=problems,
        )
        count = len(evaluator.problems)
        logger.info("Evaluating %s on %d of %d problems (%s).", model, count, len(problems), which)
        with _watching(count) as on_group:
            return await evaluator.evaluate(Origin(policy_version=settings.step), samples, on_group)


@asynccontextmanager
async def _on_embedded_server(config: RunConfig, task: Task) -> AsyncIterator[tuple[Sampler, str]]:
    orchestrator = config.orchestrator
    source = resolve_model(config.model)
    with embedded_server(source, config.inference, max_restarts=orchestrator.client.max_restarts) as server:
        tokenizer = ChatTokenizer.load(source.path)
        client = InferenceClient(
            orchestrator.client,
            base_url=server.base_url,
            token=server.token,
            model=source.name,
            death_notice=server.death_notice,
        )
        try:
            seq_len = min(
                orchestrator.seq_len, (await client.connect()).max_model_len or orchestrator.seq_len
            )
            timeout = orchestrator.environment_timeout
            yield RolloutSampler(task, client, tokenizer, seq_len=seq_len, timeout=timeout), source.name
        except RunError:
            if server.refusal is not None:
                raise UserError(server.refusal) from None
            raise
        finally:
            await client.close()


@asynccontextmanager
async def _on_endpoint(config: RunConfig, task: Task) -> AsyncIterator[tuple[Sampler, str]]:
    options = config.orchestrator.client
    key = os.environ.get(options.api_key_var)
    if not key and "api_key_var" in options.model_fields_set:
        raise UserError(
            f"The environment variable {options.api_key_var}, for the endpoint's key, is not set."
        )
    async with openai.AsyncOpenAI(
        base_url=options.base_url,
        api_key=key or "none",  # Left unset, the client would send OPENAI_API_KEY to any address.
        max_retries=options.max_retries,
        timeout=options.timeout,
        http_client=openai.DefaultAsyncHttpxClient(trust_env=not _is_loopback(options.base_url or "")),
    ) as client:
        model = (
            config.model.name if config.model.name != UNNAMED else await served_model(client, "--model-name")
        )
        deadline = options.timeout * (options.max_retries + 1)
        endpoint = Endpoint(client, model, max_concurrent=options.max_concurrent, timeout=deadline)
        sampler = Sampler(
            task, partial(ChatDialogue, endpoint=endpoint), config.orchestrator.environment_timeout
        )
        yield sampler, f"{model} at {options.base_url}"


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
