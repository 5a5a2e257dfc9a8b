"""Rollouts of an agent, through the real endpoint, against a model whose turns are written out."""

import asyncio
from contextlib import closing
from unittest import mock

from rl import Problem, RolloutRequest
from rl.core.records import Origin
from rl.orchestrator.environments.agent import TableAgent
from rl.orchestrator.environments.config import AgentArgs
from rl.orchestrator.environments.task import EnvironmentSet
from rl.orchestrator.rollouts.sampler import RolloutSampler


class Unpicky(TableAgent):
    """Rewards any answer with 1."""

    scores_groups = False

    async def score(self, episode):
        return 1.0


def environment_of(agent, **args):
    """`agent` is a function, or a command's words."""
    if isinstance(agent, list):
        return Unpicky(AgentArgs(dataset_name="unused", command=agent, **args))
    with mock.patch("rl.orchestrator.agents.function.load_plugin", return_value=agent):
        return Unpicky(AgentArgs(dataset_name="unused", agent="test:run", **args))


def play(agent, model, *, count=1, seq_len=4000, timeout=60, max_tokens=None, races=None, **args):
    """A group of `count` rollouts of the prompt "hi", whose seeds are 0, 1, ..."""
    with closing(environment_of(agent, **args)) as environment:
        task = EnvironmentSet({None: environment})
        sampler = RolloutSampler(task, model, model.tokenizer, seq_len=seq_len, timeout=timeout)
        sampler.on_race = ([] if races is None else races).append
        problem = Problem("p", "hi", answer="secret", info={"level": 2})
        requests = [RolloutRequest(problem, seed, max_tokens=max_tokens) for seed in range(count)]
        return asyncio.run(sampler.sample_group(requests, Origin()))
