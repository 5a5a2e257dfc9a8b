"""Starting from a dataset's history, and telling it apart from the user's own columns."""

import logging
from dataclasses import replace

import pytest
from datasets import load_from_disk

from rl.core.errors import UserError
from rl.data.tables import read_table
from tests.support.buffers import ORIGIN, buffer_of, dataset_of, group_of, saved_rows

HAND_MADE = {
    "text.jsonl": '{"prompt": "a", "metadata": "{\\"difficulty\\": \\"easy\\"}", "rollouts": "[]"}\n'
    '{"prompt": "b"}\n',
    "nested.jsonl": '{"prompt": "a", "metadata": {"difficulty": "easy"}, "rollouts": []}\n'
    '{"prompt": "b", "metadata": {}, "rollouts": []}\n',
    "reward.jsonl": '{"prompt": "a", "metadata": {"reward":1}, "rollouts": []}\n'
    '{"prompt": "b", "metadata": "{}", "rollouts": "[]"}\n',
    "marks.csv": 'prompt,metadata,rollouts\na,"{""difficulty"": ""easy""}",[]\nb,,\n',
    "typed.csv": 'prompt,attempts,reward_mean,reward_recent\na,2,0.5,"[0, 1.0]"\nb,0,,[]\n',
}


@pytest.mark.parametrize("name", HAND_MADE)
def test_a_hand_made_history_fills_the_pools(name, tmp_path):
    (tmp_path / name).write_text(HAND_MADE[name])
    buffer = buffer_of(read_table(str(tmp_path / name)), "difficulty-pool", from_scratch=False)
    assert buffer.describe() == "2 problems: 1 easy, 1 normal, 0 hard"


def test_from_scratch_says_that_it_ignores_the_history(caplog):
    caplog.set_level(logging.INFO)
    dataset = dataset_of(1, metadata=['{"difficulty": "easy"}'], rollouts=["[]"])
    assert buffer_of(dataset, "difficulty-pool").describe() == "1 problems: 0 easy, 1 normal, 0 hard"
    assert "--no-buffer.from-scratch" in caplog.text


@pytest.mark.parametrize(
    ("name", "cell", "cause"),
    [
        ("metadata", "{oops", "not valid JSON"),
        ("metadata", '{"difficulty": "trivial"}', "'trivial' is none of easy, normal, hard"),
        ("metadata", '{"reward": "high"}', "not a finite number"),
        ("metadata", "[1]", "JSON object"),
        ("rollouts", "[", "not valid JSON"),
        ("rollouts", "{}", "JSON list"),
        ("attempts", "1.5", "int64"),
        ("reward_recent", "[null]", "finite"),
    ],
)
def test_a_bad_cell_names_its_row(name, cell, cause):
    good = {"metadata": "{}", "rollouts": "[]", "attempts": "0", "reward_mean": "", "reward_recent": "[]"}
    columns = {key: [value, value, cell if key == name else value] for key, value in good.items()}
    with pytest.raises(UserError, match=f"{name} in row 2 .*{cause}"):
        buffer_of(dataset_of(3, **columns), from_scratch=False)


def test_asking_for_a_history_that_is_not_there_is_refused():
    with pytest.raises(UserError, match="no metadata and no rollouts column"):
        buffer_of(dataset_of(1), from_scratch=False)


@pytest.mark.parametrize(
    ("change", "kept"),
    [({}, 1), ({"run_id": "other"}, 0), ({"tokenizer": "other"}, 0), ({"policy_version": -1}, 0)],
)
def test_stored_groups_follow_their_problem_once_and_only_within_their_run(change, kept, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    first, group = buffer_of(dataset_of(3)), group_of("p1", [0.0, 1.0])
    first.update([group])
    first.save(tmp_path)
    rows = load_from_disk(tmp_path / "buffer").select([1, 0, 1])
    second = buffer_of(rows, from_scratch=False, origin=replace(ORIGIN, **change))
    assert second.held() == [group][:kept]
    assert second.take_metrics()["buffer/dropped/foreign"] == 2 - kept
    assert f"Dropped {2 - kept} of" in caplog.text


@pytest.mark.parametrize(
    "own",
    [
        {"metadata": {"source": "x"}, "attempts": "many", "problem_id": 7},
        {"metadata": "{}", "rollouts": 16, "reward_mean": 0.25},
        {"metadata": "mine", "user_metadata": "also mine"},
    ],
)
def test_the_users_columns_with_reserved_names_are_kept_and_read_under_their_own(own, tmp_path):
    dataset = dataset_of(1, **{name: [value] for name, value in own.items()})
    buffer = buffer_of(dataset)
    (row,) = saved_rows(buffer, tmp_path / "one").values()
    assert (row["metadata"], row["rollouts"], row["attempts"]) == ("{}", "[]", 0)
    assert all(value in [row[name] for name in row if name.startswith("user_")] for value in own.values())
    buffer.load(tmp_path / "one")
    second = buffer_of(load_from_disk(tmp_path / "one" / "buffer"), from_scratch=False)
    assert buffer.sample_problems(1)[0].info == second.sample_problems(1)[0].info == dataset[0]
    assert list(saved_rows(second, tmp_path / "two").values()) == [row]


def test_a_later_stage_with_the_same_seed_draws_in_another_order(tmp_path):
    first = buffer_of(dataset_of(50))
    drawn = [problem.id for problem in first.sample_problems(5)]
    first.update([group_of(problem_id, [0.5]) for problem_id in drawn])
    first.save(tmp_path)
    second = buffer_of(load_from_disk(tmp_path / "buffer"), from_scratch=False)
    assert [problem.id for problem in second.sample_problems(5)] != drawn
