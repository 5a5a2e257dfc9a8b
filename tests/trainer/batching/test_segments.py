"""Windows and burn-in."""

import random

import pytest
import torch

from rl.core.records import Trace
from rl.model.loading import load_model
from rl.model.scorer import Scorer
from rl.trainer.batching.packing import Packer
from rl.trainer.batching.passes import by_segment, score_batch
from rl.trainer.batching.segments import Windows, segments_of, tile
from tests.support.models import build_model
from tests.support.samples import (
    gradient_of,
    make_batch,
    make_sample,
    make_trace,
    make_trainer,
    plain_scores,
    relative_error,
    train,
    weights_of,
)

STILL = {"lr": 0.0, "max_norm": 0.0}
RECURRENT = {
    "mamba": {"initializer_range": 0.3},
    "rwkv": {"hidden_size": 32, "num_hidden_layers": 2},
}


def numbered_trace(generator):
    """Each token's id is its position, and its logprob the negative of that."""
    length, share = generator.randint(1, 60), generator.choice([0, 0.1, 0.5, 1])
    trainable = tuple(at > 0 and generator.random() < share for at in range(length))
    return Trace(tuple(range(length)), trainable, tuple(-float(at) * own for at, own in enumerate(trainable)))


def test_every_action_is_trained_once_and_never_during_burn_in():
    generator = random.Random(0)
    for _ in range(2000):
        trace, length = numbered_trace(generator), generator.randint(2, 20)
        windows = Windows(length, generator.randrange(length))
        segments, trained = segments_of([make_sample(trace)], windows, ["sampler_logprobs"]), []
        for segment in segments:
            ids = segment.token_ids
            assert len(ids) <= length and ids == trace.token_ids[ids[0] : ids[-1] + 1]
            assert ids[0] == 0 or segment.positions[0] >= windows.burn_in
            assert segment.first_action == len(trained)
            assert segment.columns["sampler_logprobs"] == [-ids[at] for at in segment.positions]
            trained += [ids[at] for at in segment.positions]
        assert trained == [at for at, own in enumerate(trace.trainable) if own]
        assert len(segments) == len(list(tile(trace, windows))), "A window had nothing to train."


def test_the_first_window_has_no_burn_in_and_the_last_is_filled_with_history():
    segments = segments_of([make_sample(make_trace([0], range(1, 10)))], Windows(6, 3))
    assert [(segment.token_ids, segment.positions) for segment in segments] == [
        ((0, 1, 2, 3, 4, 5), (1, 2, 3, 4, 5)),
        ((3, 4, 5, 6, 7, 8), (3, 4, 5)),
        ((4, 5, 6, 7, 8, 9), (5,)),
    ]


@pytest.mark.parametrize("algorithm", ["grpo", "ppo", "ilql", "sft"])
def test_episodes_that_are_all_shorter_than_the_burn_in_train_as_without_windows(tiny_model, algorithm):
    plain = make_trainer(tiny_model, algorithm=algorithm)
    windowed = make_trainer(tiny_model, algorithm=algorithm, max_seq_len=64, burn_in_len=32)
    assert train(windowed, make_batch()) == train(plain, make_batch())
    assert torch.equal(weights_of(windowed.model), weights_of(plain.model))


@pytest.mark.parametrize("algorithm", ["grpo", "ppo", "ilql", "sft"])
def test_a_batch_without_actions_is_a_counted_skip(tiny_model, algorithm):
    trainer = make_trainer(tiny_model, algorithm=algorithm, max_seq_len=4, burn_in_len=2)
    metrics = train(trainer, [make_sample(make_trace(range(9), []))])
    assert (metrics["skipped"], metrics["skips/no_tokens"]) == (1, 1)


def test_burn_in_tokens_add_nothing_to_the_gradient_or_the_normaliser(tiny_model):
    trainer = make_trainer(tiny_model, optim=STILL, max_seq_len=6, burn_in_len=3)
    metrics = train(trainer, [make_sample(make_trace([0], range(1, 9), logprob=-50.0))])
    plain = load_model(tiny_model, "cpu")
    by_hand = make_sample(make_trace([0], [1, 2, 3, 4, 5]), make_trace([3, 4, 5], [6, 7, 8]))
    (-4 * plain_scores(plain, by_hand.rollout)[0].sum() / 8).backward()
    assert metrics["tokens/trained"] == 8
    assert relative_error(gradient_of(trainer.model), gradient_of(plain)) < 1e-5


@pytest.mark.parametrize("architecture", RECURRENT)
@torch.no_grad()
def test_burn_in_brings_a_recurrent_models_logprobs_closer_to_the_whole_episodes(tmp_path, architecture):
    scorer = Scorer.of(load_model(build_model(tmp_path, architecture, **RECURRENT[architecture]), "cpu"))
    packer = Packer.for_model(scorer.model, max_tokens=2048, max_segments=None, largest_tree=0)
    sample = make_sample(make_trace([0], random.Random(0).choices(range(256), k=159)))
    whole = plain_scores(scorer.model, sample.rollout)[0]

    def error(burn_in):
        windowed = torch.full_like(whole, torch.nan)
        for batch in packer.pack(segments_of([sample], Windows(16, burn_in))):
            for segment, logprobs in by_segment(batch, score_batch(scorer, batch).logprobs):
                windowed[segment.actions] = logprobs
        return (windowed - whole).abs().mean().item()

    assert error(0) > error(8) > error(14) > 1e-3
