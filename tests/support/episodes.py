"""Episodes against a model whose turns are written out, since a random one cannot follow a format."""

import asyncio

from rl import Environment, Problem, RolloutRequest
from rl.core.records import Completion, Origin
from rl.model.tokenizer import ChatTokenizer
from rl.orchestrator.environments.task import EnvironmentSet
from rl.orchestrator.rollouts.sampler import RolloutSampler
from tests.support.models import build_tokenizer


def chat_tokenizer(template=None, *, extra_tokens=(), extra_ends=()):
    tokenizer = build_tokenizer()
    if template is not None:
        tokenizer.chat_template = template
    tokenizer.add_tokens(list(extra_tokens))
    tokenizer.add_special_tokens({"additional_special_tokens": list(extra_ends)})
    ends = frozenset(tokenizer.convert_tokens_to_ids(["<|end|>", *extra_ends]))
    return ChatTokenizer(tokenizer, ends, 512)


class ScriptedModel:
    """`script(prompt_text, seed)` gives a turn: text, which gets an end token, or a list of ids."""

    def __init__(self, tokenizer, script):
        self.tokenizer = tokenizer
        self.script = script
        self.calls = []

    async def complete(self, prompt_ids, *, seed, temperature, max_tokens, top_p, stop):
        self.stop = stop
        self.calls.append({"prompt_ids": tuple(prompt_ids), "seed": seed, "max_tokens": max_tokens})
        turn = self.script(self.tokenizer.decode(prompt_ids, skip_special_tokens=False), seed)
        if asyncio.iscoroutine(turn):
            turn = await turn
        ids = self.tokenizer.encode(f"{turn}<|end|>") if isinstance(turn, str) else turn
        reason = "length" if len(ids) >= max_tokens else "stop"
        ids = tuple(ids[:max_tokens])
        return Completion(ids, (-1.0,) * len(ids), self.tokenizer.decode(ids), reason)


def in_turn(*turns):
    """A script that says these, one a turn."""
    return lambda prompt, seed: turns[prompt.count("<|start|>assistant") - 1]


class Chat(Environment):
    """Says "again" until `max_turns`, and rewards anything."""

    def __init__(self, max_turns=1):
        self.max_turns = max_turns

    def respond(self, episode):
        return "again"

    def score(self, episode):
        return 1.0


def play(
    environment,
    model,
    *,
    count=1,
    prompt="hi",
    problem=None,
    seq_len=2000,
    timeout=60,
    may_stop=False,
    **request,
):
    """A group of `count` rollouts, whose seeds are 0, 1, ..."""
    sampler = RolloutSampler(
        EnvironmentSet({None: environment}), model, model.tokenizer, seq_len=seq_len, timeout=timeout
    )
    problem = problem or Problem("p", prompt)
    requests = [RolloutRequest(problem, seed, **request) for seed in range(count)]
    return asyncio.run(sampler.sample_group(requests, Origin("run", "vocabulary", 3), may_stop=may_stop))


def scripted(*turns, **tokenizer_options):
    return ScriptedModel(chat_tokenizer(**tokenizer_options), in_turn(*turns))


def trained_text(model, trace):
    ids = [token for token, trained in zip(trace.token_ids, trace.trainable, strict=True) if trained]
    return model.tokenizer.decode(ids, skip_special_tokens=False)


def whole_text(model, trace):
    return model.tokenizer.decode(trace.token_ids, skip_special_tokens=False)
