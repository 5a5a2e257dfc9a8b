"""One conversation of five turns, written as an agent and as an Environment."""

import zlib

from rl import Environment

TURNS, PRODDING = 5, "Go on."


def reward(completion):
    """Arbitrary, so that every group has a gradient."""
    return zlib.crc32(completion.encode()) % 100 / 100


async def run(messages, client, model):
    for _ in range(TURNS):
        reply = await client.chat.completions.create(model=model, messages=messages)
        text = reply.choices[0].message.content
        messages += [{"role": "assistant", "content": text}, {"role": "user", "content": PRODDING}]
    return text


class Story(Environment):
    max_turns = TURNS

    def dataset(self):
        """The benchmark's dataset_name stands in for it."""

    async def respond(self, episode):
        return PRODDING

    async def score(self, episode):
        return reward(episode.completion)


def load_environment():
    return Story()
