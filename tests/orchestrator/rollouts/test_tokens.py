"""End tokens, added tokens and stop strings: what is sampled, graded and trained."""

import asyncio
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import rl
from rl.core.records import Origin
from rl.model.tokenizer import ChatTokenizer
from rl.orchestrator.batches.offline import OfflineSource
from rl.orchestrator.clients.connection import Stop, completion_request
from rl.orchestrator.config import OrchestratorConfig
from rl.orchestrator.environments.task import load_task
from tests.support.episodes import Chat, ScriptedModel, chat_tokenizer, play, scripted, trained_text
from tests.support.models import build_tokenizer
from tests.support.tables import table_cache, write_grader  # noqa: F401
from tests.support.tasks import qa_table
from tests.support.templates import OPENS_THINK, family_tokenizer

CHAT = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate("abab")]


def sft_traces(tokenizer, environment, **keys):
    config = OrchestratorConfig.model_validate({"batch_size": 1, "environment": environment, **keys})
    source = OfflineSource(config, uses_rewards=False, seed=0)
    asyncio.run(source.fill(load_task(config.environment, holdout=None), tokenizer))
    asyncio.run(source.sample_batch(1, Origin()))
    return [entry.rollout.traces[0] for entry in source.take().entries]


@pytest.fixture
def sft(tmp_path):
    """The one trace of a row, and its trained text."""

    def sft(tokenizer, row):
        (trace,) = sft_traces(tokenizer, qa_table(tmp_path / "rows.jsonl", [row]))
        return trace, trained_text(ScriptedModel(tokenizer, None), trace)

    return sft


def test_a_closing_token_that_only_the_template_knows_ends_a_turn_once(sft):
    raw = build_tokenizer()
    raw.add_special_tokens({"eos_token": "<|endoftext|>"})
    tokenizer = ChatTokenizer(raw, frozenset({raw.eos_token_id}), 512)
    (closing,) = tokenizer.encode("<|end|>")
    assert tokenizer.end_token_ids == {closing, raw.eos_token_id}
    trace, trained = sft(tokenizer, {"messages": CHAT})
    assert trained == "b<|end|>b<|end|>"
    assert list(trace.token_ids) == raw.apply_chat_template(CHAT, return_dict=False)[:-1]

    model = ScriptedModel(tokenizer, lambda prompt, seed: "42")
    assert play(Chat(), model)[0].completion == "42"
    body = completion_request([1], seed=0, temperature=1, max_tokens=1, stop=model.stop)
    assert model.stop == Stop((), (closing,)) and body["stop_token_ids"] == [closing]


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("gptoss", "<|return|> <|call|>"),
        ("glm4moe", "<|user|> <|observation|>"),
        ("gemma4", "<turn|> <|tool_response>"),
        ("olmo3_instruct", "<|im_end|>"),
        ("phi3", "<|end|>"),
        ("inkling", "<|content_model_end_sampling|>"),
    ],
)
def test_a_token_ends_the_turn_only_if_it_does_so_in_the_template(name, ends):
    tokenizer = family_tokenizer(name)
    assert {tokenizer.decode([token], False) for token in tokenizer.end_token_ids} == {"</s>", *ends.split()}


def test_a_grader_sees_special_tokens_other_than_the_end(tmp_path):
    raw = build_tokenizer()
    raw.add_special_tokens({"additional_special_tokens": ["<answer>", "</answer>"]})
    model = ScriptedModel(
        ChatTokenizer(raw, frozenset({raw.eos_token_id}), 512), lambda *_: "<answer>4</answer> 5"
    )
    args = qa_table(tmp_path / "rows.jsonl", [{"prompt": "a", "answer": "4"}])["args"]
    environment = rl.load_environment("qa", **args, reward="number")
    (rollout,) = play(environment, model, problem=rl.Problem("p", "a", "4"))
    assert (rollout.completion, rollout.reward) == ("<answer>4</answer> 5", 1)


