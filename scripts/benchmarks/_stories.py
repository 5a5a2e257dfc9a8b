"""Story prompts of a chosen length, which the model answers at length, and the time of a step on them."""

import json
import random
import tempfile
from pathlib import Path

from benchmarks._duel import MODEL, compare_steps
from transformers import AutoTokenizer

from rl.orchestrator.environments.reverse_text import NOUNS


def story_prompts(count: int, tokens: int) -> list[list[dict]]:
    """Two prompts share only their first few tokens, those of the chat template."""
    tokenizer, rng, prompts = AutoTokenizer.from_pretrained(MODEL), random.Random(0), []
    for _ in range(count):
        facts, chat = [], []
        while not chat or len(tokenizer.apply_chat_template(chat, return_dict=False)) < tokens - 8:
            facts.append("The {} is by the {}.".format(*rng.sample(NOUNS, 2)))
            chat = [
                {"role": "system", "content": " ".join(facts)},
                {"role": "user", "content": "Tell a very long story about it."},
            ]
        prompts.append(chat)
    return prompts


def story_args(
    folder: Path, *, prompt_tokens: int, new_tokens: int, steps: int, rollouts: int = 32
) -> list[str]:
    """The reward differs within nearly every group, so that no rollout is skipped for want of a gradient."""
    data, answer = folder / "stories.jsonl", "Once upon a time, a king lived in a house by the river."
    rows = [
        {"prompt": chat, "answer": answer} for chat in story_prompts(rollouts // 8 * steps, prompt_tokens)
    ]
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {
        "model-name": MODEL,
        "data": data,
        "reward": "similarity",
        "max-steps": steps,
        "async-level": 0,
        "trainer.optim.lr": 1e-6,
        "orchestrator.batch-size": rollouts,
        "orchestrator.rollouts-per-example": 8,
        "orchestrator.seq-len": 4096,
        "orchestrator.sampling.max-tokens": new_tokens,
    }
    return [word for key, value in settings.items() for word in (f"--{key}", str(value))]


def compare_stories(*, prompt_tokens: int, new_tokens: int, steps: int, target: float) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        args = story_args(Path(scratch), prompt_tokens=prompt_tokens, new_tokens=new_tokens, steps=steps)
        return compare_steps(args, target=target)
