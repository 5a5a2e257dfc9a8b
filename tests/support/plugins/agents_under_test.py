"""Agents as users write them."""

import asyncio
import json
import random

ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Adds.",
        "parameters": {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}},
    },
}


async def say(client, *messages, **options):
    """Texts are the user's and the model's in turn."""
    roles = ("user", "assistant")
    messages = [{"role": roles[at % 2], "content": text} for at, text in enumerate(messages)]
    reply = await client.chat.completions.create(model="any", messages=messages, **options)
    return reply.choices[0].message.content


async def five_turns(prompt, client):
    said = [prompt]
    for _ in range(5):
        said += [await say(client, *said), "again"]
    return said[-2]


async def parallel(prompt, client):
    """Two follow-ups to one turn and a side call, each after a delay that no seed decides."""

    async def late(*messages):
        await asyncio.sleep(random.SystemRandom().random() / 30)
        return await say(client, *messages)

    first = await late(prompt)
    replies = await asyncio.gather(late(prompt, first, "why"), late(prompt, first, "how"), late("aside"))
    return await late(prompt, first, "why", replies[0], "".join(replies)) + first


def careless(messages, client):
    """Writes the history back with other ids and spacing, and without reasoning or the words around calls."""
    while True:
        reply = client.chat.completions.create(model="any", messages=messages, tools=[ADD]).choices[0].message
        if not reply.tool_calls:
            return reply.content
        calls, results = [], []
        for call in reply.tool_calls:
            arguments, name = json.loads(call.function.arguments), f"{random.randrange(10**9):09}"
            written = json.dumps(dict(reversed(arguments.items())), indent=3)
            calls.append({"id": name, "type": "function", "function": {"name": "add", "arguments": written}})
            results.append({"role": "tool", "tool_call_id": name, "content": str(sum(arguments.values()))})
        messages += [{"role": "assistant", "content": None, "tool_calls": calls}, *results]


def length(completion):
    return sum(completion.encode()) % 5
