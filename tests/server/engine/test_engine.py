import contextlib
import itertools
import queue
import random
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from rl.core.errors import UserError
from rl.protocol.errors import ApiError
from rl.server.config import InferenceConfig
from rl.server.engine import batched
from rl.server.engine.batched import BatchedRunner
from rl.server.engine.engine import Engine
from rl.server.engine.forward import layers
from rl.server.engine.generation import SequenceRequest
from rl.server.engine.sampling import SamplingParams
from rl.server.engine.scheduler import Job
from tests.support.models import ARCHITECTURES, build_model
from tests.support.runs import wait_for

LLAMA = ARCHITECTURES["llama"]
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
    "original_max_position_embeddings": 64,
}
# Name: architecture, settings, and whether it must be batched.
MODELS = {
    "llama": ("llama", {"attention_bias": True}, True),
    "qwen3": ("qwen3", {}, True),
    "gpt2": ("gpt2", {}, True),
    "window": ("mistral", {}, True),
    "window over a block": ("mistral", {"sliding_window": 70}, True),
    "soft caps": ("gemma2", {"attn_logit_softcapping": 0.3}, True),
    "alibi": ("bloom", {}, False),
    "mamba": ("mamba", {}, False),
    "rwkv": ("rwkv", {"hidden_size": 32, "num_hidden_layers": 2, "rescale_every": 1}, False),
    "long rope": (
        "phi3",
        {**LLAMA, "rope_parameters": LONG_ROPE, "original_max_position_embeddings": 64},
        False,
    ),
    "experts": ("mixtral", {**LLAMA, "num_local_experts": 4}, True),
}


def build(folder, name, seed=0, **more):
    architecture, settings, _ = MODELS[name]
    # Large weights make attention sharp, so that a wrong key shows in the logprobs.
    return build_model(folder, architecture, seed, **{"initializer_range": 0.3, **settings, **more})


def start(path, **config):
    return contextlib.closing(Engine(path, InferenceConfig(**config)))


def submit(engine, orders, **options):
    inbox = queue.Queue()
    engine.submit(Job(orders, inbox.put, **options))
    return inbox


def sample(engine, orders):
    inbox = submit(engine, orders)
    chunks = [inbox.get(timeout=60) for _ in orders]
    return [chunk.tokens for chunk in sorted(chunks, key=lambda chunk: chunk.index)]


def sample_cold_and_alone(engine, path, orders):
    results = []
    for order in orders:
        engine.update_weights(path, "same").result(60)
        results += sample(engine, [order])
    return results


def prompt(length, seed=0):
    return tuple(random.Random(seed).choices(range(256), k=length))


def crowd():
    """Prompts that share stems of several lengths, and end on both sides of a block's edge."""
    shapes = [(0, 1), (0, 5), (3, 9), (60, 2), (63, 0), (64, 0), (64, 1), (70, 55), (126, 0)]
    return [
        SequenceRequest(
            prompt(stem) + prompt(tail, seed=index + 1), 2 * index + member, 6, SamplingParams(temperature)
        )
        for index, (stem, tail) in enumerate(shapes)
        for member, temperature in enumerate((0.3, 1.0))
    ]


def assert_matches_forward_pass(path, orders, results):
    model = AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager")
    model.train(model.config.model_type == "rwkv")  # In evaluation mode it rescales its weights.
    for order, tokens in zip(orders, results, strict=True):
        ids = list(order.prompt)
        for token in tokens:
            with torch.no_grad():
                logits = model(torch.tensor([ids]), use_cache=False).logits[0, -1]
            expected = (logits / order.sampling.temperature).log_softmax(0)[token.id]
            assert token.logprob == pytest.approx(float(expected), abs=2e-4)
            ids.append(token.id)


@pytest.mark.any_device
@pytest.mark.parametrize("name", MODELS)
def test_logprobs_match_a_plain_forward_pass_before_and_after_an_update(tmp_path, name):
    old, new = build(tmp_path / "old", name), build(tmp_path / "new", name, seed=1)
    orders = [
        SequenceRequest(prompt(length), length, 4, SamplingParams(temperature))
        for length, temperature in [(3, 0.6), (62, 1.0), (140, 1.3)]
    ]
    with start(old) as engine:
        assert isinstance(engine.model.runner, BatchedRunner) == MODELS[name][2]
        assert engine.model.deterministic
        assert_matches_forward_pass(old, orders, sample(engine, orders))
        if name != "long rope":  # Which starts again when it passes its short length.
            assert engine.model.runner.tokens_computed <= sum(len(order.prompt) + 3 for order in orders)
        engine.update_weights(new, "1").result(60)
        assert_matches_forward_pass(new, orders, sample(engine, orders))


