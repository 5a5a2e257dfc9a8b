"""A user's copy of the default loss and advantage beside the built-in ones, from rewards to the update."""

import random
import time
from pathlib import Path

import torch

from rl.core.config import ModelConfig
from rl.core.records import Group, Origin, Rollout
from rl.model.files.source import resolve_model
from rl.orchestrator.batches.advantages import AdvantageFunction
from rl.orchestrator.batches.batch import make_batch
from rl.orchestrator.config import OrchestratorConfig
from tests.support.samples import make_trace, make_trainer

from ._figures import meets

MODEL, EXAMPLE = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(__file__).parents[2] / "examples/my_algorithm.py"
STEPS, GROUPS, GROUP, PROMPT, ANSWER = 9, 4, 8, 45, 12


def main() -> bool:
    folder = resolve_model(ModelConfig(name=MODEL)).path
    sides = {
        name: (make_trainer(folder, loss={"type": loss}, optim={"lr": 2e-5}), AdvantageFunction(advantage))
        for name, loss, advantage in (
            ("built in", "ratio", "grpo"),
            ("own", f"{EXAMPLE}:loss", f"{EXAMPLE}:advantage"),
        )
    }
    ratios = []
    for step in range(1, STEPS + 2):
        sampled, seconds = groups(step), {}
        for name in sorted(sides, reverse=step % 2 == 0):
            (trainer, advantage), started = sides[name], time.process_time()
            trainer.step(make_batch(step, sampled, [], OrchestratorConfig(), advantage).samples, step)
            seconds[name] = time.process_time() - started
        ratios.append(seconds["own"] / seconds["built in"])
    weights = zip(*(trainer.model.parameters() for trainer, _ in sides.values()), strict=True)
    is_same = all(torch.equal(*pair) for pair in weights)
    print(f"After {STEPS + 1} steps of {MODEL}, the weights {'are the same bits' if is_same else 'DIFFER'}.")
    # The first step also takes the memory.
    return meets("The own functions' CPU time over the built-in ones'", ratios[1:], at_most=1.1) and is_same


def groups(seed):
    """Of the README's sizes. In the first, all rewards are equal, so neither side should compute it."""
    generator = random.Random(seed)

    def group(draw):
        prompt = generator.choices(range(1000), k=PROMPT)
        traces = [make_trace(prompt, generator.choices(range(1000), k=ANSWER), -12.0) for _ in range(GROUP)]
        rewards = [generator.random() if draw else 1.0 for _ in traces]
        made = (
            Rollout("p", "", "", (trace,), 1.0, "stop", Origin(), reward)
            for trace, reward in zip(traces, rewards, strict=True)
        )
        return Group(draw, "p", tuple(made))

    return [group(draw) for draw in range(GROUPS)]
