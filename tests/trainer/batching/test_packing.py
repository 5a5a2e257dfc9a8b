import random
from dataclasses import replace

import pytest

from rl.trainer.batching.packing import Packer
from rl.trainer.batching.segments import pieces_of
from tests.support.samples import make_sample, make_trace

PACKER = Packer(
    max_tokens=2048,
    max_pieces=None,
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

    pieces = pieces_of([make_sample(make_trace(tokens(), tokens())) for _ in range(25)])
    packer = replace(
        PACKER,
        max_tokens=generator.randint(5, 80),
        max_pieces=generator.choice([None, 1, 4]),
        largest_tree=generator.choice([0, 10, 999]),
    )
    batches = list(packer.pack(pieces))
    assert sorted(piece.rollout for batch in batches for piece in batch.pieces) == list(range(25))
    for batch in batches:
        assert len(batch.pieces) <= (packer.max_pieces or 25)
        assert batch.layout.input_ids.numel() <= packer.max_tokens or len(batch.pieces) == 1
        for piece, path in zip(batch.pieces, batch.layout.paths, strict=True):
            assert tuple(batch.layout.input_ids.flatten()[list(path)].tolist()) == piece.inputs


def test_cuts_fall_between_long_prompts_so_that_each_is_computed_once():
    samples = [make_sample(make_trace([p] * 512, [c] * 16)) for c in range(8) for p in range(4)]
    sizes = [batch.layout.input_ids.numel() for batch in PACKER.pack(pieces_of(samples))]
    assert sizes == [512 + 8 * 15] * 4


@pytest.mark.parametrize("seed", range(20))
def test_ranks_get_every_piece_once_and_even_token_counts(seed):
    generator = random.Random(seed)
    prompts = [generator.choices(range(99), k=generator.randint(5, 20)) for _ in range(6)]
    answers = [generator.choices(range(99), k=generator.randint(1, 60)) for _ in range(48)]
    pieces = pieces_of([make_sample(make_trace(prompts[n % 6], each)) for n, each in enumerate(answers)])
    ranks = generator.choice([2, 3, 8, 64])
    shares = PACKER.split(pieces, ranks)
    assert len(shares) == ranks
    assert sorted(piece.rollout for share in shares for piece in share) == list(range(48))
    loads = [sum(batch.layout.input_ids.numel() for batch in PACKER.pack(share)) for share in shares]
    assert max(loads) <= sum(loads) / ranks + max(len(piece.inputs) for piece in pieces)


def test_ranks_split_between_prompts_when_that_is_even():
    samples = [make_sample(make_trace([p] * 512, [c] * 16)) for c in range(8) for p in range(4)]
    shares = PACKER.split(pieces_of(samples), 2)
    assert [{piece.inputs[0] for piece in share} for share in shares] == [{0, 1}, {2, 3}]


def test_a_pass_outgrows_the_ample_size_only_to_share_a_long_prompt():
    def sizes(prompt, new):
        pieces = pieces_of([make_sample(make_trace([0] * prompt, [1 + member] * new)) for member in range(8)])
        packer = replace(PACKER, block_nodes=128, ample_nodes=384)
        return [batch.layout.input_ids.numel() for batch in packer.pack(pieces)]

    assert max(sizes(prompt=32, new=128)) < 384 + 128
    assert sizes(prompt=512, new=16) == [512 + 8 * 15]