@pytest.mark.any_device
@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2", "window", "soft caps", "alibi", "experts"])
def test_a_result_is_the_same_alone_or_crowded_and_cold_or_warm(tmp_path, name):
    path, orders = build(tmp_path, name), crowd()
    if not MODELS[name][2]:
        orders = orders[::4]
    with start(path) as engine:
        crowded = sample(engine, orders)
        assert sample(engine, orders[::-1])[::-1] == crowded
        assert sample_cold_and_alone(engine, path, orders) == crowded


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_an_activation_does_not_depend_on_where_its_row_falls(threads):
    model = torch.nn.Sequential(torch.nn.SiLU())
    layers.make_invariant(model)
    rows = torch.randn(101, 1003, generator=torch.Generator().manual_seed(0))
    torch.set_num_threads(threads)
    try:
        assert torch.equal(model(rows), torch.stack([model(row) for row in rows]))
    finally:
        torch.set_num_threads(1)


def test_results_are_invariant_on_two_threads_with_ragged_widths(tmp_path):
    path, orders = build(tmp_path, "llama", intermediate_size=1003, hidden_size=72), crowd()[8::3]
    try:
        with start(path, threads=2) as engine:
            assert isinstance(engine.model.runner, BatchedRunner)
            assert sample(engine, orders) == sample_cold_and_alone(engine, path, orders)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_tiles_stand_in_where_the_packed_kernel_is_not_invariant(tmp_path, monkeypatch, name):
    monkeypatch.setattr(layers.PackedLinear, "is_invariant", lambda self: False)
    path, orders = build(tmp_path / "old", name), crowd()[::3]
    with start(path) as engine:
        assert isinstance(engine.model.runner, BatchedRunner)
        assert sample(engine, orders) == sample_cold_and_alone(engine, path, orders)
        new = build(tmp_path / "new", name, seed=1)
        engine.update_weights(new, "1").result(60)
        assert_matches_forward_pass(new, orders[:2], sample(engine, orders[:2]))


def test_a_layer_packed_in_slabs_is_right_before_and_after_an_update(tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "_SLAB_OUTPUTS", 24)
    first, second = (build(tmp_path / str(seed), "llama", seed) for seed in (0, 1))
    orders = crowd()[:4]
    with start(first) as engine:
        assert isinstance(engine.model.runner, BatchedRunner)
        assert_matches_forward_pass(first, orders, sample(engine, orders))
        engine.update_weights(second, "1").result(60)
        assert_matches_forward_pass(second, orders, sample(engine, orders))


def test_a_later_turn_reuses_sampled_tokens_and_gets_the_same_bits(tmp_path):
    path, first = build(tmp_path, "llama"), SequenceRequest(prompt(50), 0, 30)
    with start(path) as engine:
        reply = tuple(token.id for token in sample(engine, [first])[0])
        second = SequenceRequest(first.prompt + reply + prompt(10, seed=1), 1, 5)
        warm = sample(engine, [second])
        assert engine.model.runner.tokens_computed == len(second.prompt) + 4
        assert sample_cold_and_alone(engine, path, [second]) == warm


def test_no_token_is_computed_twice_or_after_its_sequence_ends(tmp_path):
    ends = frozenset(range(0, 256, 8))
    orders = [
        SequenceRequest(prompt(70) + prompt(3, seed % 2), seed, 12, SamplingParams(0.3), ends)
        for seed in range(16)
    ]
    with start(build(tmp_path, "llama"), max_sequences=5) as engine:
        inboxes = [submit(engine, [order]) for order in orders]
        replies = [tuple(token.id for token in inbox.get(timeout=60).tokens) for inbox in inboxes]
        fed = [order.prompt + reply[:-1] for order, reply in zip(orders, replies, strict=True)]
        prefixes = {tokens[: end + 1] for tokens in fed for end in range(len(tokens))}
        assert engine.model.runner.tokens_computed == len(prefixes)
    assert len(set(map(len, replies))) > 1
    assert len({reply[0] for reply in replies}) < 8 < len(set(replies))


@pytest.mark.parametrize("blocks", [3, 4, 7])
def test_a_tight_cache_and_small_passes_change_no_result(tmp_path, monkeypatch, blocks):
    path = build(tmp_path, "llama")
    orders = random.Random(blocks).sample(crowd(), k=18)
    with start(path) as engine:
        roomy, work = sample(engine, orders), engine.model.runner.tokens_computed
    monkeypatch.setattr(batched, "_PASS_TOKENS", 37)
    block_bytes = 2 * 2 * 2 * 8 * 64 * 4  # keys and values, layers, heads, features, positions, float32
    with start(path, cache_gb=blocks * block_bytes / 2**30) as engine:
        assert engine.model.max_model_len == blocks * 64
        assert sample(engine, orders) == roomy
        assert engine.model.runner.tokens_computed > work


def test_unwritten_cache_memory_is_never_read(tmp_path, monkeypatch):
    path = build(tmp_path, "window")
    with start(path) as engine:
        clean = sample(engine, crowd())
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda self, *shape: self.new_full(shape, torch.nan))
    with start(path) as engine:
        assert isinstance(engine.model.runner, BatchedRunner)
        assert sample(engine, crowd()) == clean


