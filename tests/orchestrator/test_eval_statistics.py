import random
from itertools import combinations
from statistics import fmean

import pytest

from rl.core.records import Failure, Group, Origin, Rollout
from rl.orchestrator.eval_statistics import confidence_interval, measure, pass_at_k


def group(*rewards):
    errors = [Failure("timeout", "") if reward is None else None for reward in rewards]
    rollouts = (
        Rollout("p", "", "", (), 1.0, "stop", Origin(), *pair) for pair in zip(rewards, errors, strict=True)
    )
    return Group(0, "p", tuple(rollouts))


def test_pass_at_k_is_the_share_of_subsets_that_hold_a_pass():
    for passes in range(7):
        tries = [index < passes for index in range(6)]
        for k in range(1, 7):
            assert pass_at_k(6, passes, k) == pytest.approx(fmean(map(any, combinations(tries, k))))


@pytest.mark.parametrize(
    ("rewards", "ends"), [((1, 1, 0.2), (0, 1)), ((10, 10, 2), (0, 10)), ((-1, -0.1, -0.1), (-1, 0))]
)
def test_an_interval_ends_within_the_rewards_scale(rewards, ends):
    figures = measure([group(reward) for reward in rewards], 1)
    assert (figures["reward/ci_low"], figures["reward/ci_high"]) == ends


def test_intervals_match_published_values():
    assert confidence_interval([0] * 10) == pytest.approx((0, 0.2775), abs=1e-4)
    assert confidence_interval([0, 1] * 50) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert confidence_interval([2, 4]) == pytest.approx((3 - 12.706, 3 + 12.706))
    assert confidence_interval([2, 4] * 3)[1] == pytest.approx(3 + 2.5706 * 0.2**0.5, abs=1e-3)


def test_the_interval_covers_the_true_mean_19_times_in_20():
    generator = random.Random(0)
    intervals = [confidence_interval([generator.random() for _ in range(12)]) for _ in range(1000)]
    assert 0.93 < fmean(low < 0.5 < high for low, high in intervals) < 0.97


def test_problems_weigh_the_same_and_failures_are_only_counted():
    figures = measure([group(1, 0, 0), group(1, None, None), group(None, None, None)], pass_threshold=1)
    assert (figures["reward/mean"], figures["pass@1"]) == pytest.approx((2 / 3, 2 / 3))
    assert (figures["pass@2"], figures["pass@3"]) == pytest.approx((2 / 3, 1))
    assert (figures["problems"], figures["rollouts"], figures["failed"]) == (2, 9, 5)
    assert "reward/mean" not in measure([group(None)], pass_threshold=1)