@pytest.mark.parametrize("header", ["assistant\n", "assistant: "])
def test_sft_with_sentencepiece_has_the_ids_of_the_template(sft, header):
    pieces = ["<s>", "</s>", "\u2581", "\n", ":", *"abeinrstu", "\u2581b"]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [("\u2581", "b")]))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    template = (
        "{% for m in messages %}<s>{{ HEADER if m.role == 'assistant' else 'user\\n' }}{{ m.content }}</s>"
        "{% endfor %}{{ '<s>' + HEADER if add_generation_prompt }}"
    ).replace("HEADER", repr(header))
    raw = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    trace, _ = sft(ChatTokenizer(raw, frozenset({1}), 512), {"messages": CHAT})
    assert list(trace.token_ids) == raw.apply_chat_template(CHAT, return_dict=False)
    trained = [
        pieces[token] for token, trains in zip(trace.token_ids, trace.trainable, strict=True) if trains
    ]
    assert trained == ["b" if header.endswith("\n") else "\u2581b", "</s>"] * 2


@pytest.mark.parametrize(
    ("answer", "trained"),
    [
        ({"content": "42"}, "</think>\n\n42"),
        ({"content": "42", "reasoning_content": "Hm."}, "Hm.\n</think>\n\n42"),
        ({"content": "<think>\nHm.</think> 42"}, "Hm.</think> 42"),
        ({"content": "Hm.</think> 42"}, "Hm.</think> 42"),
    ],
)
def test_sft_closes_the_thought_that_the_prompt_opens(sft, answer, trained):
    row = {"messages": [CHAT[0], {"role": "assistant", **answer}]}
    assert sft(chat_tokenizer(OPENS_THINK), row)[1] == f"{trained}<|end|>"


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "qwen3", "qwen3_5_nothink"])
def test_sft_trains_a_thought_in_the_content_once(sft, name):
    tokenizer = family_tokenizer(name)
    trace, trained = sft(tokenizer, {"prompt": "a", "answer": "<think>\nHm.\n</think>\n\n42"})
    assert "Hm.\n</think>\n\n42" in trained
    assert tokenizer.decode(trace.token_ids, False).count("<think>") == 1


def function(name, **keys):
    return {"type": "function", "function": {"name": name, **keys}}


def test_sft_lists_a_rows_tools_and_trains_a_last_call_without_parquets_padding(tmp_path):
    def row(name, key):
        tool = function(name, parameters={"type": "object", "properties": {key: {"type": "integer"}}})
        call = {"role": "assistant", "content": "", "tool_calls": [function(name, arguments={key: 1})]}
        return {"messages": [CHAT[0], call], "tools": [tool]}

    rows, tokenizer = [row("f", "x"), row("g", "y")], family_tokenizer("qwen2_5")
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    environment = {"id": "qa", "args": {"dataset_name": str(tmp_path / "rows.parquet")}}
    texts = {
        tokenizer.decode(each.token_ids, False) for each in sft_traces(tokenizer, environment, batch_size=2)
    }
    template = tokenizer.chat.template
    assert texts == {
        template.render(each["messages"], each["tools"], add_generation_prompt=False).rstrip()
        for each in rows
    }


def test_a_logged_rollout_is_trained_as_it_was_sampled(tmp_path):
    said = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>42"
    environment = qa_table(tmp_path / "rows.jsonl", [{"id": "p", "prompt": "a", "answer": "42"}])
    log = tmp_path / "step_1.jsonl"
    log.write_text(json.dumps({"problem_id": "p", "prompt": "a", "completion": said, "reward": 1}))
    tokenizer = family_tokenizer("gptoss")
    (trace,) = sft_traces(tokenizer, environment, offline={"data": str(log)})
    assert trained_text(ScriptedModel(tokenizer, None), trace) == f"{said}<|return|>"


def test_a_function_gets_the_parts_of_a_turn_unless_a_column_has_their_name(tmp_path):
    source = """
        def grade(completion, reasoning, content, truncated, step):
            return float([completion, reasoning, content, truncated, step] in (
                ["Hm.</think> 42", "Hm.", "42", False, "mine"], ["Hm.", "Hm.", "", True, "mine"]
            ))
    """
    row = {"prompt": "a", "answer": "42", "step": "mine"}
    args = qa_table(tmp_path / "rows.jsonl", [row])["args"]
    environment = rl.load_environment("qa", **args, reward=[write_grader(tmp_path, source), "similarity"])
    model, problem = scripted("Hm.</think> 42", template=OPENS_THINK), environment.problem("p", row)
    try:
        assert [play(environment, model, problem=problem, max_tokens=n)[0].reward for n in (3, 99)] == [1, 2]
    finally:
        environment.close()
