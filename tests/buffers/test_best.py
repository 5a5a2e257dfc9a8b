import json
from dataclasses import replace

import pytest
from datasets import load_from_disk

from rl.buffers.config import SimpleConfig
from rl.buffers.factory import build_buffer
from rl.buffers.storage.export import write_rows
from rl.buffers.storage.writing import ExportedRows
from rl.core.records import Group
from rl.data.history_columns import user_columns
from rl.data.ids import content_hashes
from rl.data.problems import ProblemSet
from rl.data.tables import read_table
from tests.support.buffers import ORIGIN, buffer_of, dataset_of, files_of, group_of, read_problem, saved_rows


def said(problem, *rollouts):
    """Each rollout is a text, a reward and perhaps a finish reason."""
    group = group_of(problem, [each[1] for each in rollouts])
    changed = (
        replace(rollout, completion=each[0], finish_reason=(*each, "stop")[2])
        for rollout, each in zip(group.rollouts, rollouts, strict=True)
    )
    return Group(0, problem, tuple(changed))


def best_of(rows):
    return {
        name: row["best_rollout"] and json.loads(row["best_rollout"])["completion"]
        for name, row in rows.items()
    }


FIRST = [
    said("p0", ("poor", 0.0), ("good é\ud800", 1.0), ("failed", None)),
    said("p1", ("whole", 1e-7), ("cut", 1e-7, "length")),
    said("p2", ("early", -2.0)),
]
LATER = [said("p0", ("worse", 0.5)), said("p1", ("cut again", 1e-7, "length")), said("p2", ("late", -2.0))]
BEST = {"p0": "good é\ud800", "p1": "whole", "p2": "late", "p3": None}


def test_a_row_keeps_its_best_rollout_whether_or_not_it_was_saved_in_between(tmp_path):
    twin, first, resumed = (buffer_of(dataset_of(4)) for _ in range(3))
    twin.update([*FIRST, *LATER])
    first.update(FIRST)
    first.save(tmp_path / "first")
    resumed.load(tmp_path / "first")
    resumed.update(LATER)
    assert best_of(saved_rows(resumed, tmp_path / "resumed")) == BEST
    twin.save(tmp_path / "twin")
    assert files_of(tmp_path / "resumed") == files_of(tmp_path / "twin")


@pytest.mark.parametrize("name", ["folder", "rows.jsonl", "rows.parquet"])
def test_it_goes_to_the_next_stage_and_takes_no_part_in_ids(name, tmp_path):
    first = buffer_of(dataset_of(4))
    first.update(FIRST)
    first.save(tmp_path / "first")
    write_rows(
        ExportedRows.whole(load_from_disk(tmp_path / "first/buffer").select([3, 2, 1, 0])), tmp_path / name
    )
    dataset = read_table(str(tmp_path / name))
    assert content_hashes(dataset).to_pylist() == content_hashes(dataset_of(4)).to_pylist()[::-1]
    second = buffer_of(dataset, from_scratch=False)
    second.update(LATER)
    assert best_of(saved_rows(second, tmp_path / "second")) == BEST
    assert not any(best_of(saved_rows(buffer_of(dataset), tmp_path / "anew")).values())


def test_a_users_column_of_that_name_stays_theirs_also_in_a_buffer_of_an_earlier_release(tmp_path):
    history = {"attempts": [1], "reward_mean": [1.0], "reward_recent": [[1.0]]}
    buffer = buffer_of(dataset_of(1, best_rollout=["mine"], **history), from_scratch=False)
    buffer.update(FIRST[:1])
    assert buffer.problem("p0").info["best_rollout"] == "mine"
    assert best_of(saved_rows(buffer, tmp_path)) == {"p0": BEST["p0"]}
    assert user_columns(load_from_disk(tmp_path / "buffer"))["user_best_rollout"] == "best_rollout"


def test_another_graders_best_rollouts_are_forgotten(tmp_path):
    def graded_by(grader):
        problems = ProblemSet(dataset_of(4), read_problem, graders={"": grader})
        return build_buffer(SimpleConfig(), problems, seed=0, origin=ORIGIN)

    first, second = graded_by(1), graded_by(2)
    first.update(FIRST)
    first.save(tmp_path / "first")
    second.load(tmp_path / "first")
    second.update(LATER[:1])
    assert best_of(saved_rows(second, tmp_path / "second")) == dict.fromkeys(BEST) | {"p0": "worse"}
