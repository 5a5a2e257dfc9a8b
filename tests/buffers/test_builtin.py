import json
from collections import Counter

import pytest

from tests.support.buffers import Simulation, buffer_of, dataset_of, group_of, metadata_of, saved_rows


def marked(*difficulties):
    metadata = [json.dumps({"difficulty": name}) for name in difficulties]
    return dataset_of(len(metadata), metadata=metadata, rollouts=["[]"] * len(metadata))


def drawn(buffer, count):
    return Counter(problem.id for problem in buffer.sample_problems(count))


def test_simple_draws_each_problem_once_an_epoch_in_an_order_set_by_the_seed():
    one, same, other = (
        [problem.id for problem in buffer_of(dataset_of(7), seed=seed).sample_problems(14)]
        for seed in (1, 1, 2)
    )
    assert one == same != other
    assert len(set(one[:7])) == len(set(one[7:])) == 7 and one[:7] != one[7:]


@pytest.mark.parametrize(
    ("kind", "tried", "untried"),
    [
        ("simple", {}, {}),
        ("online-difficulty", {"reward": 0.875}, {"reward": None}),
        ("difficulty-pool", {"difficulty": "easy"}, {"difficulty": "normal"}),
        ("adaptive", {"spread": 0.125}, {"spread": None}),
    ],
)
def test_metadata_has_the_documented_keys_and_released_groups_are_not_saved(kind, tried, untried, tmp_path):
    buffer = buffer_of(dataset_of(2), kind)
    buffer.update([group_of("p0", [0.75, 1.0])])
    assert len(buffer.sample_rollouts(1)) == 1
    rows = saved_rows(buffer, tmp_path)
    assert metadata_of(rows) == {"p0": tried, "p1": untried}
    assert [row["rollouts"] for row in rows.values()] == ["[]", "[]"]


def test_online_difficulty_keeps_the_range_with_its_ends_and_refills_the_rest():
    buffer = buffer_of(
        dataset_of(1), "online-difficulty", min_reward=0.25, max_reward=0.75, oversampling_factor=1.1
    )
    assert buffer.draws_needed(50) == 55
    dropped = buffer.update([group_of("p0", [mean]) for mean in (0.2, 0.25, 0.75, 0.8)])
    assert [each.reason for each in dropped] == ["too_hard", "too_easy"]
    assert [buffer.draws_needed(groups) for groups in (1, 2, 4)] == [0, 0, 3]


def test_surplus_groups_are_saved_then_go_first_or_are_counted_as_stale(tmp_path):
    buffer = buffer_of(dataset_of(3), "online-difficulty", oversampling_factor=3)
    groups = [group_of(f"p{2 - n % 3}", [0.0, 1.0], draw=n, version=n // 2) for n in range(5)]
    buffer.update(groups[:4])
    assert buffer.sample_rollouts(1) == groups[:1]
    assert sum(len(json.loads(row["rollouts"])) for row in saved_rows(buffer, tmp_path).values()) == 3
    buffer.load(tmp_path)
    assert [(each.group, each.reason) for each in buffer.expire(1)] == [(groups[1], "stale")]
    buffer.update(groups[4:])
    assert buffer.sample_rollouts(9) == groups[2:]
    assert [buffer.take_metrics()["buffer/dropped/stale"] for _ in range(2)] == [1, 0]


def test_a_fraction_of_a_tenth_holds_with_four_problems_a_step():
    buffer = buffer_of(marked("easy", "normal", "hard"), "difficulty-pool", from_scratch=False)
    assert sum((drawn(buffer, 4) for _ in range(25)), Counter()) == {"p0": 10, "p1": 80, "p2": 10}


def test_problems_move_by_their_latest_mean_and_the_moves_are_counted():
    buffer = buffer_of(dataset_of(4), "difficulty-pool")
    buffer.update([group_of(name, [mean]) for name, mean in [("p0", 1), ("p1", 0.8), ("p2", 1), ("p2", 0)]])
    metrics = {key.removeprefix("buffer/"): value for key, value in buffer.take_metrics().items() if value}
    assert metrics == {
        **{"pool/easy": 1, "pool/normal": 2, "pool/hard": 1, "held": 4, "tried": 3},
        **{"moved/normal_to_easy": 2, "moved/easy_to_hard": 1},
    }
    assert drawn(buffer, 20) == {"p0": 2, "p1": 8, "p2": 2, "p3": 8}


@pytest.mark.parametrize("fraction", [0.0, 0.1])
def test_sampling_goes_on_when_every_problem_is_easy(fraction):
    buffer = buffer_of(dataset_of(2, rate=[1.0, 1.0]), "difficulty-pool", easy_fraction=fraction)
    assert len(Simulation(buffer).run(5).trained) == 20
    assert buffer.describe() == "2 problems: 2 easy, 0 normal, 0 hard"


def test_new_borders_take_effect_at_a_resume(tmp_path):
    buffer = buffer_of(marked("hard", "normal"), "difficulty-pool", from_scratch=False)
    buffer.update([group_of("p1", [0.7])])
    buffer.save(tmp_path)
    resumed = buffer_of(dataset_of(1), "difficulty-pool", easy_border=0.6)
    resumed.load(tmp_path)
    assert resumed.describe() == "2 problems: 1 easy, 0 normal, 1 hard"


def test_adaptive_needs_at_most_half_the_rollouts_per_useful_group():
    dataset = dataset_of(100, rate=[0.0, 1.0] * 40 + [0.2, 0.4, 0.6, 0.8] * 5)
    costs = []
    for kind in ("adaptive", "online-difficulty"):
        run = Simulation(buffer_of(dataset, kind))
        while run.draws < len(dataset):
            run.run(1)
        seen, run.trained = run.draws, []
        useful = sum(len(set(group.rewards)) > 1 for group in run.run(40).trained)
        costs.append((run.draws - seen) / useful)
    assert costs[0] <= costs[1] / 2


@pytest.mark.parametrize("scale", [1e-3, 1.0, 100.0])
def test_adaptive_explores_and_returns_to_a_problem_that_comes_within_reach(scale):
    buffer = buffer_of(dataset_of(2), "adaptive")
    buffer.update([group_of("p0", [0.0, 0.0]), group_of("p1", [0.0, scale])])
    assert 20 < drawn(buffer, 1000)["p0"] < 80
    buffer.update([group_of("p0", [0.0, scale])] * 4)
    assert drawn(buffer, 200)["p0"] > 90


def test_adaptive_makes_use_of_another_types_history(tmp_path):
    simple = buffer_of(dataset_of(2))
    simple.update([group_of("p0", [1.0, 1.0]), group_of("p1", [0.0, 1.0])])
    simple.save(tmp_path)
    buffer = buffer_of(dataset_of(2), "adaptive")
    buffer.load(tmp_path)
    assert drawn(buffer, 200)["p0"] < 25
