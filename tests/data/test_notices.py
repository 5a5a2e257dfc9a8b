"""Each notice, and that the flag which it names has the promised effect."""

import io
import json
import subprocess
from contextlib import closing

import datasets
import pytest

from rl.cli.settings.flags import parse_table
from rl.data.tables.names import FLAG
from rl.orchestrator.environments.config import QAArgs
from rl.orchestrator.environments.qa import QAEnvironment
from tests.support.tables import table_cache, write_jsonl  # noqa: F401
from tests.support.tasks import task_of

ASK, REPLY = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}


@pytest.fixture
def read(tmp_path, caplog):
    """The first problem, and the notices."""

    def read(rows, *flags):
        caplog.clear()
        path = rows if isinstance(rows, str) else write_jsonl(tmp_path / "a.jsonl", rows)
        with closing(QAEnvironment(parse_table(QAArgs, ["--dataset-name", path, *flags]))) as environment:
            return environment.problem("1", environment.dataset()[0]), caplog.messages

    return read


def flags_in(notice):
    """As a real shell splits them."""
    typed = "--" + notice.partition(FLAG)[2].removesuffix(".").partition(";")[0]
    printed = subprocess.run(
        ["bash", "-c", f"printf '%s\\0' {typed}"], capture_output=True, text=True, timeout=30
    )
    return printed.stdout.split("\0")[:-1]


@pytest.mark.parametrize(
    ("row", "taken", "other"),
    [
        ({"question": "Why?", "solution": ["Not 5."], "final_answer": ["6"]}, ["Not 5."], ["6"]),
        ({"question": "Why?", "Solution": "Not 5.", "Short Answer": "6"}, "Not 5.", "6"),
        ({"question": "Why?", "answer": "Not 5.", "ground_truth": "6"}, "Not 5.", "6"),
        ({"messages": [ASK, REPLY], "answer": "6"}, "6", "So."),
        ({"messages": [ASK, REPLY], "expected_answer": "6"}, "So.", "6"),
    ],
)
def test_of_two_answers_a_notice_names_the_other_and_its_flag(read, row, taken, other):
    problem, (notice,) = read([row])
    chosen, notices = read([row], *flags_in(notice))
    assert (problem.answer, chosen.answer, notices) == (taken, other, [])


@pytest.mark.parametrize(
    ("extra", "added"),
    [
        ({"input": "cat"}, "cat"),
        ({"Context": "It's late."}, "It's late."),
        ({"choices": ["oak", "elm"]}, "A. oak\nB. elm"),
        ({"A": "oak", "B": "elm"}, "oak\n\nelm"),
    ],
)
def test_an_unused_part_of_the_question_gets_a_notice_with_its_template(read, extra, added):
    rows = [{"question": "Which?", "answer": "A", **extra}]
    problem, (notice,) = read(rows)
    whole, notices = read(rows, *flags_in(notice))
    assert (problem.prompt, whole.prompt, notices) == ("Which?", f"Which?\n\n{added}", [])


def test_an_instruction_without_its_input_gets_a_notice_though_the_first_rows_have_none(read):
    rows = [{"instruction": f"Spell {n}.", "input": "cat" * (n > 900), "output": "a"} for n in range(1000)]
    _, (notice,) = read(rows, "--prompt-column", "instruction", "--answer-column", "output")
    assert "does not see 'input'" in notice and r"$'{instruction}\n\n{input}'" in notice


def test_numbered_answers_beside_lettered_choices_get_a_notice(read):
    rows = [{"question": "Which?", "choices": ["oak", "elm"], "answer": 1}]
    template = ("--prompt-template", "{question}\n{choices}")
    problem, (notice,) = read(rows, *template)
    lettered, notices = read(rows, *template, *flags_in(notice))
    assert (problem.answer, lettered.answer, notices) == (1, "B", [])


