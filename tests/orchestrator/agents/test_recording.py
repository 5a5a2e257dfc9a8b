"""What an agent's calls become: token ids, traces, branches and seeds."""

import asyncio
import runpy
from collections import Counter
from pathlib import Path

import openai
import pytest

from tests.support.agents import play
from tests.support.episodes import ScriptedModel, chat_tokenizer, scripted, trained_text, whole_text
from tests.support.plugins.agents_under_test import careless, five_turns, parallel, say
from tests.support.templates import family_tokenizer

CALL = '<tool_call>\n{"name": "add", "arguments": {"a":1,"b":2}}\n</tool_call>'


def by_seed():
    """Each seed has its own reply."""
    return ScriptedModel(chat_tokenizer(), lambda prompt, seed: f"r{seed % 10**6}")


def test_five_turns_are_one_trace():
    model = scripted("a", "b", "c", "d", "e")
    (rollout,) = play(five_turns, model)
    (trace,) = rollout.traces
    assert trained_text(model, trace) == "a<|end|>b<|end|>c<|end|>d<|end|>e<|end|>"
    assert trace.token_ids[:-2] == model.calls[-1]["prompt_ids"]
    assert (rollout.completion, rollout.reward, rollout.finish_reason) == ("e", 1.0, "stop")
    (branch,) = rollout.branches
    assert [message["content"] for message in branch.messages[:4]] == ["hi", "a", "again", "b"]


def test_a_continued_turn_keeps_ids_that_the_tokenizer_would_not_choose():
    tokenizer = chat_tokenizer(extra_tokens=["ab"])
    spelled = [*tokenizer.encode("a"), *tokenizer.encode("b"), *tokenizer.end_token_ids]
    (rollout,) = play(five_turns, ScriptedModel(tokenizer, lambda prompt, seed: spelled))
    (trace,) = rollout.traces
    assert tokenizer.encode("ab")[0] not in trace.token_ids and rollout.sampled_tokens == 15


@pytest.mark.parametrize(
    ("family", "turn"),
    [
        ("qwen3", f"<think>\nso\n</think>\n\nLet me add.\n{CALL}\n{CALL}"),
        ("qwen2_5", f"Let me add.\n{CALL}"),
        ("chatml", f"Let me add.{CALL}"),
    ],
)
def test_a_history_that_is_written_back_carelessly_is_still_one_trace(family, turn):
    chatml = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    chatml += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    tokenizer = (
        chat_tokenizer(chatml, extra_ends=["<|im_end|>"]) if family == "chatml" else family_tokenizer(family)
    )
    turns = [f"{text}<|im_end|>" for text in (turn, turn, "3")]
    script = lambda prompt, seed: tokenizer.encode(turns[prompt.count("<|im_start|>assistant") - 1])  # noqa: E731
    model = ScriptedModel(tokenizer, script)
    first, again = (play(careless, model)[0] for _ in range(2))
    (trace,) = first.traces
    assert trained_text(model, trace) == "".join(turns) and first.completion == "3"
    assert first == again, "The agent's random ids must change nothing."


def test_a_template_that_drops_old_reasoning_starts_a_trace():
    tokenizer = family_tokenizer("qwen3")
    model = ScriptedModel(tokenizer, lambda *_: tokenizer.encode("<think>\nso\n</think>\n\nyes<|im_end|>"))
    (rollout,) = play(five_turns, model)
    assert [whole_text(model, trace).count("<think>") for trace in rollout.traces] == [1] * 5
    assert len(rollout.branches) == 1


def test_a_later_turn_is_trained_later_although_its_prompt_has_lost_the_reasoning():
    async def agent(client):
        tools = [{"type": "function", "function": {"name": "add"}}]
        messages = [{"role": "user", "content": "hi"}]
        for reply in ({"role": "tool", "content": "3"}, {"role": "user", "content": "sure?"}, {}):
            answer = await client.chat.completions.create(model="any", messages=messages, tools=tools)
            messages += [answer.choices[0].message, reply]

    tokenizer = family_tokenizer("qwen3")
    turns = [f"<think>\n{'so ' * 99}\n</think>\n\n{text}<|im_end|>" for text in (CALL, "3", "yes")]
    remaining = iter(turns)
    model = ScriptedModel(tokenizer, lambda *_: tokenizer.encode(next(remaining)))
    (rollout,) = play(agent, model)
    assert len(model.calls[2]["prompt_ids"]) < len(model.calls[1]["prompt_ids"])
    assert [trained_text(model, trace) for trace in rollout.traces] == [turns[0] + turns[1], turns[2]]


