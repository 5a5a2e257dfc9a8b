"""Reinforcement learning for language models. The names exported here are the whole public API."""

import importlib
from typing import TYPE_CHECKING, Any

from rl import _packages

_packages.pin()

# Imported on first use, so that `rl --help` loads none of it.
_EXPORTS = {
    "BasePipeline": "trainer.pipelines",
    "BaseRolloutStore": "trainer.stores",
    "Buffer": "buffers.base",
    "Callback": "orchestrator.callbacks",
    "Environment": "orchestrator.environments.base",
    "Episode": "orchestrator.environments.base",
    "Group": "rlcore.records",
    "ILQLElement": "trainer.elements",
    "ILQLRolloutStorage": "trainer.stores",
    "PPORLElement": "trainer.elements",
    "PPORolloutStorage": "trainer.stores",
    "Problem": "rlcore.records",
    "PromptPipeline": "trainer.pipelines",
    "Rollout": "rlcore.records",
    "RolloutRequest": "orchestrator.standalone",
    "RunControl": "orchestrator.callbacks",
    "RunError": "rlcore.errors",
    "Score": "orchestrator.environments.base",
    "UserError": "rlcore.errors",
    "load_environment": "orchestrator.standalone",
    "run_rollouts": "orchestrator.standalone",
    "train": "rl.api",
}

if TYPE_CHECKING:
    from buffers.base import Buffer as Buffer
    from orchestrator.callbacks import Callback as Callback
    from orchestrator.callbacks import RunControl as RunControl
    from orchestrator.environments.base import Environment as Environment
    from orchestrator.environments.base import Episode as Episode
    from orchestrator.environments.base import Score as Score
    from orchestrator.standalone import RolloutRequest as RolloutRequest
    from orchestrator.standalone import load_environment as load_environment
    from orchestrator.standalone import run_rollouts as run_rollouts
    from rl.api import train as train
    from rlcore.errors import RunError as RunError
    from rlcore.errors import UserError as UserError
    from rlcore.records import Group as Group
    from rlcore.records import Problem as Problem
    from rlcore.records import Rollout as Rollout
    from trainer.elements import ILQLElement as ILQLElement
    from trainer.elements import PPORLElement as PPORLElement
    from trainer.pipelines import BasePipeline as BasePipeline
    from trainer.pipelines import PromptPipeline as PromptPipeline
    from trainer.stores import BaseRolloutStore as BaseRolloutStore
    from trainer.stores import ILQLRolloutStorage as ILQLRolloutStorage
    from trainer.stores import PPORolloutStorage as PPORolloutStorage

__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'rl' has no attribute {name!r}")
    return getattr(importlib.import_module(_EXPORTS[name]), name)


def __dir__() -> list[str]:
    return __all__
