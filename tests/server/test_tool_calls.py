"""Tool calls and reasoning from the real server, through the real clients."""

import asyncio
import json

import openai
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from starlette.testclient import TestClient
from transformers import AutoConfig, AutoModelForCausalLM

from rl import Environment, RolloutRequest, run_rollouts
from rl.server.engine.generation import Generation
from rl.server.engine.sampling import Token
from tests.support.models import ARCHITECTURES
from tests.support.plugins.agents_under_test import ADD
from tests.support.runs import rl
from tests.support.server import running_server
from tests.support.templates import raw_tokenizer

TOKENIZER = raw_tokenizer("qwen3")
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'
THOUGHT = "<think>\nI add.\n</think>\n\n"
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Qwen3's template, whose markers are special tokens here."""
    folder = tmp_path_factory.mktemp("qwen3")
    sizes = {**ARCHITECTURES["llama"], "vocab_size": len(TOKENIZER), "max_position_embeddings": 2048}
    config = AutoConfig.for_model("llama", **sizes, eos_token_id=TOKENIZER.eos_token_id)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    with running_server(folder) as url, openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        yield client, str(folder)


@pytest.fixture
def says(monkeypatch):
    """A random model follows no format, so its draws are replaced. Returns the prompts that it gets."""
    advance, prompts = Generation.advance, []

    def script(*turns):
        def scripted(self, token):
            prompt = TOKENIZER.decode(self.order.prompt)
            if not (done := len(self.context.tokens) - len(self.order.prompt)):
                prompts.append(prompt)
            turn = turns[prompt.count("<|im_start|>assistant") - 1]
            advance(self, Token(TOKENIZER.encode(f"{turn}<|im_end|>")[done], token.logprob))

        monkeypatch.setattr(Generation, "advance", scripted)
        return prompts

    return script


def chat(served, stream, **options):
    """The reasoning, the content, the calls and the finish reason."""
    client, model = served
    if stream:
        chunks = list(client.chat.completions.create(model=model, messages=HI, stream=True, **options))
        parts, reason = [chunk.choices[0].delta for chunk in chunks], chunks[-1].choices[0].finish_reason
    else:
        reply = client.chat.completions.create(model=model, messages=HI, **options)
        (choice,) = ChatCompletion.model_validate(reply.to_dict()).choices
        parts, reason = [choice.message], choice.finish_reason
    calls = [call for part in parts for call in part.tool_calls or ()]
    assert len({call.id for call in calls}) == len(calls)
    return (
        "".join(getattr(part, "reasoning_content", "") for part in parts),
        "".join(part.content or "" for part in parts),
        [(call.function.name, json.loads(call.function.arguments)) for call in calls],
        reason,
    )


ONE = [("add", {"a": 1, "b": 2})]
TOOLS, APART = {"tools": [ADD]}, {"extra_body": {"separate_reasoning": True}}
BROKEN = "<tool_call>\n{add 1\n</tool_call>"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("turn", "options", "expected"),
    [
        (f"{THOUGHT}Wait é.\n{CALL}\n{CALL}", TOOLS, ("I add.", "Wait é.", ONE * 2, "tool_calls")),
        (f"{CALL}\n{CALL}", TOOLS | {"parallel_tool_calls": False}, ("", "", ONE, "tool_calls")),
        (f"So.\n{BROKEN}", TOOLS, ("", "So.\n<tool_call>\n{add 1\n", [], "stop")),
        (f"{THOUGHT}3", TOOLS | {"max_tokens": 5}, ("I a", "", [], "length")),
        (f"{THOUGHT}3, and", APART | {"stop": ","}, ("I add.", "3", [], "stop")),
        (f"{THOUGHT}3", {}, ("", "\nI add.\n\n\n3", [], "stop")),
        (f"{THOUGHT}3", {"extra_body": {"skip_special_tokens": False}}, ("", f"{THOUGHT}3", [], "stop")),
        ("<tool_call>a", TOOLS | {"tool_choice": "none"}, ("", "a", [], "stop")),
    ],
)
def test_a_chat_reply_is_taken_apart_only_when_asked(served, says, turn, options, expected, stream):
    says(turn)
    assert chat(served, stream, **options) == expected


def test_a_requests_template_keywords_reach_the_template(served, says):
    prompts = says("3")
    chat(
        served, False, extra_body={"chat_template_kwargs": {"enable_thinking": False}}, reasoning_effort="low"
    )
    assert prompts[0].endswith("<think>\n\n</think>\n\n")
    with pytest.raises(openai.BadRequestError, match="Did you mean enable_thinking"):
        chat(served, False, extra_body={"chat_template_kwargs": {"enable_thinkng": False}})


