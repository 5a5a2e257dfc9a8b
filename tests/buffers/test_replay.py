import json

import pytest
from datasets import load_from_disk

from rl.buffers.filtering import StoredBuffer
from rl.buffers.storage.export import write_rows
from rl.buffers.storage.writing import ExportedRows
from rl.core.errors import UserError
from rl.core.records import Origin
from rl.data.tables import read_table
from tests.support.buffers import ORIGIN, Simulation, buffer_of, dataset_of, group_of, saved_rows

DATASET = dataset_of(10, rate=[0.5] * 10)


def replaying(groups=4, max_age=8, **options):
    return Simulation(buffer_of(DATASET, "replay", **options), groups, max_age=max_age)


def metric(run, name):
    return [entry[f"buffer/{name}"] for entry in run.log if isinstance(entry, dict)]


def stored(buffer, folder):
    return [entry for row in saved_rows(buffer, folder).values() for entry in json.loads(row["rollouts"])]


@pytest.mark.parametrize(("share", "groups"), [(0.1, 2), (0.25, 4), (0.3, 4), (0.75, 4)])
def test_the_share_is_held_over_time_in_full_batches(share, groups):
    run = replaying(groups, share=share).run(51)
    counts = metric(run, "replayed")
    assert counts[0] == 0
    assert abs(sum(counts[1:]) - share * groups * 50) < 1
    assert max(counts) < share * groups + 1
    assert len(run.trained) + len(run.replayed) == 51 * groups


def test_a_share_that_leaves_no_new_group_is_refused():
    with pytest.raises(UserError, match="less than one new group"):
        replaying(groups=1).run(1)


def test_replays_are_distinct_earlier_groups_as_sampled_and_within_the_age():
    run, ages = replaying(share=0.5, max_age=3), set()
    for step in range(30):
        earlier, run.replayed = list(run.trained), []
        batch = run.run(1).replayed
        assert all(group in earlier for group in batch)
        assert len({group.draw for group in batch}) == len(batch)
        ages |= {step - group.origin.policy_version for group in batch}
    assert ages == {1, 2, 3}
    assert {dropped.reason for dropped in run.dropped} <= {"no_reward"}


def test_the_seed_decides_which_groups_are_replayed():
    first, again, other = ([g.draw for g in replaying(seed=seed).run(12).replayed] for seed in (0, 0, 1))
    assert first == again != other


def test_replays_leave_no_mark_on_the_history(tmp_path):
    run = replaying(share=0.5).run(10)
    rows = saved_rows(run.buffer, tmp_path)
    assert sum(row["attempts"] for row in rows.values()) == len(run.trained) < 30


def test_the_store_keeps_the_newest_groups_that_can_teach_up_to_its_capacity(tmp_path):
    buffer = buffer_of(DATASET, "replay", capacity=3)
    rewards = [[0.0, 1.0], [0.0, 0.5], [0.5], [1.0, 1.0], [1.0, 0.0]]
    buffer.update([group_of("p1", each, draw) for draw, each in enumerate(rewards)])
    buffer.release(5)
    assert [(entry["draw"], entry["trained"]) for entry in stored(buffer, tmp_path / "a")] == [
        (draw, True) for draw in (1, 2, 4)
    ]
    smaller = buffer_of(DATASET, "replay", capacity=1)
    smaller.load(tmp_path / "a")
    smaller.expire(0)
    assert [entry["draw"] for entry in stored(smaller, tmp_path / "b")] == [4]


def test_replays_alone_make_no_batch():
    run = replaying(share=0.5).run(3)
    assert (run.buffer.release(4).replayed, run.buffer.take_metrics()["buffer/replayed"]) == ([], 0)


def test_another_type_carries_the_store_and_never_trains_it(tmp_path):
    run = replaying(share=0.5).run(3)
    before = stored(run.buffer, tmp_path / "replay")
    run.buffer, run.replayed = buffer_of(DATASET, "simple"), []
    run.buffer.load(tmp_path / "replay")
    assert stored(run.run(1).buffer, tmp_path / "simple") == before != []
    assert not run.replayed
    assert len({group.draw for group in run.trained}) == len(run.trained)
    run.buffer = buffer_of(DATASET, "replay", share=0.5)
    run.buffer.load(tmp_path / "simple")
    assert len(run.run(1).replayed) == 2


@pytest.mark.parametrize("name", ["folder", "rows.parquet", "rows.jsonl"])
@pytest.mark.parametrize("run_id", [ORIGIN.run_id, "another"])
def test_a_filtered_store_is_replayed_by_its_own_run_and_is_never_held(tmp_path, name, run_id):
    replaying().run(4).buffer.save(tmp_path)
    kept = load_from_disk(tmp_path / "buffer").select([8, 1, 1, 4])
    write_rows(ExportedRows.whole(kept), tmp_path / name)
    dataset = read_table(str(tmp_path / name))
    assert StoredBuffer(dataset).stats().held_groups == 0

    buffer = buffer_of(dataset, "replay", from_scratch=False, origin=Origin(run_id, ORIGIN.tokenizer, 4))
    draws = {entry["draw"] for cell in kept["rollouts"] for entry in json.loads(cell)}
    metrics = buffer.take_metrics()
    assert draws
    assert (buffer.held(), metrics["buffer/dropped"]) == ([], 0)
    assert metrics["buffer/replayable"] == (len(draws) if run_id == ORIGIN.run_id else 0)
