"""From users' files to the tokens that SFT and ILQL train on."""

import asyncio
import json
from pathlib import Path

import pytest

from rl.core.errors import UserError
from rl.core.records import Origin
from rl.data.problems import Catalog
from rl.model.tokenizer import ChatTokenizer
from rl.orchestrator.batches.offline import OfflineSource
from rl.orchestrator.config import OrchestratorConfig
from rl.orchestrator.environments.task import load_task
from rl.orchestrator.rewards.answers import exact
from tests.support.episodes import chat_tokenizer
from tests.support.models import CHAT_TEMPLATE
from tests.support.runs import LETTERS
from tests.support.tasks import qa_table

LIST_GAME = str(Path(__file__).parents[3] / "examples" / "list_game.py")


@pytest.fixture
def read(tiny_model, tmp_path):
    """Each example's text, with its trainable tokens in brackets."""
    usual = ChatTokenizer.load(tiny_model)

    def show(trace, tokenizer):
        text, inside = "", False
        for token, trainable in zip(trace.token_ids, trace.trainable, strict=True):
            text += "]["[trainable] * (trainable != inside) + tokenizer.decode([token], False)
            inside = trainable
        return text + "]"

    def read(
        rows=None, *, name="samples.jsonl", uses_rewards=False, min_reward=None, tokenizer=usual, **keys
    ):
        if rows is not None:
            lines = rows if isinstance(rows, str) else "".join(json.dumps(row) + "\n" for row in rows)
            (tmp_path / name).write_text(lines)
            keys["offline"] = {"data": str(tmp_path / name), "min_reward": min_reward}
        config = OrchestratorConfig.model_validate({"batch_size": 6, **keys})
        source = OfflineSource(config, uses_rewards=uses_rewards, seed=0)
        asyncio.run(source.fill(load_task(config.environment, holdout=None), tokenizer))
        asyncio.run(source.sample_batch(1, Origin()))
        return sorted({show(entry.rollout.traces[0], tokenizer) for entry in source.take().entries})

    return read


def chat(prompt, answer):
    return f"<|start|>user\n{prompt}<|end|>\n<|start|>assistant\n[{answer}]"


def test_an_environments_answer_follows_its_instruction_and_ends_the_turn(read, tmp_path):
    (tmp_path / "words.jsonl").write_text('{"prompt": "a b"}')
    environment = {"id": "reverse-text", "args": {"dataset_name": str(tmp_path / "words.jsonl")}}
    assert read(environment=environment) == [chat("Write these words in reverse order: a b", "b a<|end|>")]


def test_a_tables_prompt_is_used_as_written_and_a_cut_off_answer_gets_no_end(read):
    rows = "Prompt,Completion,finish_reason\nx,007,stop\ny,go on,length\n"
    assert read(rows, name="samples.csv") == [chat("x", "007<|end|>"), chat("y", "go on")]


def test_what_cannot_be_trained_is_left_out_and_counted(read, caplog):
    rows = [
        {"prompt": "kept", "completion": "a", "reward": 1},
        {"prompt": "poor", "completion": "a", "reward": 0},
        {"prompt": "unscored", "completion": "a", "reward": None},
        {"prompt": "long", "completion": "a" * 30, "reward": 1},
        {"problem_id": "held0", "prompt": "held 0", "completion": "a", "reward": 1},
    ]
    assert read(rows, min_reward=0.5, seq_len=40, environment={"id": LETTERS}) == [chat("kept", "a<|end|>")]
    assert "1 below min_reward, 1 without a reward, 1 longer than seq_len, 1 held out" in caplog.text


def turns(*texts, **weights):
    """A chat that the user opens. A keyword gives the weight of the turn with that text."""
    return [
        {"role": ("user", "assistant")[index % 2], "content": text, "weight": weights.get(text)}
        for index, text in enumerate(texts)
    ]


@pytest.fixture(params=["environment", "samples", "completions"])
def read_chats(request, read, tmp_path):
    """The three ways in which a whole chat can be given."""

    def read_chats(*chats, **keys):
        if request.param == "completions":
            return read([{"prompt": each[:1], "completion": each[1:]} for each in chats], **keys)
        rows = [{"messages": each} for each in chats]
        if request.param == "samples":
            return read(rows, **keys)
        return read(environment=qa_table(tmp_path / "chats.jsonl", rows), **keys)

    return read_chats


def test_every_answer_of_a_chat_is_trained(read_chats):
    assert read_chats(turns(*"abcd")) == [f"{chat('a', 'b<|end|>')}\n{chat('c', 'd<|end|>')}"]


def test_a_message_of_weight_0_is_context_only(read_chats, caplog):
    context = "<|start|>user\na<|end|>\n<|start|>assistant\nb<|end|>\n"
    chats = [turns(*"abcd", b=0, d=1), turns(*"efgh", h=0), turns(*"ij", j=0)]
    assert read_chats(*chats) == [context + chat("c", "d<|end|>"), chat("e", "f<|end|>")]
    assert "1 whose answers all have weight 0" in caplog.text
    with pytest.raises(UserError, match=r"weight is 0\.5"):
        read_chats(turns(*"ab", b=0.5))


