"""Episodes and examples under real models' chat templates. What is expected comes from transformers alone."""

import asyncio
import json
import random
import re

import pytest

import rl
from rl.orchestrator.batches.encoding import ExampleEncoder
from rl.orchestrator.batches.examples import Example
from rl.orchestrator.environments.task import EnvironmentSet
from rl.orchestrator.environments.tools import Toolbox
from tests.support.episodes import Chat, ScriptedModel, play, trained_text, whole_text
from tests.support.tasks import qa_table
from tests.support.templates import SOURCES, WITH_TOOLS_OR_REASONING, family_tokenizer, raw_tokenizer

FORMATS = {
    "hermes": "qwen2_5(?!_vl)|qwen3($|_v|_instruct|_thinking)",
    "qwen-xml": r"qwen3_(\d|coder)|nemotron",
    "glm": "glm|laguna",
    "harmony": "gptoss",
    "gemma": "gemma4|diffusion_gemma",
    "olmo": "olmo3",
    "lfm": "lfm2",
    "llama": "llama3_[12]$",
    "mistral": "mistral_(large|medium)",
    "invoke": "deepseekv4|muse",
    "inkling": "inkling",
    "text": "deepseek_r1|deepseekv3|mistral_v2|phi4_mini",
}
# These write no `tool_calls`, and expect a call in the content.
CALLS_IN_CONTENT = {
    "lfm2(_v3)?$": "<|tool_call_start|>[find(city='New York', days=3, zip='007')]<|tool_call_end|>",
    "olmo3_think": '<function_calls>find(city="New York", days=3, zip="007")</function_calls>',
}
THOUGHTS = {
    "gptoss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    "gemma4|diffusion_gemma": ("<|channel>thought\n", "\n<channel|>"),
    "mistral_(large|medium)": ("[THINK]", "[/THINK]"),
    "inkling": ("<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>"),
    "muse": (" to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>"),
    "": ("<think>", "</think>"),
}
TURN_ENDS = (
    r"<\|(im_end|eot|eot_id|call|return|observation|user|content_model_end_sampling)\|>|<\|tool_response>"
    r"|<turn\|>|</s>|</assistant>|<\uff5cend\u2581of\u2581sentence\uff5c>"
)
ARGUMENTS = {"city": "New York", "days": 3, "zip": "007"}
QUESTION = {"role": "user", "content": "hi"}
RESULT = {"role": "tool", "name": "find", "tool_call_id": "call00000", "content": "Sunny"}


def find(city: str, days: int, zip: str, episode):
    """Finds the weather."""
    episode.state["given"] = {"city": city, "days": days, "zip": zip}
    return "Sunny"


class Weather(rl.Environment):
    tools = (find,)

    def score(self, episode):
        return float(episode.state.get("given") == ARGUMENTS)


TOOLS = Toolbox([find]).schemas


def lookup(table, name):
    return next((value for pattern, value in table.items() if re.match(pattern, name)), None)


def format_of(name):
    return lookup({pattern: form for form, pattern in FORMATS.items()}, name)


NATIVE = [name for name in WITH_TOOLS_OR_REASONING if format_of(name) != "text"]
WRITE_CALLS = [name for name in NATIVE if not lookup(CALLS_IN_CONTENT, name)]


def rendered(name, messages, tools=TOOLS, generation=True):
    return raw_tokenizer(name).apply_chat_template(
        messages, tools=tools, add_generation_prompt=generation, tokenize=False
    )


def ids(name, text):
    return tuple(raw_tokenizer(name).encode(text, add_special_tokens=False))


def thinks(name, messages=(QUESTION,), tools=TOOLS):
    """Whether the prompt leaves room for a thought."""
    return not rendered(name, list(messages), tools).rstrip().endswith(("</think>", "<channel|>"))


def calling(reasoning=None, count=1):
    function = {"name": "find", "arguments": ARGUMENTS}
    calls = [{"id": f"call{index:05}", "type": "function", "function": function} for index in range(count)]
    thought = {} if reasoning is None else {"reasoning_content": reasoning, "thinking": reasoning}
    return {"role": "assistant", "content": "", "tool_calls": calls, **thought}


def as_written(name, conversation):
    """The first assistant's turn in the template's own words, up to its end token."""
    prompt, whole = ids(name, rendered(name, [QUESTION])), ids(name, rendered(name, conversation))
    shared = next(size for size in range(len(prompt), 0, -1) if whole[:size] == prompt[:size])
    text = raw_tokenizer(name).decode(whole[shared:])
    return text[: re.search(TURN_ENDS, text).end()]


