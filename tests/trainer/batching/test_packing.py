import random
from collections import Counter
from dataclasses import replace

import pytest

from rl.trainer.batching.packing import Packer
from rl.trainer.batching.segments import segments_of
from tests.support.samples import make_sample, make_trace

PACKER = Packer(
    max_tokens=2048,
    max_segments=None,
    largest_tree=4096,
    alone_from=None,
    pass_overhead=48,
    attention_parity=3000,
)


@pytest.mark.parametrize("seed", range(30))
def test_every_trace_is_packed_once_and_within_the_limits(seed):
    generator = random.Random(seed)

    def tokens():
        return generator.choices(range(2), k=generator.randint(1, 12))

    segments = segments_of([make_sample(make_trace(tokens(), tokens())) for _ in range(25)])
    packer = replace(
        PACKER,
        max_tokens=generator.randint(5, 80),
        max_segments=generator.choice([None, 1, 4]),
        largest_tree=generator.choice([0, 10, 999]),
    )
    batches = list(packer.pack(segments))
    assert sorted(segment.rollout for batch in batches for segment in batch.segments) == list(range(25))
    for batch in batches:
        assert len(batch.segments) <= (packer.max_segments or 25)
        assert batch.layout.input_ids.numel() <= packer.max_tokens or len(batch.segments) == 1
        for segment, path in zip(batch.segments, batch.layout.paths, strict=True):
            assert tuple(batch.layout.input_ids.flatten()[list(path)].tolist()) == segment.inputs


def test_cuts_fall_between_long_prompts_so_that_each_is_computed_once():
    samples = [make_sample(make_trace([p] * 512, [c] * 16)) for c in range(8) for p in range(4)]
    sizes = [batch.layout.input_ids.numel() for batch in PACKER.pack(segments_of(samples))]
    assert sizes == [512 + 8 * 15] * 4


@pytest.mark.parametrize("seed", range(20))
def test_ranks_get_every_piece_once_and_even_token_counts(seed):
    generator = random.Random(seed)
    prompts = [generator.choices(range(99), k=generator.randint(5, 20)) for _ in range(6)]
    answers = [generator.choices(range(99), k=generator.randint(1, 60)) for _ in range(48)]
    segments = segments_of([make_sample(make_trace(prompts[n % 6], each)) for n, each in enumerate(answers)])
    ranks = generator.choice([2, 3, 8, 64])
    shares = PACKER.split(segments, ranks)
    assert len(shares) == ranks
    assert sorted(segment.rollout for share in shares for segment in share) == list(range(48))
    loads = [sum(batch.layout.input_ids.numel() for batch in PACKER.pack(share)) for share in shares]
    assert max(loads) <= sum(loads) / ranks + max(len(segment.inputs) for segment in segments)


@pytest.mark.parametrize("seed", range(10))
def test_segments_that_are_tied_share_a_rank_and_a_pass(seed):
    generator = random.Random(seed)
    answers = [generator.choices(range(3), k=generator.randint(1, 20)) for _ in range(24)]
    segments = segments_of([make_sample(make_trace([n // 4] * 2, each)) for n, each in enumerate(answers)])
    packer = replace(PACKER, max_tokens=generator.randint(42, 70), largest_tree=[0, 999][seed % 2])
    shares = packer.split(
        [replace(each, tie=each.rollout // 2) for each in segments], generator.randint(1, 5)
    )
    batches = [batch for share in shares for batch in packer.pack(share)]
    assert sorted(each.rollout for batch in batches for each in batch.segments) == list(range(24))
    for batch in batches:
        assert set(Counter(each.tie for each in batch.segments).values()) == {2}
        assert batch.layout.input_ids.numel() <= packer.max_tokens


def test_ranks_split_between_prompts_when_that_is_even():
    samples = [make_sample(make_trace([p] * 512, [c] * 16)) for c in range(8) for p in range(4)]
    shares = PACKER.split(segments_of(samples), 2)
    assert [{segment.inputs[0] for segment in share} for share in shares] == [{0, 1}, {2, 3}]


def test_a_pass_outgrows_the_ample_size_only_to_share_a_long_prompt():
    def sizes(prompt, new):
        segments = segments_of(
            [make_sample(make_trace([0] * prompt, [1 + member] * new)) for member in range(8)]
        )
        packer = replace(PACKER, block_nodes=128, ample_nodes=384)
        return [batch.layout.input_ids.numel() for batch in packer.pack(segments)]

    assert max(sizes(prompt=32, new=128)) < 384 + 128
    assert sizes(prompt=512, new=16) == [512 + 8 * 15]