def test_each_answer_is_an_example_where_the_template_rewrites_earlier_ones(read_chats):
    template = CHAT_TEMPLATE.replace("message.content", "message.content.split('/')[-1]")
    assert read_chats(turns("a", "x/b", "c", "y/d"), tokenizer=chat_tokenizer(template)) == [
        chat("a", "x/b<|end|>"),
        "<|start|>user\na<|end|>\n<|start|>assistant\nb<|end|>\n" + chat("c", "y/d<|end|>"),
    ]


def test_a_plain_template_gets_calls_as_text_and_says_that_it_loses_reasoning(read_chats, caplog):
    calls, reasons = turns(*"ab"), turns(*"ef")
    calls[1]["tool_calls"] = [{"type": "function", "function": {"name": "f", "arguments": {}}}]
    reasons[1]["reasoning_content"] = "Hm."
    written = 'b<tool_call>{"name": "f", "arguments": {}}</tool_call><|end|>'
    assert read_chats(calls, reasons) == [chat("a", written), chat("e", "f<|end|>")]
    assert "reasoning_content is not trained" in caplog.text


def test_the_answers_in_a_prompt_are_not_trained_beside_an_answer_column(read, tmp_path):
    environment = qa_table(tmp_path / "a.jsonl", [{"prompt": turns(*"abc"), "answer": "d"}])
    assert [text.count("[") for text in read(environment=environment)] == [1]


@pytest.mark.parametrize("answer", [{"city": "Köln", "n": [1, None]}, [{"role": "cook"}], [1, 2]])
def test_an_object_is_trained_as_the_json_text_that_exact_rewards(read, tmp_path, answer):
    text = json.dumps(answer, ensure_ascii=False)
    environment = qa_table(tmp_path / "a.jsonl", [{"prompt": "a", "answer": answer}])
    (shown,) = read(environment=environment)
    assert read([{"prompt": "a", "completion": answer}]) == [shown]
    # The helper decodes each byte of a letter alone.
    assert shown.replace("\ufffd\ufffd", "ö") == chat("a", f"{text}<|end|>")
    assert exact(text, answer) == 1


def test_the_first_of_several_accepted_answers_is_trained(read, tmp_path, caplog):
    environment = qa_table(tmp_path / "a.jsonl", [{"prompt": "a", "answer": ["6", "six"]}])
    assert read(environment=environment) == [chat("a", "6<|end|>")]
    assert "the first of each is trained" in caplog.text


def test_a_raw_prompt_is_trained_without_the_template(read, tmp_path):
    environment = qa_table(tmp_path / "a.jsonl", [{"prompt": "Q: a\nA:", "answer": "b"}])
    environment["args"]["raw_prompt"] = True
    assert read(environment=environment) == ["Q: a\nA:[b<|end|>]"]
    assert read([{"prompt": "c:", "completion": "d"}], environment=environment) == ["c:[d<|end|>]"]


def test_a_table_of_samples_gets_its_notices_with_cures_that_serve_it(read, caplog):
    read([{"prompt": "[INST] a", "input": "b", "image": "a.png", "completion": "c"}])
    read("prompt,completion,n;m\na,b,1;2\n", name="a.csv")
    unseen, templated, image, delimiter = caplog.messages
    assert "does not see 'input'" in unseen and unseen.endswith("write it into the prompts.")
    assert "raw-prompt" in templated and "'image' seems to hold images" in image
    assert delimiter.endswith("make 'sep=;' its first line.")


def test_only_the_models_turns_of_a_logged_episode_are_trained(read):
    environment = {"id": LIST_GAME}
    problem = Catalog(load_task(OrchestratorConfig(environment=environment).environment, holdout=None).train)
    first = problem.problem(0)
    row = {
        "problem_id": first.id,
        "prompt": first.prompt,
        "completion": "a\n[user] b\n[assistant] c",
        "reward": 1,
    }
    (text,) = read([row], name="step_1.jsonl", environment=environment)
    assert text.endswith(f"assistant\n[a<|end|>]\n{chat('b', 'c<|end|>')}")


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        ([{"prompt": "a", "reward": 1}], "row 1: there is no completion column"),
        ([{"prompt": "a", "completion": "b"}], "row 1: there is no reward column"),
        ([{"prompt": "a", "completion": "b", "reward": "good"}], "not a number"),
        ([{"prompt": "a", "completion": ["b"], "reward": 1}], "neither text nor messages"),
        ([{"prompt": "a", "completion": turns(*"ab"), "reward": 1}], "begin with the assistant's"),
        ([{"prompt": turns(*"ab"), "completion": "c", "reward": 1}], "the completion is another"),
        ([{"prompt": "a", "completion": "b", "reward": 1}] * 2, "nothing to prefer"),
        ([{"prompt": "a", "completion": "b", "reward": None}], "no example to train on"),
    ],
)
def test_samples_that_ilql_cannot_use_are_refused_with_the_reason(read, rows, reason):
    with pytest.raises(UserError, match=reason):
        read(rows, uses_rewards=True)
