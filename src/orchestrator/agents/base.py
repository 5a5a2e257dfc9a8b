"""What an agent is given, what bounds it, and how it fails."""

import os
from dataclasses import dataclass

MODEL = "policy"
"""Without a slash, before which some frameworks read the name of a provider."""


@dataclass(frozen=True)
class Access:
    """One rollout's way to the model. It ends with that rollout."""

    base_url: str
    api_key: str
    model: str = MODEL


@dataclass(frozen=True)
class AgentLimits:
    max_calls: int
    max_sampled_tokens: int | None = None
    max_concurrent: int | None = None
    """How many rollouts may run at once."""
    error_reward: float | None = None
    """For `AgentRaised`, once the model has answered a call."""


def agent_variables() -> dict[str, str]:
    """They keep its calls from going to a proxy, and openai-agents from uploading every rollout."""
    hosts = (os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "").split(",")
    direct = "*" if hosts == ["*"] else ",".join(dict.fromkeys(filter(None, [*hosts, "127.0.0.1"])))
    tracing = "OPENAI_AGENTS_DISABLE_TRACING"
    return {"no_proxy": direct, "NO_PROXY": direct, tracing: os.environ.get(tracing, "1")}


class AgentFailed(Exception):
    """The agent gave no answer, for a reason that is not the model's."""


class AgentRaised(AgentFailed):
    """The agent ended with an exception or an exit status. The model's mistake may have caused it."""


class AgentKilled(AgentFailed):
    """A signal ended the agent, as it may not another time."""
