"""Environments from Python, without a trainer."""

import asyncio
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import openai
from pydantic import TypeAdapter

from ..core import records
from ..core.concurrency import map_bounded
from ..core.errors import UserError
from ..core.records import Origin, Rollout
from ..core.seeds import derive_seed
from ..data.mixing import rows_with_ids
from ..data.rows import as_dataset
from ..model.tokenizer import ChatTokenizer, load_tokenizer
from .clients.endpoint import Endpoint, served_model
from .environments.base import Environment, Rows
from .environments.config import EnvironmentConfig
from .environments.factory import build_environment, check_environment, without_stand_in
from .environments.task import EnvironmentSet
from .rollouts.dialogue import ChatDialogue
from .rollouts.sampler import RolloutSampler, Sampler

_REQUEST_SECONDS = 3600.0
_TOKENIZER_FILES = ["*.json", "*.jinja", "*.model", "*.txt"]


class RolloutRequest(records.RolloutRequest):
    """One attempt to be made at a problem."""

    __slots__ = ()

    @classmethod
    def from_dataset(
        cls,
        dataset: Rows,
        *,
        environment: Environment | None = None,
        rollouts_per_example: int = 1,
        seed: int = 0,
        temperature: float = 1.0,
        max_tokens: int | None = None,
    ) -> list[Self]:
        """Requests for every row, with the ids that a run would give. `environment` reads the rows."""
        if rollouts_per_example < 1:
            raise UserError(f"rollouts_per_example must be 1 or more, not {rollouts_per_example}.")
        rows = as_dataset(dataset, "The dataset")
        read = (environment or Environment()).problem
        problems = (read(problem_id, row) for problem_id, row in rows_with_ids(rows))
        return [
            cls(problem, derive_seed(seed, problem.id, index), temperature, max_tokens)
            for problem in problems
            for index in range(rollouts_per_example)
        ]


def load_environment(id: str, /, **args: Any) -> Environment:
    """The environment that `[environment]` with this `id` and these `args` would give a run."""
    config, stand_in = without_stand_in(
        TypeAdapter(EnvironmentConfig).validate_python({"id": id, "args": args})
    )
    if stand_in is not None:
        raise UserError(f"{id} does not read dataset_name. Give those rows to RolloutRequest.from_dataset.")
    return build_environment(config)


async def run_rollouts(
    environment: Environment,
    requests: Iterable[records.RolloutRequest],
    client: openai.AsyncOpenAI,
    *,
    model: str | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    seq_len: int | None = None,
    max_concurrent: int = 64,
    timeout: float = 600.0,
) -> list[Rollout]:
    """One scored rollout for each request, in order. One that failed has an `error` and no `reward`.

    Turns go through chat completions. With `tokenizer`, a model's name or folder, they go as token ids
    instead, as in training: the rollouts then carry `traces` of at most `seq_len` tokens.
    `model` is needed only if the server has several. `timeout` bounds each call to the environment.
    """
    check_environment(environment, "run_rollouts")
    if max_concurrent < 1 or timeout <= 0:
        raise UserError("max_concurrent and timeout must be above 0.")
    if seq_len is not None and tokenizer is None:
        raise UserError("seq_len needs a tokenizer to count with.")
    listed = list(requests)
    if not listed:
        return []
    environments = EnvironmentSet({None: environment})
    model = model or await served_model(client, "model=")
    endpoint = Endpoint(client, model, max_concurrent=max_concurrent, timeout=_REQUEST_SECONDS)
    if tokenizer is None:
        sampler, origin = Sampler(environments, partial(ChatDialogue, endpoint=endpoint), timeout), Origin()
    else:
        loaded = await asyncio.to_thread(find_tokenizer, os.fspath(tokenizer))
        seq_len = seq_len or loaded.context_length or 2048
        sampler = RolloutSampler(environments, endpoint, loaded, seq_len=seq_len, timeout=timeout)
        origin = Origin(tokenizer=loaded.fingerprint)
    return await _sample_by_problem(sampler, listed, origin, max_concurrent)


async def _sample_by_problem(
    sampler: Sampler, requests: Sequence[records.RolloutRequest], origin: Origin, at_once: int
) -> list[Rollout]:
    positions: dict[str, list[int]] = {}
    for position, request in enumerate(requests):
        positions.setdefault(request.problem.id, []).append(position)
    rollouts: dict[int, Rollout] = {}

    async def sample(group: list[int]) -> None:
        sampled = await sampler.sample_group([requests[position] for position in group], origin)
        rollouts.update(zip(group, sampled, strict=True))

    await map_bounded(sample, list(positions.values()), at_once)
    return [rollouts[position] for position in range(len(requests))]


def find_tokenizer(name: str, template_kwargs: Mapping[str, Any] | None = None) -> ChatTokenizer:
    from huggingface_hub import snapshot_download

    if (folder := Path(name).expanduser()).is_dir():
        return load_tokenizer(folder, template_kwargs)
    try:
        folder = Path(snapshot_download(name, allow_patterns=_TOKENIZER_FILES))
    except Exception as error:  # The hub's client raises its own errors and those of its HTTP library.
        raise UserError(f"The tokenizer {name} is no folder, and the hub did not give it: {error}") from error
    return ChatTokenizer.load(folder, template_kwargs)
