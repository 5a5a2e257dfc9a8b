import csv
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, concatenate_datasets

from rl.data import arrow
from rl.data.ids import problem_ids
from rl.data.tables import read_table


def ids_of(rows):
    return problem_ids(rows if isinstance(rows, Dataset) else Dataset.from_list(rows)).to_pylist()


def test_problem_id_comes_before_id_and_content_fills_the_gaps():
    rows = [{"problem_id": a, "id": b, "q": "x"} for a, b in [("a", 1), (None, 2), (None, None)]]
    assert ids_of(rows) == ["a", "2", *ids_of([{"q": "x"}])]


@pytest.mark.parametrize("name", ["ID", "Id ", "Problem_ID", "problem id", "Problem-Id"])
def test_an_id_column_is_found_however_it_is_spelled(name):
    assert ids_of([{name: "a", "q": "x"}]) == ["a"]
    assert ids_of([{name: "a", "problem_id": "exact"}]) == ["exact"]


def test_content_ids_are_the_same_in_every_release():
    assert ids_of([{"p": [{"a": "x", "b": 1.0}], "q": None}]) == ["c2bd0c71f0a93b12"]


def test_different_content_gets_different_ids():
    values = [["ab", ""], ["a", "b"], ["", "ab"], ["007", ""], ["7", ""]]
    ids = ids_of([{"x": x, "y": y} for x, y in values]) + ids_of([{"x": ["a", "b"]}, {"x": ["ab"]}])
    assert len({name.partition("#")[0] for name in ids}) == 7


@pytest.mark.parametrize("seed", range(3))
def test_ids_do_not_depend_on_row_order_or_on_how_rows_are_stored(seed, monkeypatch):
    monkeypatch.setattr(arrow, "BATCH_ROWS", 4)
    monkeypatch.setattr(arrow, "_WINDOW_BYTES", 1)
    rows = [{"id": None if n % 3 else str(n % 9), "q": [{"text": f"q{n}"}]} for n in range(30)]
    pieces = concatenate_datasets([Dataset.from_list(rows[n : n + 7]) for n in range(0, 30, 7)])
    order = random.Random(seed).sample(range(30), 30)
    ids = ids_of(rows)
    assert len(set(ids)) == 30
    assert ids_of(pieces.select(order)) == ids_of([rows[n] for n in order]) == [ids[n] for n in order]


def test_repeats_are_numbered_around_ids_that_are_taken():
    assert ids_of([{"id": name} for name in ["a", "a#2", "a", "a#2"]]) == ["a", "a#2", "a#3", "a#2#2"]


def test_history_columns_and_column_order_do_not_change_ids():
    history = {"metadata": '{"difficulty": "easy"}', "rollouts": "[]"}
    assert ids_of([{"q": "x", "a": "y"}]) == ids_of([{"a": "y", **history, "q": "x"}])


def test_ids_do_not_depend_on_the_file_format(tmp_path):
    flat = [{"q": "é, x", "a": 7, "w": 0.5}, {"q": "y", "a": None, "w": 2.0}]
    nested = [{"q": [{"role": "user"}], "info": {"b": 1e-7, "a": [True]}}, {"q": [], "info": {"c": "007"}}]
    for name, rows in {"flat": flat, "nested": nested}.items():
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / f"{name}.parquet")
        from_jsonl, from_parquet = (read_table(f"{tmp_path}/{name}.{kind}") for kind in ("jsonl", "parquet"))
        assert ids_of(from_jsonl) == ids_of(from_parquet) == ids_of(rows)
    with (tmp_path / "flat.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["q", "a", "w"], ["é, x", 7, 0.5], ["y", None, 2]])
    assert ids_of(read_table(str(tmp_path / "flat.csv"))) == ids_of(flat)