def test_the_commands_template_keywords_hold_unless_a_request_has_its_own(served, says, monkeypatch):
    apps, prompts, model = [], says("3"), served[1]
    monkeypatch.setattr("rl.server.app.serve", lambda app, *_, **__: apps.append(app))
    monkeypatch.setattr("rl.cli.serve.tune_memory", lambda: None)
    rl(
        "serve", "--model-name", model, "--port", 0, "--chat-template-kwargs", '{"enable_thinking": false}'
    ).succeeded()
    with TestClient(apps[0]) as client:
        for kwargs in ({}, {"enable_thinking": True}):
            client.post("/v1/chat/completions", json={"messages": HI, "chat_template_kwargs": kwargs})
    assert ["</think>" in prompt for prompt in prompts] == [True, False]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_openai_agents_calls_a_tool_and_gets_its_answer(served, says, api, stream):
    import agents

    @agents.function_tool
    def add(a: int, b: int) -> int:
        """Adds."""
        return a + b

    async def run():
        async with openai.AsyncOpenAI(base_url=served[0].base_url, api_key="none") as client:
            model = getattr(agents, api)(served[1], client)
            agent = agents.Agent(name="Adder", instructions="Add.", tools=[add], model=model)
            if not stream:
                return await agents.Runner.run(agent, "1 and 2")
            result = agents.Runner.run_streamed(agent, "1 and 2")
            assert len([event async for event in result.stream_events()]) > 10
            return result

    agents.set_tracing_disabled(True)
    prompts = says(f"{THOUGHT}Wait.\n{CALL}", f"{THOUGHT}It is 3.")
    assert asyncio.run(run()).final_output == "It is 3."
    assert prompts[1].startswith(prompts[0])
    assert f"Wait.\n{CALL}<|im_end|>\n<|im_start|>user\n<tool_response>\n3\n" in prompts[1]
    if api == "OpenAIResponsesModel":
        assert THOUGHT in prompts[1]


def test_an_environment_gets_the_same_prompts_and_turns_by_chat_as_in_training(served, says):
    def add(a: int, b: int) -> int:
        return a + b

    class Adding(Environment):
        tools, max_turns = (add,), 3

        def score(self, episode):
            return float(episode.content == "It is 3." and episode.completion == f"{THOUGHT}It is 3.")

    async def run(**options):
        async with openai.AsyncOpenAI(base_url=served[0].base_url, api_key="none") as client:
            requests = RolloutRequest.from_dataset([{"prompt": "1 and 2"}])
            return await run_rollouts(Adding(), requests, client, **options)

    prompts = says(f"{THOUGHT}Wait.\n{CALL}", BROKEN, f"{THOUGHT}It is 3.")
    (by_chat,), (by_ids,) = asyncio.run(run()), asyncio.run(run(tokenizer=served[1]))
    assert (by_chat.reward, by_chat.completion) == (1.0, by_ids.completion)
    assert "<tools>" in prompts[0] and prompts[:2] == prompts[3:5] and len(prompts) == 6


def test_a_streamed_response_is_valid_and_adds_up_to_the_whole_one(served, says):
    client, model = served
    says(f"{THOUGHT}Wait.\n{CALL}")
    request = {
        "model": model,
        "input": "Hi",
        "tools": [{"type": "function", **ADD["function"], "strict": True}],
    }
    whole = Response.model_validate(client.responses.create(**request).to_dict())
    events = list(client.responses.create(**request, stream=True))
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
    assert [event.sequence_number for event in events] == list(range(len(events)))
    kinds = ("reasoning_text", "output_text", "function_call_arguments")
    deltas = [[event.delta for event in events if event.type == f"response.{kind}.delta"] for kind in kinds]
    assert list(map("".join, deltas)) == ["I add.", "Wait.", '{"a": 1, "b": 2}'] and len(deltas[0]) > 1
    for response in (whole, events[-1].response):
        assert [item.type for item in response.output] == ["reasoning", "message", "function_call"]
        assert (response.status, response.output_text) == ("completed", "Wait.")
    cut = client.responses.create(**request, max_output_tokens=3)
    assert (cut.status, cut.incomplete_details.reason, cut.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        3,
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id is not supported"),
        ({"store": True}, "store is supported only as false"),
        ({"tools": [{"type": "web_search"}]}, "Invalid tools"),
        ({"tool_choice": "required"}, "a call cannot be forced"),
        ({"text": {"format": {"type": "json_object"}}}, "a format cannot be enforced"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "an item must be a message"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "a"}]}]}, "input_text"),
        ({"input": []}, "The input is empty"),
        ({"temperature": -1}, "Invalid temperature"),
    ],
)
def test_what_responses_does_not_support_is_a_clear_400(served, options, words):
    client, model = served
    with pytest.raises(openai.BadRequestError, match=words):
        client.responses.create(**{"model": model, "input": "Hi", **options})
