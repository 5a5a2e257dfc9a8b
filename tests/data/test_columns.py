import json

import pytest
from datasets import Dataset

from rl.core.errors import UserError
from rl.core.records import Problem
from rl.data.columns import Columns, check_problems, read_problem
from rl.data.mixing import rows_with_ids

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
REPLY = {"role": "assistant", "content": "So."}
SHARE_GPT = [
    {"from": "system", "value": "Be brief."},
    {"from": "human", "value": "Why?"},
    {"from": "gpt", "value": "So."},
]


@pytest.mark.parametrize("name", ["prompt", "Question", "PROBLEM", " prompt "])
def test_parts_are_found_in_any_letter_case(name):
    row = {name: "Why?", "Ground Truth": "007", "Task": "easy", "INFO": '{"a": 1}'}
    assert read_problem("1", row) == Problem("1", "Why?", "007", "easy", {"a": 1})


@pytest.mark.parametrize("cell", [CHAT, json.dumps(CHAT), [{**message, "name": None} for message in CHAT]])
def test_chat_prompts_read_the_same_from_every_format(cell):
    assert read_problem("1", {"prompt": cell}).prompt == CHAT


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [*CHAT, REPLY]},
        {"messages": json.dumps([*CHAT, REPLY]), "answer": ""},
        {"conversations": SHARE_GPT},
        {"Conversations": json.dumps(SHARE_GPT)},
    ],
)
def test_a_chats_last_assistant_turn_is_its_answer(row):
    check_problems(Dataset.from_list([row]), "rows", answer_for="exact")
    problem = read_problem("1", row)
    assert (problem.prompt, problem.answer, problem.info) == (CHAT, "So.", {})


def test_text_that_only_resembles_a_chat_stays_text():
    edges = '[{"from": "a", "value": "b"}]'
    assert read_problem("1", {"prompt": edges, "conversations": SHARE_GPT}).prompt == edges


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": "a.png"}},
        {"type": "input_image"},
        {"type": "image", "text": ""},
        {"image": "a.png"},
    ],
)
def test_an_image_part_is_refused_as_unsupported(part):
    message = {"role": "user", "content": [{"type": "text", "text": "What is it?"}, part]}
    with pytest.raises(UserError, match=r"message 1 .* images are not supported"):
        read_problem("1", {"prompt": [message]})


def test_verl_rows_are_understood():
    row = {"prompt": CHAT, "reward_model": {"ground_truth": "4"}, "extra_info": {"index": 0}}
    assert read_problem("1", row) == Problem("1", CHAT, "4", info={"index": 0})


def test_a_row_reads_the_same_after_a_buffer_has_added_its_history():
    row = {"q": "Why?", "level": 3, "metadata": "mine"}
    history = {"metadata": "{}", "rollouts": "[]", "attempts": 1, "reward_mean": 0.5, "reward_recent": [0.5]}
    saved = {**row, "user_metadata": "mine", "problem_id": "1", **history}
    expected = Problem("1", "Why?", info={"level": 3, "metadata": "mine"})
    (pair,) = rows_with_ids(Dataset.from_list([saved]))
    assert read_problem("1", row, Columns("q")) == read_problem(*pair, Columns("q")) == expected
    check_problems(Dataset.from_list([saved]), "saved", Columns("q", "metadata"), answer_for="exact")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"text": ["a"]}, "no prompt column. The columns are 'text'"),
        ({"prompt": ["a"]}, "no answer column"),
        ({"Prompt": ["a"], "PROMPT": ["b"]}, "could both be"),
        ({"prompt": ["a", " \n"], "answer": ["1", "2"]}, "data row 2: the prompt is empty"),
        ({"prompt": ["a", "b", None], "answer": [1, 2, 3]}, "data row 3: the prompt is empty"),
        ({"prompt": ["a", "b"], "answer": ["1", ""]}, "data row 2: the answer is empty"),
        ({"prompt": ["a", "b"], "answer": [0.0, float("nan")]}, "data row 2: the answer is empty"),
        ({"prompt": [5], "answer": ["1"]}, "data row 1: the prompt is 5"),
        ({"prompt": ['[{"role": "user"}]'], "answer": ["1"]}, "data row 1: the content of message 1"),
        (
            {"messages": [CHAT, [*CHAT, REPLY, REPLY]], "answer": [1, 2]},
            "row 2: .*two messages of the assistant",
        ),
        ({"messages": [[*CHAT, REPLY], CHAT]}, "row 2: the answer is empty"),
        ({"messages": [[REPLY]]}, "row 1: the prompt is empty"),
        ({"conversations": [[{"from": "bob", "value": "Hi"}]]}, "row 1: message 1 .* is from 'bob'"),
        ({"instruction": ["a"], "input": ["b"]}, r"prompt-template \$'{instruction}\\n\\n{input}'"),
    ],
)
def test_a_dataset_that_cannot_be_trained_on_is_refused_at_once(columns, message):
    with pytest.raises(UserError, match=rf"a\.csv.*{message}"):
        check_problems(Dataset.from_dict(columns), "a.csv", answer_for="the reward exact")


def test_only_the_rows_that_a_filter_kept_are_checked():
    dataset = Dataset.from_dict({"prompt": ["", "a", "", "b"]}).select([3, 1, 2])
    with pytest.raises(UserError, match="data row 3"):
        check_problems(dataset, "rows")


def test_a_misspelled_column_gets_the_nearest():
    with pytest.raises(UserError, match=r"no column 'qeury'\. Did you mean query"):
        read_problem("1", {"query": "a"}, Columns("qeury"))
