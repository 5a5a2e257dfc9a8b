"""Reinforcement learning for language models. The names exported here are the whole public API."""

import importlib
from typing import TYPE_CHECKING, Any

# Imported on first use, so that `rl --help` loads none of it.
_EXPORTS = {
    "BasePipeline": ".trainer.trlx",
    "BaseRolloutStore": ".trainer.trlx",
    "Buffer": ".buffers.base",
    "Callback": ".orchestrator.callbacks",
    "Environment": ".orchestrator.environments.base",
    "Episode": ".orchestrator.environments.base",
    "Group": ".core.records",
    "ILQLElement": ".trainer.trlx",
    "ILQLRolloutStorage": ".trainer.trlx",
    "PPORLElement": ".trainer.trlx",
    "PPORolloutStorage": ".trainer.trlx",
    "Problem": ".core.records",
    "PromptPipeline": ".trainer.trlx",
    "Rollout": ".core.records",
    "RolloutRequest": ".orchestrator.standalone",
    "RunControl": ".orchestrator.callbacks",
    "RunError": ".core.errors",
    "Score": ".core.records",
    "UserError": ".core.errors",
    "load_environment": ".orchestrator.standalone",
    "python_tool": ".orchestrator.sandbox.tool",
    "run_rollouts": ".orchestrator.standalone",
    "train": ".run.api",
}

if TYPE_CHECKING:
    from .buffers.base import Buffer as Buffer
    from .core.errors import RunError as RunError
    from .core.errors import UserError as UserError
    from .core.records import Group as Group
    from .core.records import Problem as Problem
    from .core.records import Rollout as Rollout
    from .core.records import Score as Score
    from .orchestrator.callbacks import Callback as Callback
    from .orchestrator.callbacks import RunControl as RunControl
    from .orchestrator.environments.base import Environment as Environment
    from .orchestrator.environments.base import Episode as Episode
    from .orchestrator.sandbox.tool import python_tool as python_tool
    from .orchestrator.standalone import RolloutRequest as RolloutRequest
    from .orchestrator.standalone import load_environment as load_environment
    from .orchestrator.standalone import run_rollouts as run_rollouts
    from .run.api import train as train
    from .trainer.trlx import BasePipeline as BasePipeline
    from .trainer.trlx import BaseRolloutStore as BaseRolloutStore
    from .trainer.trlx import ILQLElement as ILQLElement
    from .trainer.trlx import ILQLRolloutStorage as ILQLRolloutStorage
    from .trainer.trlx import PPORLElement as PPORLElement
    from .trainer.trlx import PPORolloutStorage as PPORolloutStorage
    from .trainer.trlx import PromptPipeline as PromptPipeline

__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'rl' has no attribute {name!r}")
    return getattr(importlib.import_module(_EXPORTS[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
