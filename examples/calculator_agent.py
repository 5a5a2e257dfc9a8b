"""An agent with one tool, written with openai-agents (pip install openai-agents)."""

import re

from agents import Agent, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled

set_tracing_disabled(True)


@function_tool
def calculate(expression: str) -> str:
    """Work out a sum such as 2 * 3."""
    if not (match := re.fullmatch(r"\s*(-?\d{1,20})\s*([-+*])\s*(-?\d{1,20})\s*", expression)):
        return "Write two integers with +, - or * between them."
    a, b = int(match[1]), int(match[3])
    return str({"+": a + b, "-": a - b, "*": a * b}[match[2]])


async def run(prompt, client, model):
    agent = Agent(
        name="Calculator",
        instructions="Use the tool, then give the number.",
        tools=[calculate],
        model=OpenAIResponsesModel(model, client),
    )
    return (await Runner.run(agent, prompt, max_turns=3)).final_output
