"""From users' files of pairs to the tokens that DPO trains on."""

import asyncio
import json

import pytest

from rl.core.errors import UserError
from rl.core.records import Origin
from rl.model.tokenizer import ChatTokenizer
from rl.orchestrator.batches.pairs import PairSource
from rl.orchestrator.config import OrchestratorConfig
from rl.orchestrator.environments.task import load_task
from tests.support.episodes import chat_tokenizer


def said(*texts, first="user"):
    roles = [first, "assistant" if first == "user" else "user"]
    return [{"role": roles[index % 2], "content": text} for index, text in enumerate(texts)]


def answer(text):
    return said(text, first="assistant")


@pytest.fixture
def read(tiny_model, tmp_path):
    """Each rollout of an epoch, as its advantage and its traces, with the trainable tokens in brackets."""
    usual = ChatTokenizer.load(tiny_model)

    def show(trace):
        text, inside = "", False
        for token, trainable in zip(trace.token_ids, trace.trainable, strict=True):
            text += "]["[trainable] * (trainable != inside) + usual.decode([token], False)
            inside = trainable
        return (text + "]").replace("<|start|>", "").replace("<|end|>", ".").replace("\n", " ")

    def read(rows, name="pairs.jsonl", *, as_offline=False, tokenizer=usual, seq_len=200, **args):
        file = tmp_path / name
        file.write_text(rows if isinstance(rows, str) else "".join(json.dumps(row) + "\n" for row in rows))
        table = {"environment": {"id": "qa", "args": {"dataset_name": str(file), "reward": [], **args}}}
        config = OrchestratorConfig(
            batch_size=1, seq_len=seq_len, **{"offline": {"data": str(file)}} if as_offline else table
        )
        source = PairSource(config, uses_rewards=True, seed=0)
        asyncio.run(source.fill(load_task(config.environment, holdout=None), tokenizer))
        asyncio.run(source.sample_batch(1, Origin()))
        return [(each.advantage, *map(show, each.rollout.traces)) for each in source.take().samples]

    return read


@pytest.mark.parametrize("as_offline", [False, True])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "good", "rejected": "bad"},
        {"Question": "q", "Chosen": "good", "Rejected": "bad", "info": {"source": "x"}},
        {"prompt": said("q"), "chosen": answer("good"), "rejected": answer("bad")},
        {"prompt": "q", "chosen": answer("good")[0], "rejected": answer("bad")[0]},
        {
            "prompt": "q",
            "chosen": said("q", "good"),
            "rejected": said("q", "bad"),
            "messages": said("q", "good"),
        },
        {"prompt": said("q"), "chosen": said("q", "good"), "rejected": said("q", "bad")},
        {"chosen": said("q", "good"), "rejected": said("q", "bad")},
        {"chosen": json.dumps(said("q", "good")), "rejected": json.dumps(said("q", "bad"))},
        {
            "conversations": [{"from": "human", "value": "q"}],
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": {"from": "gpt", "value": "bad"},
        },
    ],
    ids=range(9),
)
def test_the_usual_forms_of_a_pair_give_the_same_tokens(read, row, as_offline):
    pair = [(1, "user q. assistant [good.]"), (-1, "user q. assistant [bad.]")]
    assert read([row], as_offline=as_offline) == pair


def test_a_csv_file_keeps_its_text_and_gets_the_system_prompt(read):
    assert read("prompt,chosen,rejected\nq,007,7.0\n", "pairs.csv", system_prompt="s") == [
        (1, "system s. user q. assistant [007.]"),
        (-1, "system s. user q. assistant [7.0.]"),
    ]


def test_what_two_chats_share_is_their_prompt_and_the_later_turns_are_trained(read):
    row = {"chosen": said("a", "b", "c", "d", "e", "f"), "rejected": said("a", "b", "c", "x")}
    shared = "user a. assistant b. user c. assistant "
    assert read([row]) == [(1, f"{shared}[d.] user e. assistant [f.]"), (-1, f"{shared}[x.]")]


def test_an_answer_whose_earlier_turns_the_template_rewrites_stays_one_rollout(read):
    forgetful = (
        "{% for m in messages %}<|start|>{{ m.role }}\n"
        "{{ m.content if loop.last or m.role == 'user' else '-' }}"
        "<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )
    row = {"prompt": "a", "chosen": said("b", "c", "d", first="assistant"), "rejected": "x"}
    assert read([row], tokenizer=chat_tokenizer(forgetful)) == [
        (1, "user a. assistant [b.]", "user a. assistant -. user c. assistant [d.]"),
        (-1, "user a. assistant [x.]"),
    ]


def test_a_pair_is_left_out_whole_and_counted(read, caplog):
    sides = [("good", "bad"), ("same", "same"), ("good", ""), ("good", None), ("good", "long" * 20)]
    rows = [{"prompt": "q", "chosen": chosen, "rejected": rejected} for chosen, rejected in sides]
    assert [text for _, text in read(rows, seq_len=40)] == [
        "user q. assistant [good.]",
        "user q. assistant [bad.]",
    ]
    assert "2 with an empty answer, 1 whose two answers are the same, 1 longer than seq_len" in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "q", "answer": "a"}, "no chosen column.* give a --reward"),
        (
            {"chosen": "Human: q Assistant: a", "rejected": "Human: q Assistant: b"},
            "pairs.jsonl, data row 1: there is no prompt column",
        ),
        (
            {"chosen": said("q", "a"), "rejected": said("other", "b")},
            "differ before the assistant's first turn",
        ),
        ({"prompt": "q", "chosen": said("q", "a"), "rejected": answer("b")}, "the other only an answer"),
        (
            {"prompt": said("p"), "chosen": said("q", "a"), "rejected": said("q", "b")},
            "do not begin with the prompt",
        ),
        ({"prompt": said("q", "The"), "chosen": " sky", "rejected": " sea"}, "ends in the assistant's turn"),
    ],
)
def test_a_row_that_could_be_misread_is_refused(read, row, message):
    with pytest.raises(UserError, match=message):
        read([row])
