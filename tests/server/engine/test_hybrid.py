"""Models with recurrent layers, which go on only from the states that the cache has kept."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from rl.core.errors import UserError
from rl.run.memory.shape import ModelShape
from rl.server.engine import batched
from rl.server.engine.forward import recurrent
from rl.server.engine.generation import SequenceRequest
from rl.server.engine.hybrid import HybridRunner
from rl.server.engine.runner import Context
from rl.server.engine.sampling import SamplingParams
from rl.server.engine.scheduler import Job
from tests.server.engine.test_engine import (
    assert_matches_forward_pass,
    crowd,
    prompt,
    sample,
    sample_cold_and_alone,
    start,
    submit,
)
from tests.support.architectures import HYBRIDS, build_hybrid
from tests.support.runs import wait_for


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return build_hybrid(tmp_path_factory.mktemp("hybrid"), "delta rule")


@pytest.mark.any_device
@pytest.mark.parametrize("name", HYBRIDS)
def test_a_result_is_right_and_the_same_alone_or_crowded_and_cold_or_warm(tmp_path, name):
    path, orders = build_hybrid(tmp_path, name), crowd()
    with start(path, dtype="float32") as engine:
        assert isinstance(engine.model.runner, HybridRunner), engine.model.unbatched_reason
        crowded = sample(engine, orders)
        assert sample(engine, orders[::-1])[::-1] == crowded
        assert sample_cold_and_alone(engine, path, orders[::3]) == crowded[::3]
    assert_matches_forward_pass(path, orders[::7], crowded[::7])


@pytest.mark.parametrize(("name", "dtype"), [("delta rule", "float32"), ("mamba2", "bfloat16")])
def test_bits_hold_on_two_threads_and_in_bfloat16_whose_states_are_float32(
    tmp_path, monkeypatch, name, dtype
):
    path, orders = build_hybrid(tmp_path, name, hidden_size=72), crowd()[8::3]
    try:
        with start(path, threads=2, dtype=dtype) as engine:
            crowded = sample(engine, orders)
            assert {states.dtype for states in engine.model.runner._store._states} == {torch.float32}
            monkeypatch.setattr(recurrent, "_CPU_TEAM_BYTES", 1)
            assert sample_cold_and_alone(engine, path, orders) == crowded
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("gate", [torch.sigmoid, torch.Tensor.sigmoid, F.silu, F.softplus])
def test_a_gate_does_not_depend_on_where_its_row_falls(gate):
    rows = torch.randn(301, 7, generator=torch.Generator().manual_seed(0))
    with recurrent.InvariantCalls():
        assert torch.equal(gate(rows), torch.stack([gate(row) for row in rows]))


@pytest.mark.parametrize(("blocks", "slots"), [(3, 3), (40, 5), (40, 40)])
@torch.inference_mode()
def test_no_order_of_arrivals_pauses_and_evictions_changes_a_bit(path, monkeypatch, blocks, slots):
    """Three tokens make for many forks, and lost logits make sequences go back behind a saved state."""
    with start(path) as engine:
        model = engine.model.runner._model
    monkeypatch.setattr(batched, "_PASS_TOKENS", 23)
    monkeypatch.setattr(batched, "_KEPT_LOGITS_BYTES", 3 * 258 * 4)
    generator, runner = random.Random(slots), HybridRunner(model, blocks, slots)
    stems, contexts, found = [[1]], [], {}
    for _ in range(120):
        if len(contexts) < 6:
            stem = generator.choice(stems)[: generator.choice([1, 5, 20, 62, 70])]
            contexts.append(Context(stem + generator.choices(range(3), k=generator.choice([0, 0, 1, 30]))))
        if generator.random() < 0.1:
            runner.forget(generator.choice(contexts))
        for prediction in runner.recall(contexts) or runner.predict(contexts):
            for context in prediction.contexts:
                known = found.setdefault(tuple(context.tokens), prediction.logits)
                assert torch.equal(known, prediction.logits)
                context.tokens.append(generator.choice([0, 0, 0, 1, 2]))
                if generator.random() < 0.15:
                    runner.forget(context)
                    contexts.remove(context)
                    stems.append(context.tokens)
    assert len(found) > 30
    monkeypatch.undo()
    for tokens in generator.sample(sorted(found), 25):
        [alone] = HybridRunner(model, 3, 3).predict([Context(list(tokens))])
        assert torch.equal(alone.logits, found[tokens])


def test_a_group_shares_its_prompt_though_its_members_come_late_and_a_later_turn_goes_on(path, monkeypatch):
    monkeypatch.setattr(batched, "_KEPT_LOGITS_BYTES", 0)
    group = [SequenceRequest(prompt(100), seed, 5, SamplingParams(2.0)) for seed in range(6)]
    with start(path, max_sequences=2) as engine:
        runner = engine.model.runner
        reply = tuple(token.id for token in sample(engine, group)[-1])
        assert runner.tokens_computed <= 96 + 6 * (4 + 4)
        before, second = runner.tokens_computed, SequenceRequest(prompt(100) + reply + prompt(10, 1), 1, 3)
        warm = sample(engine, [second])
        assert runner.tokens_computed - before == 1 + 10 + 2
        # As when a template drops the reasoning, and the marker at the prompt's end with it.
        before, third = runner.tokens_computed, SequenceRequest(prompt(96) + prompt(10, 2), 2, 1)
        warm += sample(engine, [third])
        assert runner.tokens_computed - before == 10
        assert sample_cold_and_alone(engine, path, [second, third]) == warm


def test_a_system_prompt_is_computed_once_if_its_requests_come_together_and_else_twice(path):
    orders = [SequenceRequest((*prompt(100), index, *prompt(9, index + 1)), 0, 1) for index in range(6)]
    with start(path) as engine:
        runner, together = engine.model.runner, sample(engine, orders)
        assert runner.tokens_computed == 100 + 6 * 10
        engine.update_weights(path, "same").result(60)
        runner.tokens_computed = 0
        assert [sample(engine, [order])[0] for order in orders] == together
        assert runner.tokens_computed == 2 * 100 + 6 * 10


def test_a_prompt_is_scored_in_a_few_passes_to_the_same_bits_as_one_token_at_a_time(path, monkeypatch):
    order, passes = SequenceRequest(prompt(40), 0, 1, prompt_alternatives=0), []
    found = []
    for most in (16, 1):
        with start(path, max_sequences=most) as engine:
            runner = engine.model.runner
            monkeypatch.setattr(runner, "predict", partial(counted, passes, runner.predict))
            found.append(submit(engine, [order]).get(timeout=60))
            assert runner.tokens_computed == 40
        assert most == 1 or len(passes) <= 4
    assert found[0] == found[1]


def counted(calls, function, *args):
    calls.append(args)
    return function(*args)


def test_after_an_update_in_flight_the_states_are_the_new_weights(path, tmp_path):
    new, order, chunks = build_hybrid(tmp_path, "delta rule", seed=1), SequenceRequest(prompt(20), 0, 6), []

    def update_after_three_tokens(chunk):
        chunks.append(chunk)
        if len(chunks) == 3:
            engine.update_weights(new, "1", in_flight=True)

    with start(path) as engine:
        engine.submit(Job([order], update_after_three_tokens, stream=True))
        wait_for(lambda: len(chunks) == 6, 60)
    tokens = [chunk.tokens[0] for chunk in chunks]
    rest = replace(order, prompt=(*order.prompt, *(token.id for token in tokens[:3])))
    assert_matches_forward_pass(new, [rest], [tokens[3:]])


def test_states_count_against_the_cache(path):
    with start(path, cache_gb=2**-12) as engine:
        sample(engine, crowd()[:1])
        store = engine.model.runner._store
    states, keys = store.slots * store.bytes_per_slot, store.blocks * store.bytes_per_block
    assert store.bytes_per_slot == 4 * (4 * 8 * 8 + 3 * 64) == 4 * ModelShape.read(path).recurrent_state
    assert min(states, keys) > 0.4 * 2**18 and states + keys <= 2**18
    with pytest.raises(UserError, match="Raise the server's cache_gb"):
        start(path, cache_gb=2 * store.bytes_per_slot / 2**30)
