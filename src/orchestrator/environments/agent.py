"""Environments whose episodes an agent plays, by calling the model as it would call OpenAI."""

from ...core.errors import UserError
from ..agents.base import Access, AgentLimits
from ..agents.command import CommandAgent
from ..agents.endpoint import AgentEndpoint
from ..agents.function import FunctionAgent
from .base import Environment, Episode
from .config import AgentArgs
from .qa import QAEnvironment

_COMMANDS_AT_ONCE = 16


class AgentEnvironment(Environment):
    """One that grades itself leaves its reward in `episode.state`, for its `score`."""

    def __init__(self, limits: AgentLimits) -> None:
        self.limits = limits
        self.endpoint = AgentEndpoint()

    async def run_agent(self, episode: Episode, access: Access) -> str | None:
        """The agent's answer, or None for the model's last message. Cancelling must stop the agent."""
        raise NotImplementedError

    def close(self) -> None:
        self.endpoint.close()


class TableAgent(AgentEnvironment, QAEnvironment):
    """The `agent` environment: `qa`'s rows and rewards, with the user's function or command in between."""

    def __init__(self, args: AgentArgs, name: str = "agent") -> None:
        self._agent = load_agent(args)
        at_once = args.max_concurrent or (_COMMANDS_AT_ONCE if args.command else None)
        limits = AgentLimits(args.max_calls, args.max_sampled_tokens, at_once, args.error_reward)
        AgentEnvironment.__init__(self, limits)
        QAEnvironment.__init__(self, args, name)

    async def run_agent(self, episode: Episode, access: Access) -> str | None:
        problem = episode.problem
        # Not the answer, which the agent's tools could show to the model.
        given = {"prompt": problem.prompt, "messages": self.messages(problem), "info": dict(problem.info)}
        return await self._agent.run(given, access)

    def close(self) -> None:
        self._agent.close()
        AgentEnvironment.close(self)
        QAEnvironment.close(self)


def load_agent(args: AgentArgs) -> FunctionAgent | CommandAgent:
    if args.agent is None:
        return CommandAgent(args.command or ())
    agent = FunctionAgent(args.agent)
    if args.system_prompt and "messages" not in agent.keywords:
        raise UserError(
            f"system_prompt would have no effect, since the agent {args.agent} takes no messages."
        )
    return agent
