import gzip
import json
import os

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rl.core.errors import UserError
from rl.data.tables import read_table
from rl.data.tables.text_file import MAX_NESTING, MAX_ROW_CHARACTERS
from tests.support.tables import table_cache, write_jsonl  # noqa: F401

PLAIN = [{"prompt": "é", "answer": "007"}, {"prompt": "b", "answer": "2020-01-01"}]
AWKWARD = [
    {"prompt": "a", "answer": "007", "score": 1, "info": {"a": 0.3, "day": "2020-01-01"}},
    {"prompt": [{"role": "user", "content": "b"}], "answer": 7, "score": 0.5, "info": {"b": [1, "1", None]}},
    {"prompt": "42", "answer": "1e5", "score": 2**70, "info": {}},
    {"prompt": "c", "answer": [1e22, 1.0, 5e-324], "score": float("inf"), "info": {"é": "\x00\n"}},
    {"prompt": "null", "answer": "2020-01-01", "score": True, "info": None},
]


def test_values_survive_loading_saving_and_filtering(tmp_path):
    loaded = read_table(write_jsonl(tmp_path / "a.jsonl", AWKWARD))
    loaded.save_to_disk(tmp_path / "saved")
    kept = read_table(str(tmp_path / "saved")).filter(lambda row: row["prompt"] != "a")
    # By repr, since 1 == 1.0 == True.
    assert repr(list(loaded)) == repr(AWKWARD)
    assert repr(list(kept)) == repr(AWKWARD[1:])


def test_a_type_or_key_that_first_comes_late_is_kept(tmp_path):
    rows = [{"answer": "007"}] * 5000 + [{"answer": 7, "late": "x"}]
    loaded = read_table(write_jsonl(tmp_path / "a.jsonl", rows))
    assert (len(loaded), loaded[0], loaded[-1]) == (5001, {"answer": "007", "late": None}, rows[-1])


LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in PLAIN)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.JSONL", ("\n" + LINES + "\n \n").replace("\n", "\r\n").encode("utf-16")),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
        ("a.json", LINES.encode("cp1252")),
        ("a.jsonl", json.dumps(PLAIN).encode()),
        ("a.json", json.dumps(PLAIN, indent=2).encode("utf-8-sig")),
        ("a.json", "\n".join(json.dumps(row, indent=2) for row in PLAIN).encode()),
        ("a [1].csv", "prompt;answer\r\né;007\r\nb;2020-01-01".encode("cp1252")),
        ("a.txt", "prompt\tanswer\r\né\t007\r\nb\t2020-01-01".encode("utf-16")),
    ],
    ids=range(8),
)
def test_every_format_gives_the_same_rows(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert list(read_table(str(tmp_path / name))) == PLAIN


@pytest.mark.parametrize("encoding", ["mac_roman", "cp850", "utf-16-be"])
def test_a_named_encoding_is_used_without_a_notice(tmp_path, caplog, encoding):
    (tmp_path / "a.csv").write_bytes("prompt\ncafé\n".encode(encoding))
    assert (read_table(str(tmp_path / "a.csv"), encoding=encoding)[0], caplog.text) == (
        {"prompt": "café"},
        "",
    )


def test_a_named_encoding_that_does_not_fit_is_refused_or_pointed_out(tmp_path, caplog):
    (tmp_path / "a.csv").write_bytes("prompt\ncafé\n".encode("cp1252"))
    with pytest.raises(UserError, match=r"line 2: this is not utf-8.*args\.encoding"):
        read_table(str(tmp_path / "a.csv"), encoding="utf-8")
    (tmp_path / "a.csv").write_bytes("prompt\ncafé\n".encode())
    assert read_table(str(tmp_path / "a.csv"), encoding="cp1252")[0] == {"prompt": "cafÃ©"}
    assert "looks like UTF-8, but is read as cp1252" in caplog.text


def test_an_override_that_a_format_has_no_use_for_is_pointed_out(tmp_path, caplog):
    pq.write_table(pa.Table.from_pylist(PLAIN), tmp_path / "a.parquet")
    for path in (str(tmp_path / "a.parquet"), write_jsonl(tmp_path / "a.jsonl", PLAIN)):
        assert list(read_table(path, encoding="utf-8", delimiter=";")) == PLAIN
    assert "a.parquet is read without the given encoding and delimiter" in caplog.text
    assert "a.jsonl is read without the given delimiter" in caplog.text


def test_a_notice_is_given_once_at_every_reading(tmp_path, caplog):
    # The late number has the rows read a second time.
    lines = '{"prompt": "Où est la bibliothèque?"}\n' * 3000 + '{"prompt": 7}'
    (tmp_path / "a.jsonl").write_bytes(lines.encode("cp1252"))
    for readings in (1, 2):
        assert read_table(str(tmp_path / "a.jsonl"))[0] == {"prompt": "Où est la bibliothèque?"}
        assert caplog.text.count("is read as cp1252") == readings


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_rows_are_memory_mapped(tmp_path, name):
    rows = [{"prompt": f"{number:01000}"} for number in range(3000)]
    write_jsonl(tmp_path / "a.jsonl", rows)
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    before = pa.total_allocated_bytes()
    loaded = read_table(str(tmp_path / name))
    assert pa.total_allocated_bytes() - before < 100_000
    assert list(loaded) == rows


def test_an_edit_that_keeps_size_and_time_is_seen(tmp_path):
    path = tmp_path / "a.jsonl"
    first, stamp = read_table(write_jsonl(path, [{"prompt": "a"}])), path.stat().st_mtime_ns
    write_jsonl(path, [{"prompt": "b"}])
    os.utime(path, ns=(stamp, stamp))
    assert (first[0], read_table(str(path))[0]) == ({"prompt": "a"}, {"prompt": "b"})


def test_a_cached_copy_is_reused_unless_it_is_cut_short(tmp_path, table_cache):  # noqa: F811
    path = write_jsonl(tmp_path / "a.jsonl", PLAIN)
    read_table(path)
    (copy,) = table_cache.glob("rl/*")
    inode, size = copy.stat().st_ino, copy.stat().st_size
    read_table(path)
    assert copy.stat().st_ino == inode
    os.truncate(copy, size - 8)
    assert list(read_table(path)) == PLAIN
    assert copy.stat().st_size == size


def test_files_are_read_without_a_usable_cache(tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "a.jsonl", PLAIN)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "a.jsonl" / "impossible")
    assert list(read_table(path)) == PLAIN


