import json
import random
import re

import pyarrow as pa
import pytest
from datasets import Dataset, load_from_disk

from rl.buffers.config import SimpleConfig
from rl.buffers.factory import build_buffer
from rl.buffers.storage.export import write_history
from rl.core.errors import UserError
from rl.core.records import Group, Origin, Rollout
from rl.data.problems import Catalog, ProblemSet
from tests.support.runs import rl
from tests.support.tasks import problems_of, qa_table, task_of

ENVIRONMENT = """
import rl

class Mine(rl.Environment):
    def __init__(self, rows, marker):
        self.rows, self.marker = rows, marker

    def dataset(self):
        return self.rows

    def score(self, episode):
        return 0.0

    async def close(self):
        if self.marker:
            open(self.marker, "w").close()

def load_environment(rows, size: int = 1, marker: str = ""):
    return Mine(rows * size, marker)
"""


@pytest.fixture
def own(tmp_path):
    def table(source=ENVIRONMENT, **args):
        (tmp_path / "my_env.py").write_text(source)
        return {"id": str(tmp_path / "my_env.py"), "args": args}

    return table


def numbered(count):
    return [{"prompt": f"q{index}", "answer": str(index)} for index in range(count)]


def ids(problem_set):
    return {problem.id for problem in problems_of(problem_set)}


def test_an_environments_rows_keep_their_values(own, tmp_path):
    rows = [
        {"prompt": "a", "answer": "007", "info": {"x": 1}},
        {"prompt": [{"role": "user", "content": "b"}], "answer": 7, "info": {"y": [0.3, None]}},
        {"prompt": "7", "answer": 2**70, "info": {"x": 1.0}},
    ]
    task = task_of(own(rows=rows, marker=str(tmp_path / "closed")))
    read = [
        {"prompt": each.prompt, "answer": each.answer, "info": each.info} for each in problems_of(task.train)
    ]
    assert repr(read) == repr(rows)
    task.close()
    assert (tmp_path / "closed").exists()


def test_an_environment_loads_from_a_module_or_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "packaged_env.py").write_text(ENVIRONMENT)
    (info := tmp_path / "packaged-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: packaged\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[rl.environments]\nmy-task = packaged_env:load_environment\n")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("packaged_env", "my-task"):
        assert len(task_of({"id": name, "args": {"rows": numbered(2), "size": "3"}}).train) == 6


@pytest.mark.parametrize(
    ("edit", "args", "message"),
    [
        (
            ("", ""),
            {"rows": [], "sise": 2},
            "no argument 'sise'. Did you mean size? It takes: rows, size, marker",
        ),
        (("", ""), {}, "needs the argument 'rows'"),
        (("", ""), {"rows": [], "size": "big"}, "the argument size cannot be 'big'"),
        (("", ""), {"rows": []}, "has no rows"),
        (("", ""), {"rows": ["text"]}, "row 1: 'text' is not a dict"),
        (("", ""), {"rows": [{"prompt": "a"}, {"prompt": ""}]}, "row 2: the prompt is empty"),
        (("Mine(rows * size, marker)", "rows"), {"rows": []}, "gave a list, not an rl.Environment"),
        (("rows * size", "1 / 0"), {"rows": []}, "ZeroDivisionError"),
        (("def score", "def reward"), {"rows": []}, "has no score method"),
        (("def dataset", "def data"), {"rows": []}, "has no dataset method"),
        (("return self.rows", "self.rows"), {"rows": []}, "returned None"),
        (("load_environment", "load_env"), {}, "defines no 'load_environment'"),
    ],
)
def test_a_mistake_in_an_environment_gets_a_message(own, edit, args, message):
    with pytest.raises(UserError, match=re.escape(message)):
        task_of(own(ENVIRONMENT.replace(*edit), **args))


def test_a_misspelt_built_in_gets_a_suggestion():
    with pytest.raises(UserError, match="Did you mean reverse-text"):
        task_of({"id": "reverse_text"})


