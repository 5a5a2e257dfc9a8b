"""What an agent is given, what bounds it, and how it fails."""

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


class AgentFailed(Exception):
    """The agent gave no answer, for a reason that is not the model's."""


class AgentRaised(AgentFailed):
    """The agent ended with an exception or an exit status. The model's mistake may have caused it."""


class AgentKilled(AgentFailed):
    """A signal ended the agent, as it may not another time."""