def test_a_saved_dataset_is_never_written_into(tmp_path):
    splits = {"train": datasets.Dataset.from_list(PLAIN), "test": datasets.Dataset.from_list(PLAIN[:1])}
    datasets.DatasetDict(splits).with_format("numpy").save_to_disk(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    assert repr(list(read_table(str(tmp_path)).map(lambda row: row))) == repr(PLAIN)
    assert list(read_table(str(tmp_path), "test")) == PLAIN[:1]
    assert sorted(tmp_path.rglob("*")) == before
    with pytest.raises(UserError, match=r"no split 'dev'\. It has: test, train"):
        read_table(str(tmp_path), "dev")


def test_a_folder_of_shards_is_read_by_split(tmp_path):
    (tmp_path / "data").mkdir()
    for name, rows in {
        "train-0-of-2": PLAIN[:1],
        "train-1-of-2": PLAIN[1:],
        "test-0-of-1": PLAIN[1:],
    }.items():
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "data" / f"{name}.parquet")
    assert (list(read_table(str(tmp_path))), list(read_table(str(tmp_path), "test"))) == (PLAIN, PLAIN[1:])
    write_jsonl(tmp_path / "train.jsonl", PLAIN)
    with pytest.raises(UserError, match="not shards of one table"):
        read_table(str(tmp_path))


def nested(depth):
    return '{"a":' * depth + "1" + "}" * depth


REFUSED = [
    ("a.jsonl", '{"a": 1}\n\n{"a": 1,}\n', "line 3: this is not valid JSON"),
    ("a.jsonl", '{"a": 1}\n"text"\n', "line 2: each row must be an object"),
    ("a.jsonl", '{"a": "\\ud800"}\n', "line 1: .* half of a character"),
    ("a.jsonl", '{"a": 1}\n{"a": 2\n{"a": 3}\n', "line 2: this is not valid JSON"),
    ("a.json", '[\n{"a": "\\ud800"}]', "line 2: .* half of a character"),
    ("a.json", '[{"a": 1},\n{"a":\n oops}]', "line 3: this is not valid JSON"),
    ("a.json", '[{"a": 1},\n', "line 1: the file ends before"),
    ("a.jsonl", nested(MAX_NESTING + 1), "line 1: .* nested more than 32"),
    ("a.jsonl", nested(100_000), "line 1: .* nested more than 32"),
    ("a.json", f"[{nested(100_000)}]", "line 1: .* nested more than 32"),
    ("a.jsonl", "", "has no rows"),
    ("a.csv", "prompt,answer\n", "has no rows"),
    ("a.parquet", "prompt", "as Parquet"),
    ("a.jsonl.gz", "prompt", "Cannot read"),
    ("a.xlsx", "PK", r"Save it as \.csv"),
]


@pytest.mark.parametrize(("name", "text", "message"), REFUSED, ids=range(len(REFUSED)))
def test_a_bad_file_is_refused_with_its_place_and_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=f"{name}.*{message}|{message}.*{name}"):
        read_table(str(tmp_path / name))


@pytest.mark.parametrize(
    ("name", "form"), [("a.jsonl", '\n{"a": "%s"}'), ("a.json", '[\n{"a": "%s"}]'), ("a.csv", "prompt\n%s")]
)
def test_a_row_over_the_limit_is_refused(tmp_path, name, form):
    (tmp_path / name).write_text(form % ("x" * (MAX_ROW_CHARACTERS + 1)))
    with pytest.raises(UserError, match="line 2: the row is over the limit"):
        read_table(str(tmp_path / name))


def test_the_deepest_allowed_row_is_read(tmp_path):
    (tmp_path / "a.jsonl").write_text(nested(MAX_NESTING))
    assert read_table(str(tmp_path / "a.jsonl"))[0] == json.loads(nested(MAX_NESTING))


def test_a_misspelled_file_is_not_looked_for_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "problems.jsonl", PLAIN)
    with pytest.raises(UserError, match=r"no file or folder problem\.jsonl\. Did you mean problems\.jsonl"):
        read_table("problem.jsonl")


def test_an_unreachable_hub_dataset_is_one_message(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"\Anobody/nothing is no file or folder, and .* failed: .*\Z"):
        read_table("nobody/nothing")


def test_a_runs_folder_is_not_taken_for_data_files(tmp_path):
    (tmp_path / "config.toml").touch()
    (tmp_path / "history.jsonl").write_text('{"step": 0}\n')
    with pytest.raises(UserError, match=r"is a run.*step_N/buffer"):
        read_table(str(tmp_path))