def test_parallel_calls_are_branches_whenever_they_come():
    model = by_seed()
    first, again = (play(parallel, model, count=4) for _ in range(2))
    assert first == again and len({rollout.completion for rollout in first}) == 4
    rollout = first[0]
    trained = Counter(
        turn for trace in rollout.traces for turn in trained_text(model, trace).split("<|end|>") if turn
    )
    assert list(trained.values()) == [1] * 5 and len(rollout.traces) == 3
    assert [(len(each.messages), each.parent, each.shared) for each in rollout.branches] == [
        (6, None, 0),
        (2, 0, 2),
        (2, None, 0),
    ]


def test_a_rewritten_turn_is_shown_as_rewritten_and_not_trained():
    async def agent(client):
        await say(client, "hi")
        await say(client, "hi", "a summary", "go on")

    model = scripted("a", "b")
    (rollout,) = play(agent, model)
    assert [trained_text(model, trace) for trace in rollout.traces] == ["a<|end|>", "b<|end|>"]
    assert "a summary" in whole_text(model, rollout.traces[1]) and rollout.completion == "b"


def test_identical_calls_differ_and_ids_and_times_repeat():
    seen = []

    async def agent(client):
        for options in ({}, {}, {"n": 2}):
            messages = [{"role": "user", "content": "hi"}]
            seen.append(await client.chat.completions.create(model="any", messages=messages, **options))
        seen.append(await client.responses.create(model="any", input="other"))

    for _ in range(2):
        (rollout,) = play(agent, by_seed())
    assert seen[:4] == seen[4:] and len({reply.id for reply in seen}) == 4
    assert len({choice.message.content for reply in seen[:3] for choice in reply.choices}) == 4
    assert len(rollout.traces) == 5


@pytest.mark.parametrize("says_so", [True, False])
def test_a_retry_after_a_timeout_adds_no_turn(says_so):
    async def slow(prompt, seed):
        await asyncio.sleep(0.8 if says_so else 2)
        return f"r{seed}"

    async def agent(client):
        if says_so:
            return await say(client.with_options(timeout=0.4, max_retries=8), "hi")
        with pytest.raises(openai.APITimeoutError):
            await say(client.with_options(timeout=0.4), "hi")
        await asyncio.sleep(1)
        return await say(client, "hi")

    model = ScriptedModel(chat_tokenizer(), slow)
    (rollout,) = play(agent, model, races=(races := []))
    assert (len(model.calls), len(rollout.traces), races) == (1, 1, [])
    assert rollout.completion == f"r{model.calls[0]['seed']}"


def test_a_retry_of_an_answer_that_was_lost_gets_that_answer():
    async def agent(client):
        first = await say(client, "hi")
        assert await say(client, "hi", extra_headers={"x-stainless-retry-count": "1"}) == first

    (rollout,) = play(agent, by_seed())
    assert (rollout.reward, len(rollout.traces)) == (1.0, 1)


def test_the_runs_temperature_holds_with_one_notice(caplog):
    async def agent(client):
        await say(client, "hi", temperature=0.2)

    assert [rollout.temperature for rollout in play(agent, by_seed(), count=2)] == [1.0, 1.0]
    assert caplog.messages == ["The agent asks for temperature 0.2, but the run's 1 holds."]


def test_the_example_runs_on_openai_agents_in_one_trace():
    example = runpy.run_path(Path(__file__).parents[3] / "examples/calculator_agent.py")
    call = '<tool_call>{"name": "calculate", "arguments": {"expression":"6*7"}}</tool_call>'
    model = scripted(f"<think>so</think>Wait.{call}", "42")
    (rollout,) = play(example["run"], model)
    (trace,) = rollout.traces
    assert rollout.completion == "42" and "<tool_response>42</tool_response>" in whole_text(model, trace)
    # The package raises on the model's mistakes.
    mistaken = scripted(call.replace("calculate", "guess"))
    assert play(example["run"], mistaken)[0].error.kind == "agent_error"
    assert play(example["run"], mistaken, error_reward=-1)[0].reward == -1