def saying(name, *turns):
    script = iter(turns)
    return ScriptedModel(family_tokenizer(name), lambda prompt, seed: list(ids(name, next(script))))


def test_each_template_has_its_familys_format_and_only_the_listed_ones_fall_back():
    assert len(WITH_TOOLS_OR_REASONING) > 80
    found = {name: family_tokenizer(name).chat.tool_format for name in SOURCES}
    assert found == {name: format_of(name) or "text" for name in SOURCES}


@pytest.mark.parametrize("reasoning", ["Let me look.", None])
@pytest.mark.parametrize("name", WRITE_CALLS)
def test_a_call_as_the_template_writes_it_runs_and_the_next_prompt_is_the_templates_own(name, reasoning):
    conversation = [QUESTION, calling(reasoning if thinks(name) else None), RESULT]
    turn = as_written(name, conversation)
    model = saying(name, turn, "Fine.</s>")
    (rollout,) = play(Weather(), model, seq_len=8000)
    assert rollout.reward == 1
    assert model.calls[1]["prompt_ids"] == ids(name, rendered(name, conversation))
    assert "".join(trained_text(model, trace) for trace in rollout.traces) == f"{turn}Fine.</s>"
    assert (len(rollout.traces) == 1) == rendered(name, conversation).startswith(rendered(name, [QUESTION]))


@pytest.mark.parametrize("name", sorted(set(NATIVE) - set(WRITE_CALLS)))
def test_a_call_stays_in_the_content_where_the_template_expects_it_there(name):
    is_olmo = name.startswith("olmo")
    text = "Hm.</think>" * is_olmo + lookup(CALLS_IN_CONTENT, name)
    model = saying(name, f"{text}<|im_end|>", "Fine.</s>")
    (rollout,) = play(Weather(), model, seq_len=8000)
    conversation = [QUESTION, {"role": "assistant", "content": "<think>" * is_olmo + text}, RESULT]
    if is_olmo:
        system = {"role": "system", "content": "You are a helpful function-calling AI assistant."}
        conversation[2:] = [{**RESULT, "role": "environment"}]
        conversation.insert(0, {**system, "functions": json.dumps(TOOLS)})
    assert (rollout.reward, len(rollout.traces)) == (1, 1)
    assert model.calls[1]["prompt_ids"] == ids(name, rendered(name, conversation))


@pytest.mark.parametrize("name", sorted(set(WITH_TOOLS_OR_REASONING) - set(NATIVE)))
def test_an_unknown_format_falls_back_to_text_with_one_notice(name, caplog):
    call = json.dumps({"name": "find", "arguments": ARGUMENTS})
    model = saying(name, f"</think><tool_call>{call}</tool_call></s>", "Fine.</s>")
    (rollout,) = play(Weather(), model, seq_len=8000)
    text = whole_text(model, rollout.traces[-1])
    assert rollout.reward == 1
    assert text.index("Finds the weather.") < text.index(call) < text.index("<tool_response>Sunny")
    assert caplog.text.count("no tool format") == 1


@pytest.fixture(scope="module")
def graded(tmp_path_factory):
    path = tmp_path_factory.mktemp("graded") / "rows.jsonl"
    table = qa_table(path, [{"prompt": "hi", "answer": "42"}])
    environment = rl.load_environment("qa", **table["args"] | {"reward": ["number", "exact"]})
    yield environment
    environment.close()


@pytest.mark.parametrize("name", WITH_TOOLS_OR_REASONING)
def test_reasoning_is_never_the_answer(name, graded):
    opening, closing = lookup(THOUGHTS, name)
    if rendered(name, [QUESTION], None).rstrip().endswith("<think>"):
        opening = ""

    def scores(text):
        model, problem = saying(name, text), rl.Problem("p", "hi", "42")
        return play(graded, model, problem=problem, max_tokens=len(ids(name, text)), seq_len=8000)[0].scores

    assert scores(f"{opening}42") == scores(f"{opening}42{closing}None.</s>") == {"number": 0, "exact": 0}
    assert scores(f"{opening}It is 7.{closing}42</s>") == {"number": 1, "exact": 1}


def examples_traces(name, messages, environment):
    task, tokenizer = EnvironmentSet({None: environment}), family_tokenizer(name)
    encoder = ExampleEncoder(task, tokenizer, seq_len=8000, timeout=60)
    return asyncio.run(encoder.encode(Example(rl.Problem("p", "hi"), True, messages)))


