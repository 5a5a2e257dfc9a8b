"""The embedded server, over HTTP, against `model.generate`: 32 sequences that share next to nothing."""

import asyncio
import time

import openai
import torch
from benchmarks._duel import MODEL
from benchmarks._figures import meets, spread
from benchmarks._stories import story_prompts
from transformers import AutoModelForCausalLM, AutoTokenizer

from rl.core.config import ModelConfig
from rl.model.files.source import resolve_model
from rl.run.cores import usable_cores
from rl.server.config import InferenceConfig
from rl.server.process import ServerProcess, embedded_program

SEQUENCES, PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 32, 32, 128, 3


def main() -> bool:
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    models = [
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=each) for each in (torch.float32, torch.bfloat16)
    ]
    chats = story_prompts(SEQUENCES * (ROUNDS + 1), PROMPT_TOKENS)
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    program = embedded_program(
        resolve_model(ModelConfig(name=MODEL)), InferenceConfig(threads=usable_cores())
    )
    server = ServerProcess(program, max_restarts=0, patience=600)
    ours, theirs = [], []
    try:
        for number in range(ROUNDS + 1):
            # New prompts each time, so that the server's cache holds none of them.
            batch, count = prompts[number :: ROUNDS + 1], NEW_TOKENS if number else 16
            ours.append(asyncio.run(serve(server, batch, count)))
            inputs = tokenizer.pad({"input_ids": batch}, return_tensors="pt")
            # Round 0 warms up, and finds the faster precision.
            speed, model = max(
                ((generate(each, inputs, count), each) for each in models), key=lambda pair: pair[0]
            )
            theirs.append(speed)
            models = [model]
    finally:
        server.stop()
    print(f"  Tokens a second: {spread(ours[1:])} here, {spread(theirs[1:])} from generate in {model.dtype}.")
    return meets("Speed", [a / b for a, b in zip(ours[1:], theirs[1:], strict=True)], at_least=4)


async def serve(server: ServerProcess, prompts: list[list[int]], count: int) -> float:
    async with openai.AsyncOpenAI(base_url=server.base_url, api_key="none") as client:
        bodies = [{"prompt": ids, "max_tokens": count, "logprobs": 0, "ignore_eos": True} for ids in prompts]
        started = time.perf_counter()
        answers = await asyncio.gather(*(client.post("/completions", cast_to=object, body=b) for b in bodies))
        return sum(answer["usage"]["completion_tokens"] for answer in answers) / (
            time.perf_counter() - started
        )


def generate(model, inputs, count: int) -> float:
    started = time.perf_counter()
    output = model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=count, eos_token_id=None)
    return (output.numel() - inputs["input_ids"].numel()) / (time.perf_counter() - started)
