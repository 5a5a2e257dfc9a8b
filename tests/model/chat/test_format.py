import json
import random
import re

import pytest

from rl.core.errors import UserError
from rl.model.chat import reader
from rl.model.chat.targets import rendered_target
from rl.model.chat.turns import ToolCall, Turn
from rl.orchestrator.rewards.answers import after_thinking
from tests.support.episodes import chat_tokenizer
from tests.support.models import CHAT_TEMPLATE
from tests.support.templates import OPENS_THINK, family_tokenizer

USER = {"role": "user", "content": "hi"}
PROPERTIES = {
    "text": {"type": "string"},
    "digits": {"type": "string"},
    "number": {"type": "number"},
    "flag": {"type": "boolean"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "items": {"type": "array", "items": {"type": "integer"}},
    "place": {"$ref": "#/$defs/Place"},
    "from": {"type": "string"},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "$defs": {"Place": {"type": "object"}}}
TOOLS = [
    {"type": "function", "function": {"name": "do-it", "description": "Does.", "parameters": PARAMETERS}}
]
ARGUMENTS = {
    "text": "  def f(a=1):\n\treturn {\"é\": [a, '\\d']}  # <b> 😀\n",
    "digits": "007",
    "number": -1.5e-07,
    "flag": False,
    "maybe": None,
    "items": [1, 2],
    "place": {"city": "Köln", "deep": {"ok": True}},
    "from": "true",
}
FAMILIES = [
    *("qwen3", "qwen3_6", "glm4_7", "gptoss", "gemma4_v5", "olmo3_instruct", "olmo3_think", "lfm2"),
    *("llama3_2", "mistral_large_4", "deepseekv4_1_flash", "muse_spark", "inkling", "smollm2"),
]


def calling(arguments, count=1, **keys):
    function = {"name": "do-it", "arguments": arguments}
    calls = [{"id": f"abcdefgh{index}", "type": "function", "function": function} for index in range(count)]
    return {"role": "assistant", "content": None, "tool_calls": calls, **keys}


def sampled(chat, message):
    target = rendered_target(chat, [USER], {**message, "content": message["content"] or ""}, TOOLS)
    return target.prompt, target.token_ids


def read(chat, text, tools=TOOLS, **keys):
    return chat.read(chat.render([USER], tools), chat.encode(text), tools, **keys)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_kind_of_argument_survives_writing_and_reading(name):
    chat = family_tokenizer(name).chat
    count = 1 if name in ("gptoss", "llama3_2") else 2
    turn = chat.read(*sampled(chat, calling(json.dumps(ARGUMENTS), count)), TOOLS)
    assert (turn.tool_calls, turn.content) == ((ToolCall("do-it", ARGUMENTS),) * count, "")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_stream_adds_up_to_the_turn_however_it_is_cut(name):
    chat, rng = family_tokenizer(name).chat, random.Random(0)
    answer = {"role": "assistant", "content": "It is\n\n<b>42</b>.", "reasoning": "Hm.\n\nSo."}
    for message in (answer, calling({"digits": "1"}, reasoning="Hm.\n\nSo.")):
        prompt, ids = sampled(chat, message)
        turn = chat.read(prompt, ids, TOOLS)
        assert turn.content == (message["content"] or "") and turn.reasoning in (None, message["reasoning"])
        for most in (1, 5):
            stream, deltas, rest = chat.stream(prompt, TOOLS), [], turn.text
            while rest:
                size = rng.randint(1, most)
                deltas.append(stream.feed(rest[:size]))
                rest = rest[size:]
            assert stream.finish(turn).content == "", "the content was held back"
            assert "".join(delta.content for delta in deltas) == turn.content
            assert "".join(delta.reasoning for delta in deltas) == (turn.reasoning or "")


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_the_messages_of_one_turn_do_not_run_together(size):
    chat = family_tokenizer("gptoss").chat
    text = "<|channel|>commentary<|message|>Not 5<|end|><|start|>assistant<|channel|>final<|message|>3"
    stream = chat.stream("")
    streamed = [stream.feed(text[start : start + size]).content for start in range(0, len(text), size)]
    assert read(chat, text, ()).content == "".join(streamed) == "Not 5\n3"


def test_think_tags_are_read_as_the_rewards_have_always_read_them():
    chat, rng = chat_tokenizer().chat, random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices(["<think>", "</think>", "a", "b", "\n"], k=rng.randint(0, 6)))
        expected = after_thinking(text).strip()
        assert read(chat, text, ()).content.strip() == Turn.from_text(text).content.strip() == expected, text


def test_without_tools_a_call_is_content():
    text = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
    turn = read(family_tokenizer("qwen3").chat, text, ())
    assert (turn.content, turn.tool_calls) == (text, ())


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4", "gptoss", "llama3_1"])
def test_the_text_form_is_understood_from_every_model_and_its_result_is_shown(name):
    chat = family_tokenizer(name).chat
    turn = read(chat, '<tool_call>{"name": "do-it", "arguments": {"flag": true}}</tool_call>')
    assert turn.tool_calls == (ToolCall("do-it", {"flag": True}),)
    assert "Done!" in chat.render([USER, chat.message(turn), {"role": "tool", "content": "Done!"}], TOOLS)


def test_a_call_that_was_cut_off_between_two_arguments_does_not_run():
    chat = family_tokenizer("glm4moe").chat
    text = "<tool_call>do-it<arg_key>digits</arg_key><arg_value>1</arg_value>"
    assert read(chat, text).tool_calls[0].error
    assert read(chat, f"{text}</tool_call>", stop=["</tool_call>"]).tool_calls[0].arguments == {"digits": "1"}