def test_an_update_waits_for_earlier_requests_and_holds_back_later_ones(tmp_path):
    old, new = build(tmp_path / "old", "llama"), build(tmp_path / "new", "llama", seed=1)
    order = SequenceRequest(prompt(200), 0, 40)
    with start(new) as engine:
        on_new = sample(engine, [order])[0]
    with start(old) as engine:
        on_old = sample(engine, [order])[0]
        before = submit(engine, [replace(order, seed=1), order])
        engine.update_weights(new, "1")
        after = submit(engine, [order]).get(timeout=60)
        earlier = max(before.get(timeout=60), before.get(timeout=60), key=lambda chunk: chunk.index)
    assert on_old != on_new
    assert (earlier.tokens, earlier.weight_version) == (on_old, None)
    assert (after.tokens, after.weight_version) == (on_new, "1")


@pytest.mark.parametrize("name", ["llama", "mamba"])
def test_after_an_update_in_flight_each_token_has_the_logprob_of_one_version(tmp_path, name):
    old, new = build(tmp_path / "old", name), build(tmp_path / "new", name, seed=1)
    order, inbox = SequenceRequest(prompt(70), 0, 12), queue.Queue()

    def update_after_five_tokens(chunk):
        inbox.put(chunk)
        if inbox.qsize() == 5:
            waiting.extend(submit(engine, [order], weight_version=version) for version in ("0", "other"))
            updates.append(engine.update_weights(tmp_path / "absent", "bad", in_flight=True))
            updates.append(engine.update_weights(new, "1", in_flight=True))

    waiting, updates = [], []
    with start(old, max_sequences=1) as engine:
        engine.update_weights(old, "0").result(60)
        engine.submit(Job([order], update_after_five_tokens, stream=True, weight_version="0"))
        wait_for(lambda: inbox.qsize() == 12, 60)
        overtaken, mistaken = (each.get(timeout=60) for each in waiting)
        late = submit(engine, [order], weight_version="0").get(timeout=60)
    chunks = list(inbox.queue)
    assert [chunk.weight_version for chunk in chunks] == ["0"] * 5 + ["1"] * 7
    tokens = [token for chunk in chunks for token in chunk.tokens]
    assert_matches_forward_pass(old, [order], [tokens[:5]])
    rest = replace(order, prompt=(*order.prompt, *(token.id for token in tokens[:5])))
    assert_matches_forward_pass(new, [rest, order], [tokens[5:], overtaken.tokens])
    assert (updates[0].exception().status, mistaken.status, late.status) == (400, 409, 409)


def test_a_failure_while_copying_weights_stops_the_engine_rather_than_mix_versions(tiny_model, monkeypatch):
    def fail(self, weight):
        raise MemoryError("out of memory")

    with start(tiny_model) as engine:
        monkeypatch.setattr(layers.Linear, "load", fail)
        with pytest.raises(ApiError, match="out of memory"):
            engine.update_weights(tiny_model, "1").result(60)
        assert submit(engine, [SequenceRequest((1,), 0, 1)]).get(timeout=60).status == 503


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"max_model_len": 513}, "at most 512 tokens"),
        ({"max_model_len": 500, "cache_gb": 5e-5}, "Raise the server's cache_gb"),
        ({"device": "cuda:99"}, "cuda:99 is not available"),
    ],
)
def test_impossible_settings_are_refused_at_the_start(tiny_model, config, message):
    with pytest.raises(UserError, match=message):
        Engine(tiny_model, InferenceConfig(**config))


@pytest.mark.parametrize("name", ["llama", "mamba"])
def test_another_client_is_served_in_the_middle_of_a_large_request_and_changes_no_bit(tmp_path, name):
    path = build(tmp_path, name)
    large = [SequenceRequest(prompt(70), seed, 12) for seed in range(6)]
    small, chunks, count = SequenceRequest(prompt(9, seed=1), 9, 2), queue.Queue(), itertools.count()

    def deliver(chunk):
        chunks.put(("large", chunk))
        if next(count) == 6:
            engine.submit(Job([small], lambda chunk: chunks.put(("small", chunk)), client="other"))

    with start(path, max_sequences=2) as engine:
        alone = sample_cold_and_alone(engine, path, [*large, small])
        engine.submit(Job(large, deliver, stream=True))
        seen = [chunks.get(timeout=60) for _ in range(6 * 12 + 1)]
    place = [sender for sender, _ in seen].index("small")
    # A model that cannot be batched first finishes the sequence that it has begun.
    assert sum(bool(chunk.finish_reason) for _, chunk in seen[:place]) == (name == "mamba")
    assert seen.pop(place)[1].tokens == alone.pop()
    assert [tuple(each.tokens[0] for _, each in seen if each.index == index) for index in range(6)] == alone
