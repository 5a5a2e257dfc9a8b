import csv
import io
import random

import pytest

from rl.core.errors import UserError
from rl.data.tables import read_table
from tests.support.tables import table_cache  # noqa: F401

CLEAN = 'prompt,answer\n"Hi, you",007\nBye,1e5\n'
ROWS = [{"prompt": "Hi, you", "answer": "007"}, {"prompt": "Bye", "answer": "1e5"}]


@pytest.fixture
def read(tmp_path):
    def read(text, name="a.csv", **overrides):
        (tmp_path / name).write_bytes(text.encode())
        return list(read_table(str(tmp_path / name), **overrides))

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", ",\n"),
        "prompt;answer\nHi, you;007\nBye;1e5\n",
        "prompt\tanswer\nHi, you\t007\nBye\t1e5\n",
        "sep=|\nprompt|answer\nHi, you|007\nBye|1e5\n",
        'prompt , answer \n "Hi, you" , 007\nBye, "1e5" \n',
        '\nprompt,answer\n\n"Hi, you",007\n   \nBye,1e5\n,\n,\n',
        ',prompt,answer\n,"Hi, you",007\n,Bye,1e5\n',
        "My problems\n" + CLEAN,
        "Problem,\n,\n" + CLEAN,
        "Exported,2024-01-01\nBy,me\n\n" + CLEAN,
        'prompt,answer\n"Hi, you",007\n\ufeffprompt,answer\nBye,1e5\n',
    ],
)
def test_a_table_reads_the_same_however_it_is_laid_out(read, text):
    assert read(text) == ROWS


@pytest.mark.parametrize("title", ["", "Week 3\n", "Week 3;\n;\n"])
def test_the_header_is_found_without_a_known_name(read, title):
    assert read(title + "text;label\nWhy?;question\nGo.;order\n") == [
        {"text": "Why?", "label": "question"},
        {"text": "Go.", "label": "order"},
    ]


def test_commas_in_a_single_column_are_text(read):
    assert read('prompt\nOne, two\n"a ""b"""\n') == [{"prompt": "One, two"}, {"prompt": 'a "b"'}]


def test_quotes_from_a_writer_that_never_quotes_are_kept(read):
    assert read('prompt\tanswer\n"Hi" he said\t5"\n', "a.tsv") == [{"prompt": '"Hi" he said', "answer": '5"'}]


@pytest.mark.parametrize(("answer", "is_noted"), [("latot", False), ("100007", True)])
def test_a_last_row_called_total_is_read_with_a_notice_if_it_could_be_a_sum(read, caplog, answer, is_noted):
    assert read(f"{CLEAN}total,{answer}\n") == [*ROWS, {"prompt": "total", "answer": answer}]
    assert ("line 4 is read as a problem. If it is a row of totals" in caplog.text) == is_noted


def test_where_two_delimiters_fit_a_notice_says_how_to_choose_the_other(read, caplog):
    text = "prompt,n;m\nHi,1;2\n"
    assert read(text) == [{"prompt": "Hi", "n;m": "1;2"}]
    assert "is split at ','" in caplog.text and "args.delimiter ';'" in caplog.text
    caplog.clear()
    assert (read(text, delimiter=";"), caplog.text) == ([{"prompt,n": "Hi,1", "m": "2"}], "")


def test_a_delimiter_need_not_be_a_usual_one_and_never_meets_the_copy_of_another(read):
    assert read("a^b\n1^2\n") == [{"a^b": "1^2"}]
    assert read("a^b\n1^2\n", delimiter="^") == [{"a": "1", "b": "2"}]


def test_whatever_the_csv_module_quotes_comes_back(read):
    rng = random.Random(0)
    for _ in range(200):
        rows = [
            {name: "".join(rng.choices('ab ,;\t"\né\u2028', k=rng.randint(1, 8))) for name in ROWS[0]}
            for _ in range(4)
        ]
        text = io.StringIO()
        writer = csv.DictWriter(text, list(ROWS[0]), delimiter=rng.choice(",;\t"), quoting=csv.QUOTE_ALL)
        writer.writeheader()
        writer.writerows(rows)
        assert read(text.getvalue()) == rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "Hi, you,3\n", "line 4: the header has 2 columns, but this row has 3"),
        (CLEAN + "Cut sho", "line 4: the header has 2 columns, but this row has 1"),
        (CLEAN + '"Open,3\nNext,4\n', "line 4: a quote opens a cell and never ends it"),
        (CLEAN + '"Open,3\n"Next",4\n', "line 4: a quote opens a cell and never ends it"),
        ("prompt,answer,answer\na,b,c\n", "line 1: 2 columns are named 'answer'"),
    ],
)
def test_a_broken_table_is_refused_with_its_line(read, text, message):
    with pytest.raises(UserError, match=r"a\.csv, " + message):
        read(text)
