import random

import torch

from rl.server.engine.forward.attention import _group_forks
from rl.server.engine.forward.prefixes import Fork


def test_forks_copied_in_groups_give_what_they_give_one_by_one():
    for seed in range(200):
        generator = random.Random(seed)
        forks = [Fork(*generator.sample(range(6), 2), generator.randint(1, 3)) for _ in range(8)]
        expected, found = (torch.arange(18).view(6, 3) for _ in range(2))
        for fork in forks:
            expected[fork.target, : fork.length] = expected[fork.source, : fork.length]
        for length, sources, targets in _group_forks(forks, torch.device("cpu")):
            found[targets, :length] = found[sources, :length]
        assert torch.equal(found, expected)


def test_a_groups_forks_take_one_copy():
    assert len(_group_forks([Fork(0, target, 5) for target in range(1, 8)], torch.device("cpu"))) == 1