def test_a_line_break_that_the_shell_left_as_two_characters_gets_a_notice(read):
    rows = [{"a": "1", "b": "2", "answer": "3"}]
    assert "a backslash and an n" in read(rows, "--prompt-template", r"{a}\n{b}")[1][0]
    assert read(rows, "--prompt-template", r"Is {a} \neq {b}?")[1] == []


@pytest.mark.parametrize(
    "prompt",
    [
        "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n",
        "<|start_header_id|>user<|end_header_id|>\n\nWhy?",
        "<\uff5cUser\uff5c>Why?<\uff5cAssistant\uff5c>",
        "[INST] Why? [/INST]",
        [{"role": "user", "content": "<start_of_turn>user\nWhy?"}],
    ],
)
def test_a_templated_prompt_gets_a_notice_that_names_raw_prompt(read, prompt):
    rows = [{"prompt": prompt, "answer": "1"}]
    problem, (notice,) = read(rows)
    raw, notices = read(rows, *flags_in(notice))
    assert (problem.raw_prompt, raw.raw_prompt, notices) == (False, True, [])


def test_copies_are_counted_whatever_their_ids(read):
    rows = [{"id": n, "prompt": [{**ASK, "content": f"Why {n % 3}?"}], "answer": "1"} for n in range(3000)]
    _, (notice,) = read(rows)
    assert "3,000 rows hold only 3 distinct problems" in notice


@pytest.mark.parametrize("cell", [{"image": "a.png"}, {"Images": ["a.png"]}, {"img_url": "a.png"}])
def test_a_column_of_image_names_gets_a_notice(read, cell):
    _, (notice,) = read([{"prompt": "What is it?", "answer": "1", **cell}])
    assert f"{next(iter(cell))!r} seems to hold images" in notice


@pytest.mark.parametrize("has_pillow", [True, False])
@pytest.mark.parametrize("is_list", [True, False])
def test_a_column_of_images_gets_a_notice_with_or_without_pillow(
    read, tmp_path, monkeypatch, has_pillow, is_list
):
    picture = io.BytesIO()
    pytest.importorskip("PIL.Image").new("RGB", (1, 1)).save(picture, "PNG")
    cell, kind = {"bytes": picture.getvalue(), "path": None}, datasets.Image()
    table = datasets.Dataset.from_list(
        [{"prompt": "Why?", "answer": "1", "scan": [cell] if is_list else cell}]
    )
    table.cast_column("scan", datasets.List(kind) if is_list else kind).to_parquet(tmp_path / "a.parquet")
    monkeypatch.setattr(datasets.config, "PIL_AVAILABLE", has_pillow)
    _, (notice,) = read(str(tmp_path / "a.parquet"))
    assert "'scan' seems to hold images" in notice


@pytest.mark.parametrize(
    "row",
    [
        {"problem": "Why?", "solution": "Not 5.", "answer": "6", "level": 1, "subject": "sums"},
        {"prompt": "Read: cats sleep. Why?", "context": "cats sleep.", "input": "", "answer": "6"},
        {"prompt": "Why?", "solution": "6", "final_answer": 6, "image": None, "num_images": 0},
        {"prompt": [ASK], "reward_model": {"ground_truth": "6"}, "extra_info": {"question": "a"}},
        {"messages": [ASK, REPLY], "answer": "So."},
    ],
    ids=json.dumps,
)
def test_a_table_with_one_meaning_gets_no_notice(read, row):
    assert read([row, row])[1] == []


def test_ones_own_environment_hears_only_of_a_turn_that_is_left_out(tmp_path, caplog):
    rows = [{"messages": [ASK, REPLY], "answer": "6", "context": "Mine."}]
    (tmp_path / "mine.py").write_text(
        "import rl\n"
        "class Mine(rl.Environment):\n"
        f"    def dataset(self): return {rows}\n"
        "    def score(self, episode): return 0\n"
        "load_environment = Mine\n"
    )
    task_of({"id": str(tmp_path / "mine.py")}).close()
    (notice,) = caplog.messages
    assert "last turn is left out" in notice and FLAG not in notice
