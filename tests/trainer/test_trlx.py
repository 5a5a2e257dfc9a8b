"""The pipelines and stores, by the names that users import."""

import pytest
import torch
from torch.utils.data import DataLoader

import rl
from rl.core.errors import UserError
from rl.core.records import Trace
from tests.support.models import build_tokenizer
from tests.support.samples import make_trace


def ppo_element(query, response):
    filled = torch.full((len(response),), 0.5)
    return rl.PPORLElement(torch.tensor(query), torch.tensor(response), -filled, filled, 2 * filled)


def numbers(count, capacity=-1):
    store = rl.BaseRolloutStore(capacity)
    store.push(range(count))
    return store


def read(loader):
    return [number for batch in loader for number in batch.tolist()]


def test_a_store_keeps_only_its_latest_elements():
    store = numbers(5, capacity=3)
    store.push([5])
    assert read(store.create_loader(2, shuffle=False)) == [3, 4, 5]
    with pytest.raises(ValueError, match="capacity"):
        numbers(1, capacity=0)


@pytest.mark.parametrize("workers", [0, 1])
def test_prep_fn_runs_on_each_collated_batch(workers):
    loader = numbers(5).create_loader(2, False, torch.sum, workers)
    assert isinstance(loader, DataLoader)
    assert [int(total) for total in loader] == [1, 5, 4]


def test_a_seeded_order_can_be_taken_up_anywhere_and_leaves_the_global_generator_alone():
    store, state = numbers(20), torch.get_rng_state()
    order = read(store.create_loader(3, True, seed=1))
    assert sorted(order) == list(range(20)) != order
    assert read(store.create_loader(5, True, seed=1, start=7)) == order[7:]
    assert read(store.create_loader(3, True, seed=2)) != order
    assert torch.equal(torch.get_rng_state(), state)


def test_prompts_are_tokenised_unless_they_are_and_cut_from_the_right():
    tokenizer = build_tokenizer()
    pipeline = rl.PromptPipeline(["abcdef", {"prompt": [7, 8], "answer": "x"}], 3, tokenizer)
    (batch,) = pipeline.create_loader(2, shuffle=False)
    assert batch["input_ids"].tolist() == [tokenizer.encode("abc"), [tokenizer.pad_token_id, 7, 8]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1], [0, 1, 1]]
    assert batch["answer"] == [None, "x"]


def test_ppo_batches_tell_padding_from_a_real_token_of_the_same_id():
    store = rl.PPORolloutStorage(pad_token_id=9)
    store.push([ppo_element([1, 2], [9]), ppo_element([3], [4, 5])])
    (batch,) = store.create_loader(2, shuffle=False)
    assert (batch.query_tensors.tolist(), batch.response_tensors.tolist()) == (
        [[1, 2], [9, 3]],
        [[9, 9], [4, 5]],
    )
    assert batch.attention_mask.int().tolist() == [[1, 1, 1, 0], [0, 1, 1, 1]]
    assert batch.rewards.tolist() == [[1, 0], [1, 1]]


def test_ilql_elements_skip_the_environments_turns_and_a_short_last_batch_is_dropped():
    turns = Trace((5, 6, 7, 8, 9), (False, True, False, True, True), (0.0,) * 5)
    element, store = rl.ILQLElement.of(turns, 2.0), rl.ILQLRolloutStorage()
    assert (element.actions_ixs.tolist(), element.states_ixs.tolist()) == ([0, 2, 3], [0, 2, 3, 4])
    assert (element.rewards.tolist(), element.dones.tolist()) == ([0, 0, 2], [1, 1, 1, 0])
    short = make_trace([1, 2], [0], logprob=0.0)
    store.push([element, rl.ILQLElement.of(short, 1.0), element])
    (batch,) = store.create_loader(2, shuffle=False)
    assert [batch.trace(0), batch.trace(1)] == [turns, short]


def test_a_store_refuses_what_is_not_its_element():
    with pytest.raises(TypeError, match="holds ILQLElement, not PPORLElement"):
        rl.ILQLRolloutStorage().push([ppo_element([1], [2])])
    with pytest.raises(ValueError, match="logprobs needs one value"):
        rl.PPORLElement(*(torch.zeros(size) for size in (1, 2, 3, 2, 2)))


def test_a_saved_store_comes_back_within_the_new_capacity(tmp_path):
    store, smaller = rl.PPORolloutStorage(0), rl.PPORolloutStorage(0, capacity=2)
    store.push(ppo_element([1] * size, [size] * size) for size in (1, 2, 3))
    store.save(tmp_path)
    smaller.load(tmp_path)
    assert [repr(element) for element in smaller.history] == [repr(element) for element in store.history[1:]]
    with pytest.raises(UserError, match="holds PPORLElement"):
        rl.ILQLRolloutStorage().load(tmp_path)
