import datetime

import pyarrow as pa
import pytest
from datasets import ClassLabel, Dataset, concatenate_datasets, load_from_disk

from rl.buffers.storage import writing
from rl.buffers.storage.export import write_history, write_rows
from rl.buffers.storage.writing import ExportedRows
from rl.core.errors import UserError
from rl.data import arrow
from rl.data.problems import ProblemSet
from tests.support.buffers import buffer_of, dataset_of, files_of, group_of, read_problem


def test_the_same_rows_give_the_same_bytes_however_they_are_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow, "BATCH_ROWS", 4)
    monkeypatch.setattr(writing, "BATCH_ROWS", 4)
    extra = [None if n % 4 else [{"ok": n % 3 == 0, "text": "x" * n}] for n in range(21)]
    whole = dataset_of(21, extra=extra)
    backwards = Dataset.from_list(whole.to_list()[::-1])
    pieces = concatenate_datasets([backwards.select(range(n, n + 7)) for n in (0, 7, 14)])
    buffer_of(whole).save(tmp_path / "whole")
    monkeypatch.setattr(arrow, "_WINDOW_BYTES", 1)
    buffer_of(pieces.select(range(20, -1, -1))).save(tmp_path / "pieces")
    assert files_of(tmp_path / "pieces") == files_of(tmp_path / "whole")


def test_feature_types_survive_a_save(tmp_path):
    dataset = dataset_of(2, label=[1, 0], blob=[b"\xff", b""], day=[datetime.date(2020, 1, 1), None])
    dataset = dataset.cast_column("label", ClassLabel(names=["no", "yes"]))
    buffer_of(dataset).save(tmp_path)
    saved = load_from_disk(tmp_path / "buffer").select_columns(dataset.column_names)
    assert (saved.features, saved.to_list()) == (dataset.features, dataset.to_list())


def test_rows_stay_memory_mapped(tmp_path):
    dataset_of(200, text=["x" * 20_000] * 200).remove_columns("id").save_to_disk(tmp_path / "source")
    before = pa.total_allocated_bytes()
    buffer = buffer_of(load_from_disk(tmp_path / "source").select(range(199, 0, -1)))
    buffer.save(tmp_path)
    assert pa.total_allocated_bytes() - before < 400_000
    buffer.load(tmp_path)
    assert pa.total_allocated_bytes() - before < 400_000


def test_an_evaluation_can_start_a_run(tmp_path):
    groups = [group_of("p0", [1.0, 1.0]), group_of("p1", [None]), group_of("p2", [0.0, None])]
    write_history(ProblemSet(dataset_of(3), read_problem), groups, tmp_path / "out")
    buffer = buffer_of(load_from_disk(tmp_path / "out"), "difficulty-pool", from_scratch=False)
    assert buffer.describe() == "3 problems: 1 easy, 1 normal, 1 hard"


def test_a_value_that_jsonl_cannot_hold_is_refused_and_leaves_nothing(tmp_path):
    with pytest.raises(UserError, match="cannot hold a bytes"):
        write_rows(ExportedRows.whole(dataset_of(1, blob=[b"\xff"])), tmp_path / "out.jsonl")
    assert not any(tmp_path.iterdir())
