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
    assert run(data, "--grade", "--reward", "number").splitlines()[1:4] == [
        "  reference mean 1.000, 2 scored 1",
        "  empty     mean 0.000, 2 scored 0",
        "  wrong     mean 0.000, 2 scored 0",
    ]


def test_a_reward_that_likes_everything_is_pointed_out(data):
    assert "In 2, the reference did not beat" in run(data, "--grade", "--reward", "regex:.*")


def graded(*args):
    return [json.loads(line) for line in run(*args, "--grade", "--json").splitlines()]


@pytest.mark.parametrize(
    ("reward", "answers"),
    [
        ("number", ["Twice 9 is 18.\n#### 18", "-2.50", 0, "1,200", [2, 8], 0.1 + 0.2]),
        ("math", [r"\frac{3}{4}", "x^2 + 1", "(4, -9)", "B", r"\text{east}", "$2.5e-6$", r"\pi"]),
    ],
)
def test_a_sound_reward_takes_every_form_and_no_near_miss(tmp_path, reward, answers):
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Well?", "answer": answer} for answer in answers])
    lines = graded(data, "--reward", reward)
    assert [line["doubts"] for line in lines] == [{}] * len(answers)
    assert all(list(line["forms"].values()) == [1] * 6 for line in lines)
    assert {reward for line in lines for reward in line["near_misses"].values()} == {0}


@pytest.mark.parametrize(
    ("test", "doubts"),
    [
        ("answer in completion", {"too_lax": ["longer", "negated", "plus", "hedged"]}),
        (
            "'{%s}' % answer in completion",
            {"too_strict": ["tagged", "hashes", "labelled", "sentence", "bare"]},
        ),
    ],
)
def test_a_reward_that_is_too_lax_or_too_strict_is_pointed_out(tmp_path, test, doubts):
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Well?", "answer": "41"}])
    reward = write_grader(tmp_path, f"def grade(completion, answer): return {test}")
    assert graded(data, "--reward", reward)[0]["doubts"] == doubts
    assert next(iter(doubts)).replace("_", " ") in run(data, "--grade", "--reward", reward)


@pytest.mark.parametrize("reward", ["exact", "number", "math"])
def test_a_reference_that_no_plausible_reply_matches_is_pointed_out(tmp_path, reward):
    row = {
        "question": "Legs of an ant?",
        "solution": ["It has six, while a dog has $4$."],
        "final_answer": ["6"],
    }
    data = write_jsonl(tmp_path / "a.jsonl", [row])
    assert "In 1, the reference looks like a worked solution" in run(data, "--grade", "--reward", reward)
    assert "worked solution" not in run(
        data, "--grade", "--reward", reward, "--answer-column", "final_answer"
    )


def test_exact_cannot_match_a_reference_whose_answer_is_marked(data):
    assert [list(line["doubts"]) for line in graded(data)] == [["unmatchable"], ["too_strict"]]


def test_a_reward_on_token_ids_gets_real_ones_or_a_notice(data, tmp_path, tiny_model, caplog):
    reward = write_grader(
        tmp_path, "def grade(completion_ids, **kwargs): return [len(ids) for ids in completion_ids]"
    )
    lengths = graded(data, "--reward", reward, "--model-name", str(tiny_model))[1]["rewards"]
    assert (lengths["reference"], lengths["empty"], caplog.text) == (4, 1, "")
    graded(data, "--reward", reward)
    assert caplog.text.count("needs --model-name") == 1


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
