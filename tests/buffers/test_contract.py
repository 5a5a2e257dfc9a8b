"""What every buffer promises, the user's own included."""

import random
import shutil
from collections import Counter
from statistics import fmean

import pytest
from datasets import load_from_disk

from rl.buffers.guided import GuidedBuffer
from rl.core.stateful import Slot
from tests.support.buffers import Simulation, buffer_of, dataset_of, files_of, group_of, saved_rows

KINDS = {
    "simple": {},
    "online-difficulty": {"oversampling_factor": 2.5},
    "difficulty-pool": {"easy_fraction": 0.15},
    "adaptive": {},
    "guided": {"solution_column": "prompt"},
    "replay": {"share": 0.3},
    "examples/my_buffer.py:RestSolved": {"streak": 1},
}
SHARES = {"a": 0.9, "b": 0.1}


@pytest.fixture(params=KINDS)
def make(request):
    return lambda dataset, **more: buffer_of(dataset, request.param, **KINDS[request.param], **more)


@pytest.mark.parametrize("seed", range(3))
def test_saving_and_loading_at_any_point_changes_nothing(make, tmp_path, seed):
    rng = random.Random(seed)
    size = rng.choice([3, 11, 23])
    dataset = dataset_of(size, environment=[("a", "b")[n % 2] for n in range(size)])
    shares = SHARES if seed % 2 else None
    twin = Simulation(make(dataset, shares=shares, seed=seed)).run(12)
    resumed = Simulation(make(dataset, shares=shares, seed=seed))
    for step in range(12):
        for call, _ in enumerate(resumed.calls()):
            if rng.random() < 0.25:
                resumed.buffer.save(tmp_path / f"{step}-{call}")
                resumed.buffer = make(dataset_of(2, environment=["a", "b"]), shares=shares, seed=99)
                resumed.buffer.load(tmp_path / f"{step}-{call}")
    assert any(tmp_path.iterdir())
    assert (resumed.log, resumed.trained, resumed.dropped) == (twin.log, twin.trained, twin.dropped)
    assert resumed.replayed == twin.replayed
    twin.buffer.save(tmp_path / "twin")
    resumed.buffer.save(tmp_path / "resumed")
    assert files_of(tmp_path / "resumed") == files_of(tmp_path / "twin")


def test_every_draw_is_trained_dropped_or_held_exactly_once(make):
    run = Simulation(make(dataset_of(10))).run(30)
    ends = [*run.trained, *(dropped.group for dropped in run.dropped), *run.buffer.held()]
    assert sorted(group.draw for group in ends) == list(range(run.draws))
    metrics = [entry for entry in run.log if isinstance(entry, dict)]
    assert sum(entry["buffer/drawn"] for entry in metrics) == run.draws
    assert sum(entry["buffer/dropped"] for entry in metrics) == len(run.dropped) > 0


def test_the_saved_history_is_that_of_the_scored_groups(make, tmp_path):
    buffer = make(dataset_of(3))
    means = [n / 13 for n in range(11)]
    buffer.update([group_of("p1", [mean, mean, None], draw) for draw, mean in enumerate(means)])
    assert [dropped.reason for dropped in buffer.update([group_of("p2", [None, None])])] == ["no_reward"]
    rows = saved_rows(buffer, tmp_path)
    assert (rows["p1"]["attempts"], rows["p1"]["reward_recent"]) == (11, means[-8:])
    assert rows["p1"]["reward_mean"] == pytest.approx(fmean(means))
    assert [rows["p2"][name] for name in ("attempts", "reward_mean", "reward_recent")] == [0, None, []]


def test_a_snapshot_is_not_touched_by_later_steps(make, tmp_path):
    run = Simulation(make(dataset_of(10))).run(3)
    run.buffer.save(tmp_path / "now")
    write = run.buffer.snapshot()
    run.run(5)
    write(Slot(tmp_path / "later", "buffer"))
    assert files_of(tmp_path / "later") == files_of(tmp_path / "now")


def test_the_restored_checkpoint_may_be_deleted(make, tmp_path):
    twin = Simulation(make(dataset_of(10))).run(6)
    run = Simulation(make(dataset_of(10))).run(3)
    run.buffer.save(tmp_path / "old")
    run.buffer.load(tmp_path / "old")
    shutil.rmtree(tmp_path / "old")
    assert saved_rows(run.run(3).buffer, tmp_path / "new") == saved_rows(twin.buffer, tmp_path / "twin")


@pytest.mark.parametrize("before", KINDS)
def test_a_new_type_starts_from_the_saved_history(make, before, tmp_path):
    run = Simulation(buffer_of(dataset_of(10), before, **KINDS[before])).run(4)
    old, held = saved_rows(run.buffer, tmp_path / "old"), run.buffer.held()
    run.buffer = make(dataset_of(2))
    run.buffer.load(tmp_path / "old")
    new = saved_rows(run.buffer, tmp_path / "new")
    assert [row | {"metadata": ""} for row in new.values()] == [
        row | {"metadata": ""} for row in old.values()
    ]
    assert run.buffer.held() == held
    # Guided replays beside its new groups, and not in their place.
    earlier = len(run.replayed)
    later = len(run.run(2).replayed) - earlier
    in_place = earlier * (before != "guided") + later * (not isinstance(run.buffer, GuidedBuffer))
    assert len(run.trained) + in_place == 24
    assert len({group.draw for group in run.trained}) == len(run.trained)


def test_shares_weight_the_environments_whatever_their_sizes(make):
    dataset = dataset_of(20, environment=["a"] * 3 + ["b"] * 17)
    run = Simulation(make(dataset, shares=SHARES)).run(25)
    drawn = Counter(problem.environment for entry in run.log if isinstance(entry, list) for problem in entry)
    assert abs(drawn["b"] - 0.1 * run.draws) <= 1


def test_one_problem_drawn_twice_gives_two_groups(make):
    buffer = make(dataset_of(1))
    assert [problem.id for problem in buffer.sample_problems(2)] == ["p0", "p0"]
    groups = [group_of("p0", [0.0, 1.0], 0), group_of("p0", [0.0, 0.5], 1)]
    buffer.update(groups)
    assert buffer.sample_rollouts(2) == groups


def test_history_stays_with_its_problem_when_rows_change_between_stages(make, tmp_path):
    first = Simulation(make(dataset_of(10).remove_columns("id"))).run(5).buffer
    before = {row["prompt"]: row for row in saved_rows(first, tmp_path / "one").values()}
    changed = load_from_disk(tmp_path / "one" / "buffer").select([7, 2, 9, 2, 0])
    changed = changed.add_item({"prompt": "new", "rate": 0.5})
    after = saved_rows(make(changed, from_scratch=False), tmp_path / "two")
    assert [row["prompt"] for row in after.values()] == ["p7", "p2", "p9", "p2", "p0", "new"]
    for row in list(after.values())[:5]:
        assert row["problem_id"].removesuffix("#2") == before[row["prompt"]]["problem_id"]
        for name in ("attempts", "reward_mean", "reward_recent", "metadata"):
            assert row[name] == before[row["prompt"]][name]
    assert list(after.values())[5]["attempts"] == 0