def test_holdout_follows_the_problem_whatever_else_the_file_holds(tmp_path):
    rows = numbered(1000)
    whole = task_of(qa_table(tmp_path / "a.jsonl", rows), holdout=0.1)
    assert 70 < len(whole.held_out) < 130
    assert len(ids(whole.train) | ids(whole.held_out)) == len(whole.train) + len(whole.held_out) == 1000
    some = task_of(qa_table(tmp_path / "b.jsonl", random.Random(0).sample(rows, 500)), holdout=0.1)
    assert ids(some.held_out) < ids(whole.held_out) and ids(some.train) < ids(whole.train)
    mixed = task_of(qa_table(tmp_path / "a.jsonl", rows), {}, holdout=0.1)
    assert {id for id in ids(mixed.held_out) if id.startswith("qa/")} == {
        f"qa/{id}" for id in ids(whole.held_out)
    }


def test_copies_of_a_problem_stay_on_one_side(own):
    task = task_of(own(rows=numbered(50), size=3), holdout=0.3)
    train, held_out = ({each.prompt for each in problems_of(side)} for side in (task.train, task.held_out))
    assert held_out and not train & held_out


def test_a_later_stage_finds_the_same_held_out_problems_in_the_first_file(tmp_path, caplog):
    first = task_of(qa_table(tmp_path / "all.jsonl", numbered(200)), holdout=0.1)
    first.train.dataset.select(range(50)).save_to_disk(tmp_path / "kept")
    args = {"dataset_name": str(tmp_path / "kept")}
    assert task_of({"id": "qa", "args": args}, holdout=0.1).held_out is None
    assert "eval_dataset_name" in caplog.text
    second = task_of(
        {"id": "qa", "args": args | {"eval_dataset_name": str(tmp_path / "all.jsonl")}}, holdout=0.1
    )
    assert ids(second.held_out) == ids(first.held_out)


def test_splitting_and_mixing_leave_a_big_dataset_on_disk_and_untouched(tmp_path):
    Dataset.from_dict({"prompt": [f"{index} {'x' * 4000}" for index in range(4000)]}).save_to_disk(
        tmp_path / "big"
    )
    files = sorted((tmp_path / "big").iterdir())
    before = pa.total_allocated_bytes()
    task = task_of({"args": {"dataset_name": str(tmp_path / "big")}}, {"name": "small"}, holdout=0.05)
    assert pa.total_allocated_bytes() - before < 16e6 / 4
    assert len(task.train) + len(task.held_out) == 4000 + 1024
    assert sorted((tmp_path / "big").iterdir()) == files


def test_several_environments_each_read_their_own_rows_unchanged(own, tmp_path):
    tables = [
        qa_table(
            tmp_path / "a.jsonl", [{"id": 1, "question": "a", "answer": "007", "environment": "x"}], weight=3
        ),
        own(rows=[{"id": 1, "prompt": [{"role": "user", "content": "b"}], "answer": 7, "level": 2}]),
    ]
    task = task_of(*tables)
    assert task.train.shares == {"qa": 3, "my_env": 1}
    for problem, table, name in zip(problems_of(task.train), tables, ("qa", "my_env"), strict=True):
        (alone,) = problems_of(task_of(table).train)
        assert (problem.id, problem.environment) == (f"{name}/1", name)
        assert (problem.prompt, problem.answer, problem.info) == (alone.prompt, alone.answer, alone.info)
        assert type(task.environment(problem)) is type(task_of(table).environment(alone))


def test_two_environments_need_two_names():
    with pytest.raises(UserError, match="Two environments are called reverse-text"):
        task_of({}, {})


@pytest.fixture
def mixed_buffer(tmp_path):
    """A first stage of two environments, and its buffer with a reward for every other problem."""
    rows = [{"question": f"q{index}", "answer": f"00{index}", "metadata": "mine"} for index in range(6)]
    first = task_of(qa_table(tmp_path / "a.jsonl", rows), {})
    groups = [
        Group(0, each.id, (Rollout(each.id, "", "", (), 1.0, "stop", Origin(), reward=0.5),))
        for each in problems_of(first.train)[::2]
    ]
    write_history(first.train, groups, tmp_path / "buffer")
    return first, {"dataset_name": str(tmp_path / "buffer")}