def test_a_call_in_an_open_thought_runs_only_if_it_ends_the_turn():
    chat = chat_tokenizer(OPENS_THINK).chat
    call = '<tool_call>{"name": "do-it", "arguments": {}}</tool_call>'
    turn = read(chat, f"Hm. {call}<|end|>")
    assert (turn.reasoning, turn.tool_calls) == ("Hm.", (ToolCall("do-it", {}),))
    assert read(chat, f"Hm. {call}").tool_calls == read(chat, f"{call} or not.<|end|>").tool_calls == ()


@pytest.mark.parametrize(
    "header", [" to=functions.do-it<|channel|>commentary", "<|channel|>commentary to=functions.do-it "]
)
def test_harmony_names_its_tool_before_or_after_the_channel(header):
    preamble = "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
    turn = read(
        family_tokenizer("gptoss").chat, f"{preamble}{header}<|constrain|>json<|message|>{{}}<|call|>"
    )
    assert (turn.content, turn.tool_calls) == ("One moment.", (ToolCall("do-it", {}),))


@pytest.mark.parametrize("name", FAMILIES)
def test_an_agents_history_shows_every_call_and_result(name):
    results = [{"role": "tool", "tool_call_id": f"abcdefgh{n}", "content": f"Result {n}"} for n in (1, 0)]
    message = calling('{"digits": "271828"}', 2, reasoning_content="Hm.") | {"content": "Well."}
    text = family_tokenizer(name).chat.render([USER, message, *results], TOOLS)
    assert (text.count("271828"), text.count("Result 0"), text.count("Result 1")) == (2, 1, 1)


@pytest.mark.parametrize("name", ["gptoss", "gemma4"])
def test_a_result_without_a_call_is_not_lost(name):
    messages = [USER, {"role": "assistant", "content": "ls"}, {"role": "tool", "content": "a.txt"}]
    assert "a.txt" in family_tokenizer(name).chat.render(messages)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_tool_needs_only_a_name(name):
    assert "bare" in family_tokenizer(name).chat.render(
        [USER], [{"type": "function", "function": {"name": "bare"}}]
    )


@pytest.mark.parametrize("calls", ["f()", [7], [{"function": {"arguments": {}}}]])
def test_calls_of_another_shape_are_refused(calls):
    with pytest.raises(UserError, match="tool_calls must be a list"):
        family_tokenizer("qwen3").chat.render([USER, {"role": "assistant", "tool_calls": calls}])


def test_a_template_that_writes_calls_in_an_unknown_way_gets_the_text_form():
    listing = "{% for tool in tools or [] %}OWN {{ tool.function.name }}{% endfor %}"
    calls = "{% for call in message.tool_calls or [] %}@{{ call.function.name }}!{% endfor %}<|end|>"
    chat = chat_tokenizer(listing + CHAT_TEMPLATE.replace("<|end|>", calls)).chat
    text = chat.render([USER], TOOLS)
    assert chat.tool_format == "text" and "reply with <tool_call>" in text and "OWN" not in text


def test_the_markers_that_a_template_puts_around_every_answer_are_not_its_text():
    template = CHAT_TEMPLATE.replace("{{ message.content }}", "<|a|>{{ message.content }}<|z|>")
    chat = chat_tokenizer(template, extra_tokens=["<|a|>", "<|z|>"]).chat
    turn = read(chat, "<|a|>42<|z|><|end|>", ())
    assert (turn.text, len(chat.end_token_ids)) == ("42", 1)
    assert chat.continuation(turn, chat.render([USER, chat.message(turn), USER])) is not None


def test_keywords_reach_the_template_and_change_how_a_turn_is_read():
    chat = chat_tokenizer(OPENS_THINK).chat
    assert read(chat, "42", ()).content == ""
    assert read(chat.with_kwargs({"enable_thinking": False}), "42", ()).content == "42"


@pytest.mark.parametrize(
    ("kwargs", "reason"),
    [
        ({"enable_thinkng": False}, "does not read. Did you mean enable_thinking"),
        ({"chat_template": "x"}, "cannot set chat_template"),
        ({"messages": []}, "cannot set messages"),
        ({"reasoning_effort": "endless"}, "refused"),
    ],
)
def test_a_keyword_that_cannot_work_is_refused(kwargs, reason):
    with pytest.raises(UserError, match=reason):
        family_tokenizer("qwen3_8", **kwargs)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_turn_reads_the_same_wherever_the_parser_is_given_a_break(name, monkeypatch):
    chat, rng = family_tokenizer(name).chat, random.Random(0)
    messages = (
        calling({"digits": "1"}, reasoning="Hm."),
        {"role": "assistant", "content": "A", "reasoning": "B"},
    )
    texts = [chat.read(*sampled(chat, message)).text for message in messages]
    parts = [part for text in texts for part in re.split(r"(<[^<>]*>|\[/?[A-Z_]+\])", text) if part]
    for _ in range(30):
        starts = [rng.randrange(len(parts)) for _ in range(4)]
        text = "".join(part for start in starts for part in parts[start : start + rng.randint(1, 8)])
        turns = []
        for size in (10**6, rng.randint(1, 9)):
            monkeypatch.setattr(reader, "_PIECE", size)
            turns.append(chat.read("", chat.encode(text), TOOLS))
        assert turns[0] == turns[1], text
