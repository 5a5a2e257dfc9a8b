import pytest
from datasets import Dataset
from pydantic import ValidationError

from rl.core.errors import UserError
from rl.core.records import Problem
from rl.data.columns import Columns, check_problems, read_problem
from rl.orchestrator.environments.config import QAArgs


def prompt_of(template, **row):
    return read_problem("1", row, Columns(template=template)).prompt


def test_a_template_joins_columns_and_leaves_the_others_as_info():
    row = {"Instruction": "Double it.", "input": 4, "output": "8", "level": 1}
    columns = Columns(answer="output", template="{instruction}\n\n{input}")
    assert read_problem("1", row, columns) == Problem("1", "Double it.\n\n4", "8", info={"level": 1})


def test_doubled_braces_are_text_and_a_cell_is_never_a_template():
    assert prompt_of("{q} in \\boxed{{}}{hint}", q="{hint} {0}", hint=None) == "{hint} {0} in \\boxed{}"


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        (["oak", 7], "A. oak\nB. 7"),
        ({"A": "oak", "B": "elm", "C": None}, "A. oak\nB. elm"),
        ({"text": ["oak", "elm"], "label": ["1", "2"]}, "1. oak\n2. elm"),
        ({"tree": "Föhre"}, '{"tree": "Föhre"}'),
    ],
)
def test_choices_become_lettered_lines(cell, text):
    assert prompt_of("Which?\n{choices}", choices=cell) == f"Which?\n{text}"


def test_letters_go_on_after_z():
    assert prompt_of("{choices}", choices=list(range(28))).endswith("Z. 25\nAA. 26\nAB. 27")


@pytest.mark.parametrize(
    ("base", "answer", "letter"), [(0, 0, "A"), (0, "1", "B"), (1, 1.0, "A"), (1, 2, "B")]
)
def test_a_position_becomes_its_letter(base, answer, letter):
    columns = Columns(template="{choices}", answer_index_base=base)
    assert read_problem("1", {"choices": ["oak", "elm"], "answer": answer}, columns).answer == letter


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"q": ["a"]}, r"has \{choices\}\. There is no column 'choices'"),
        ({"choices": [["a"], []], "answer": [0, 0]}, "row 2: the answer is 0"),
        ({"choices": [["a"], ["a"]], "answer": [0, 1]}, "row 2: the answer is 1.* from 0 to 0"),
        ({"choices": ["a"], "answer": [0]}, "row 1: answer_index_base needs one list"),
        ({"choices": [[b"a"]], "answer": [0]}, "row 1: .*images are not supported"),
        ({"choices": [[{"role": "user", "content": "a"}]], "answer": [0]}, "row 1: .* chat messages"),
    ],
)
def test_every_row_is_checked_against_the_template(table, message):
    with pytest.raises(UserError, match=message):
        check_problems(Dataset.from_dict(table), "rows", Columns(template="{choices}", answer_index_base=0))


def test_a_row_that_fills_no_field_is_an_empty_prompt():
    with pytest.raises(UserError, match="the prompt is empty"):
        prompt_of("Answer this: {a} {b}", a=" ", b=None)


def test_choices_without_their_question_are_an_empty_prompt():
    with pytest.raises(UserError, match="nothing in 'question'"):
        prompt_of("{question}\n{choices}", question=None, choices=["oak", "elm"])


@pytest.mark.parametrize(
    "template",
    ["{q.__class__}", "{q[0]}", "{q!r}", "{q:>999999999}", "{q:{q}}", "{q} \\boxed{}", "{q", "q}", "Hi", ""],
)
def test_a_template_can_only_name_columns(template):
    with pytest.raises(ValidationError, match=r"brace|names no column"):
        QAArgs(dataset_name="a.csv", prompt_template=template)
