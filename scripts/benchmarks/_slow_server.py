"""A stand-in for vLLM that computes nothing: each answer only takes a time that follows from its seed."""

import asyncio
import json
import math
import random
import sys
from contextlib import suppress

SPREAD = 0.8
"""Of the latency's logarithm: one answer in a hundred takes over six times the median."""


def latency(seed: int, median: float) -> float:
    return median * math.exp(SPREAD * random.Random(seed).gauss())


class SlowServer:
    def __init__(self) -> None:
        self.label, self.median, self.tokens = "default", 0.0, 1
        self.flying = self.most = self.crowd = 0
        self.crowded = asyncio.Event()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
                length = int(head.partition("content-length:")[2].partition("\r")[0] or 0)
                body = json.loads(await reader.readexactly(length) or "{}")
                answer = json.dumps(await self.answer(head.split()[1], body)).encode()
                top = f"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: {len(answer)}"
                writer.write(top.encode() + b"\r\n\r\n" + answer)
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    async def answer(self, route: str, body: dict) -> dict:
        if route == "/v1/completions":
            self.flying += 1
            self.most = max(self.most, self.flying)
            if body["max_tokens"] == self.tokens:  # A rollout, and not the run's check of its servers.
                await self.wait_for_the_crowd()
            await asyncio.sleep(latency(body["seed"], self.median))
            self.flying -= 1
            logprobs = {"token_logprobs": [-5.5] * self.tokens}
            choice = {"token_ids": [70] * self.tokens, "logprobs": logprobs, "finish_reason": "length"}
            return {"choices": [{**choice, "text": "g" * self.tokens}]}
        if route == "/v1/models":
            return {"data": [{"id": "slow", "owned_by": "vllm"}]}
        if route == "/setup":
            most, self.most = self.most, 0
            self.median, self.tokens, self.crowd = body["median"], body["tokens"], body["crowd"]
            self.crowded.clear()
            return {"most_in_flight": most}
        self.label = body.get("new_version", self.label)
        return {"success": True, "weight_version": self.label}

    async def wait_for_the_crowd(self) -> None:
        """Answer nothing until `crowd` requests have been here at once, or plainly never will be."""
        if self.flying < self.crowd:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.crowded.wait(), 30)
        self.crowded.set()


async def serve_until_stdin_closes() -> None:
    server = await asyncio.start_server(SlowServer().serve, "127.0.0.1", 0, backlog=4096)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(serve_until_stdin_closes())
