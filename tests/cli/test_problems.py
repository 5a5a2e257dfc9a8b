import json
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from rl.cli.problems import problems
from rl.core.errors import RunError, UserError
from tests.support.tables import table_cache, write_grader, write_jsonl  # noqa: F401

ROWS = [{"question": "[red]One\x1b[2J?", "answer": "#### 1"}, {"question": "Two?", "answer": "002"}]


def run(*args):
    app = typer.Typer()
    app.command()(problems)
    return CliRunner().invoke(app, args, catch_exceptions=False).stdout


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", ROWS)


def test_json_has_a_line_for_each_problem_and_ids_do_not_depend_on_the_format(data, tmp_path):
    (tmp_path / "a.csv").write_text("answer;question\n002;Two?\n")
    first, second = map(json.loads, run(data, "--json").splitlines())
    assert first == {"problem_id": first["problem_id"], "prompt": ROWS[0]["question"], "answer": "#### 1"}
    assert json.loads(run(str(tmp_path / "a.csv"), "--json")) == second


def test_a_prompt_is_shown_as_text(data):
    shown = run(data, "--limit", "1")
    assert "2 problems" in shown and "[red]One\\x1b[2J?" in shown and "Two?" not in shown


def test_grading_counts_the_rewards_of_each_kind_of_answer(data):
    assert run(data, "--grade", "--reward", "number").splitlines()[1:] == [
        "  reference mean 1.000, 2 scored 1",
        "  empty     mean 0.000, 2 scored 0",
        "  wrong     mean 0.000, 2 scored 0",
    ]


def test_a_reward_that_likes_everything_is_pointed_out(data):
    assert "In 2, the reference did not beat" in run(data, "--grade", "--reward", "regex:.*")


def test_a_failing_reward_fails_the_command(data, tmp_path):
    with pytest.raises(RunError, match=r"2 gradings failed.*ZeroDivisionError"):
        run(
            data,
            "--grade",
            "--reward",
            write_grader(tmp_path, "def grade(completion): return 1 / len(completion)"),
        )


def test_messages_name_this_commands_flags(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"q": "Why?"}])
    with pytest.raises(UserError, match="with --prompt-column"):
        run(path)
    with pytest.raises(UserError, match="--reward pattern: this is not a regular expression"):
        run(path, "--reward", "regex:(")
    assert "Why?" in run(path, "--prompt-column", "q")


def test_the_flags_that_say_how_to_read_a_file_take_effect(tmp_path):
    (tmp_path / "a.csv").write_bytes("a^b^answer\nSay^thé^1\n".encode("cp850"))
    flags = ("--prompt-template", "{a} {b}", "--encoding", "cp850", "--delimiter", "^")
    assert json.loads(run(str(tmp_path / "a.csv"), "--json", *flags))["prompt"] == "Say thé"
    with pytest.raises(UserError, match="Give only one"):
        run(str(tmp_path / "a.csv"), *flags, "--prompt-column", "a")


def test_importing_the_command_loads_nothing_heavy():
    heavy = {"torch", "datasets", "pyarrow", "openai"}
    script = f"import sys, rl.cli.problems; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60) == "set()\n"