@pytest.mark.parametrize("name", WRITE_CALLS)
def test_sft_trains_the_calls_and_the_reasoning_that_the_template_renders(name):
    call = calling("Let me look." if thinks(name) else None)
    answer = {"role": "assistant", "content": "Fine."}
    if thinks(name, [QUESTION, call, RESULT]):
        answer |= {"reasoning_content": "Good.", "thinking": "Good."}
    traces, model = examples_traces(name, [call, RESULT, answer], Weather()), saying(name)
    trained = "".join(trained_text(model, trace) for trace in traces)
    whole = rendered(name, [QUESTION, call, RESULT, answer], generation=False)
    first = as_written(name, [QUESTION, call, RESULT])
    assert trained.startswith(re.sub(f"(?:{TURN_ENDS})$", "", first))
    assert "Sunny" not in trained and "Fine." in trained and ("Good." in trained) == ("Good." in whole)
    assert re.search(f"(?:{TURN_ENDS})$", trained) and len(re.findall(TURN_ENDS, trained)) == 2
    # The template's rendering has no room for a thought that its prompt closes, or that it drops at once.
    if whole.startswith(rendered(name, [QUESTION, call, RESULT])):
        assert whole_text(model, traces[-1]).removesuffix("<|user|>") == whole.rstrip()


@pytest.mark.parametrize("name", WITH_TOOLS_OR_REASONING)
def test_a_plain_answer_that_sft_teaches_earns_the_reward(name, graded):
    (trace,) = examples_traces(name, "42", graded)
    model = saying(name, trained_text(saying(name), trace))
    (rollout,) = play(graded, model, problem=rl.Problem("p", "hi", "42"), seq_len=8000)
    assert (rollout.reward, rollout.finish_reason) == (2, "stop")
    assert whole_text(model, rollout.traces[0]) == whole_text(model, trace)


ONE_OF_EACH = [
    *("qwen3", "qwen3_5_think", "glm4_7", "gptoss", "gemma4_v5", "olmo3_instruct", "lfm2_2_5", "llama3_2"),
    *("mistral_large_4", "deepseekv4_1_flash", "muse_spark", "inkling"),
]


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_malformed_call_is_answered_and_the_sampled_ids_are_kept(name):
    turn = as_written(name, [QUESTION, calling("Hm."), RESULT])
    broken = re.sub(r"New York.{20}", "{[(", turn, count=1, flags=re.DOTALL)
    broken = f"<|python_tag|>{broken}" if name == "llama3_2" else broken
    model = saying(name, broken, "Fine.</s>")
    (rollout,) = play(Weather(), model, seq_len=8000)
    (trace,) = rollout.traces
    assert re.search(f"(?s){re.escape(broken)}.*Error: .*Fine.", whole_text(model, trace))
    assert rollout.reward == 0


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_no_mix_of_a_familys_markers_fails_a_rollout(name):
    turn = ids(name, as_written(name, [QUESTION, calling("Hm."), RESULT]))

    def shuffled(prompt, seed):
        rng = random.Random(seed)
        cuts = [sorted(rng.sample(range(len(turn)), 2)) for _ in range(rng.randint(1, 4))]
        return [*(token for start, end in cuts for token in turn[start * rng.randint(0, 1) : end]), turn[-1]]

    class Talkative(Weather, Chat):
        pass

    rollouts = play(Talkative(3), ScriptedModel(family_tokenizer(name), shuffled), count=12, seq_len=8000)
    assert [rollout.error for rollout in rollouts if rollout.error] == []


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "glm4_7", "nemotron_3_nano"])
def test_reasoning_that_the_template_drops_after_a_new_question_begins_a_new_trace(name):
    answer = {"role": "assistant", "content": "One.", "reasoning_content": "Hm.", "thinking": "Hm."}
    turn = rendered(name, [QUESTION, answer], None, False).removeprefix(rendered(name, [QUESTION], None))
    model = saying(name, turn.strip("\n") + "<|user|>" * name.startswith("glm"), "Two.</s>")
    (rollout,) = play(Chat(2), model, seq_len=8000)
    expected = rendered(name, [QUESTION, answer, {"role": "user", "content": "again"}], None)
    assert "Hm." not in expected and len(rollout.traces) == 2
    assert model.calls[1]["prompt_ids"] == ids(name, expected)


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "olmo3_instruct", "glm4moe", "llama3_2", "gemma4"])
def test_sft_on_a_chat_without_reasoning_is_one_sequence_with_the_templates_ids(name):
    answer = {"role": "assistant", "content": "Fine."}
    messages = [calling(), RESULT, answer, {"role": "user", "content": "again"}, answer]
    (trace,) = examples_traces(name, messages, Weather())
    whole = rendered(name, [QUESTION, *messages], generation=False).rstrip()
    assert trace.token_ids == ids(name, whole + "<|user|>" * name.startswith("glm"))
