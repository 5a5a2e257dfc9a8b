"""Hand-made samples for the trainer, and the plainest possible way to score them."""

import copy
import random
import threading
from dataclasses import replace
from pathlib import Path

import torch

from rl.core.disk import files_under
from rl.core.records import Origin, Rollout, Sample, Trace
from rl.core.stateful import Slot
from rl.model.files.source import ModelSource
from rl.trainer.config import TrainerConfig
from rl.trainer.trainer import Trainer


def make_trace(prompt, completion, logprob=-5.5):
    return Trace(
        (*prompt, *completion),
        (False,) * len(prompt) + (True,) * len(completion),
        (0.0,) * len(prompt) + (logprob,) * len(completion),
    )


def make_sample(*traces, advantage=1.0, temperature=1.0):
    return Sample(Rollout("problem", "", "", traces, temperature, "stop", Origin(), reward=0.0), advantage)


def make_batch(seed=0):
    """Shared and nested prefixes, a duplicate, a zero advantage, two temperatures, and a second turn."""
    generator = random.Random(seed)

    def tokens(count):
        return tuple(generator.randrange(256) for _ in range(count))

    system, answer = tokens(4), tokens(5)
    first, second = system + tokens(7), system + tokens(2)
    turns = make_trace(second + answer[:2] + tokens(2), tokens(3), logprob=-5.0)
    turns = Trace(turns.token_ids, (False,) * 6 + (True,) * 2 + turns.trainable[8:], (-5.0,) * 13)
    return [
        make_sample(make_trace(first, answer), advantage=1.0),
        make_sample(make_trace(first, answer), advantage=0.5),
        make_sample(make_trace(first, answer[:3]), advantage=-0.7, temperature=0.6),
        make_sample(make_trace(first, answer[:2] + tokens(6), logprob=-7.5), advantage=-1.2),
        make_sample(make_trace(first, tokens(4)), advantage=0.0),
        make_sample(turns, advantage=0.8, temperature=1.3),
        make_sample(make_trace(second, tokens(1)), make_trace(tokens(3), tokens(4), -5.8), advantage=-0.4),
    ]


def make_pairs(seed=0):
    """Three pairs, of which two share a prompt and one has two traces, and a rollout that is in none."""
    places = [(0, 1), (1, 1), (0, -1), (1, -1), (1, 0), (2, 1), (2, -1)]
    return [
        replace(each, draw=draw, advantage=side)
        for each, (draw, side) in zip(make_batch(seed), places, strict=True)
    ]


def make_trainer(folder, *, max_steps=10, micro_batch_size=None, weights=None, algorithm="grpo", **config):
    teacher = config.get("teacher", {}).get("name")
    return Trainer(
        TrainerConfig.model_validate({"device": "cpu", **config}),
        ModelSource("tiny", folder, "pin"),
        max_steps=max_steps,
        seed=0,
        micro_batch_size=micro_batch_size,
        algorithm=algorithm,
        weights=weights,
        teacher=teacher and ModelSource("teacher", Path(teacher), "pin"),
    )


class SetAfter(threading.Event):
    """A trainer's `cancelled`, which is set once it has been looked at this often."""

    def __init__(self, looks):
        super().__init__()
        self.looks = looks

    def is_set(self):
        self.looks -= 1
        return self.looks < 0


def train(trainer, samples, step=1):
    """One step's metrics, without its timings."""
    metrics = trainer.step(samples, step)
    return {name: value for name, value in metrics.items() if not name.startswith("time/")}


def plain_scores(model, rollout):
    """The logprobs and entropies of a rollout's trainable tokens, from one ordinary pass for each trace."""
    logprobs, entropies = [], []
    for trace in rollout.traces:
        ids, trainable = torch.tensor(trace.token_ids), torch.tensor(trace.trainable[1:])
        logits = model(ids[None, :-1], use_cache=False).logits[0]
        distributions = torch.distributions.Categorical(logits=logits / rollout.temperature)
        logprobs.append(distributions.log_prob(ids[1:])[trainable])
        entropies.append(distributions.entropy()[trainable])
    return torch.cat(logprobs), torch.cat(entropies)


def gradient_of(model):
    return torch.cat(
        [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()]
    )


def weights_of(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def plain_states(model, rollout):
    """The last hidden state before each of a rollout's trainable tokens."""
    return torch.cat(
        [
            model.base_model(torch.tensor([trace.token_ids[:-1]]))[0][0][list(trace.trainable[1:])]
            for trace in rollout.traces
        ]
    )


@torch.no_grad()
def randomise(heads):
    """New heads give 0 everywhere, which would hide mistakes. Fills them, and returns a copy."""
    generator = torch.Generator().manual_seed(0)
    for parameter in heads.parameters():
        parameter.normal_(0, 0.1, generator=generator)
    return copy.deepcopy(heads)


def saved_files(trainer, folder):
    """Checkpoint the trainer into `folder`, and return each file's content."""
    for name, part in trainer.parts().items():
        part.snapshot()(Slot(folder, name))
    return {path.relative_to(folder): path.read_bytes() for path in files_under(folder)}