def test_a_later_stage_reads_a_mixed_buffer_with_its_ids_and_history(mixed_buffer):
    first, args = mixed_buffer
    second = task_of({"id": "qa", "args": args}, {"args": args})
    assert problems_of(second.train) == problems_of(first.train)
    assert problems_of(second.held_out) == problems_of(first.held_out)
    assert second.train.dataset["attempts"][:8] == [1, 0] * 4


def test_a_later_stage_may_keep_one_environment_and_add_a_new_one(mixed_buffer, own):
    first, args = mixed_buffer
    assert ids(task_of({"id": "qa", "args": args}).train) == {id for id in ids(first.train) if "qa/" in id}
    second = task_of({"id": "qa", "args": args}, own(rows=[{"prompt": "new", "metadata": "its own"}]))
    assert [each.info for each in problems_of(second.train)[-2:]] == [
        {"metadata": "mine"},
        {"metadata": "its own"},
    ]
    assert len(build_buffer(SimpleConfig(from_scratch=False), second.train, seed=0, origin=Origin())) == 7
    with pytest.raises(UserError, match="a buffer of the environments qa, reverse-text"):
        task_of({"id": "qa", "name": "other", "args": args})


def test_an_environment_that_a_filter_emptied_does_not_get_the_others_problems(mixed_buffer, tmp_path):
    load_from_disk(tmp_path / "buffer").select(range(6)).save_to_disk(tmp_path / "only_qa")
    args = {"dataset_name": str(tmp_path / "only_qa")}
    with pytest.raises(UserError, match="reverse-text is a buffer with problems of qa alone"):
        task_of({"id": "qa", "args": args}, {"args": args})


def test_an_environment_alone_refuses_the_saved_rows_of_another(mixed_buffer, tmp_path):
    first, _ = mixed_buffer
    alone = task_of({"id": "qa", "args": {"dataset_name": str(tmp_path / "a.jsonl")}})
    restored = Catalog(ProblemSet(first.train.dataset, alone.train.read))
    assert restored.problem(0).info == {"metadata": "mine"}
    with pytest.raises(UserError, match=r"none of this run's environments \(qa\).*skip-buffer"):
        restored.problem(6)


def test_a_buffer_stands_in_for_the_rows_of_an_environment_that_takes_no_dataset(own, tmp_path):
    source = ENVIRONMENT.replace(
        "    def score(",
        "    def problem(self, problem_id, row):\n"
        "        return rl.Problem(problem_id, row['prompt'], row['metadata']['answer'])\n\n"
        "    def score(",
    )
    rows = [{"prompt": row["prompt"], "metadata": row} for row in numbered(60)]
    first = task_of(own(source, rows=rows), holdout=0.2)
    write_history(ProblemSet(first.train.dataset.select(range(9)), first.train.read), [], tmp_path / "kept")
    second = task_of(own(source, rows=rows, dataset_name=str(tmp_path / "kept")), holdout=0.2)
    assert problems_of(second.train) == problems_of(first.train)[:9]
    assert problems_of(second.held_out) == problems_of(first.held_out)


def test_generated_texts_are_held_out_alike_in_a_later_stage(tmp_path):
    first = task_of({}, holdout=0.1)
    write_history(first.train, [], tmp_path / "kept")
    second = task_of({"args": {"dataset_name": str(tmp_path / "kept")}}, holdout=0.1)
    assert problems_of(second.held_out) == problems_of(first.held_out)


def test_a_mixed_buffer_gives_each_environment_its_own_columns_even_empty_ones(tmp_path):
    first = task_of(
        qa_table(tmp_path / "a.jsonl", [{"question": "a", "answer": 1, "note": None}], name="a"),
        qa_table(tmp_path / "b.jsonl", [{"Question": "b", "answer": "1"}], name="b"),
    )
    write_history(first.train, [], tmp_path / "kept")
    second = task_of(
        *({"id": "qa", "name": n, "args": {"dataset_name": str(tmp_path / "kept")}} for n in "ab")
    )
    assert problems_of(second.train)[0] == problems_of(first.train)[0]
    listed = rl("problems", tmp_path / "kept", "--json").succeeded().output.splitlines()
    assert [json.loads(line)["prompt"] for line in listed if line.startswith("{")] == ["a", "b"]
