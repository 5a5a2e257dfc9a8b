import asyncio
import json

import openai
import pytest

import rl
from rl.core.errors import RunError
from rl.data.ids import problem_ids
from rl.data.rows import as_dataset
from tests.support.episodes import Chat
from tests.support.server import running_server

ROWS = [{"prompt": "a", "answer": "007"}, {"question": "b", "answer": "x"}]


@pytest.fixture(scope="module")
def base_url(tiny_model):
    with running_server(tiny_model) as url:
        yield url


def run(environment, requests, base_url, **options):
    async def main():
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(
            base_url=base_url, api_key="test-token", max_retries=0, http_client=http
        ) as client:
            return await rl.run_rollouts(environment, requests, client, **options)

    return asyncio.run(main())


def test_requests_from_a_dataset_have_a_runs_ids_and_their_own_seeds():
    requests = rl.RolloutRequest.from_dataset(ROWS, rollouts_per_example=2, max_tokens=4)
    assert [request.problem.prompt for request in requests] == ["a", "a", "b", "b"]
    assert [request.problem.id for request in requests[::2]] == problem_ids(as_dataset(ROWS, "")).to_pylist()
    assert len({request.seed for request in requests}) == 4
    assert requests[0].problem.answer == "007"


def test_a_stock_client_gives_scored_records_in_the_order_asked(base_url):
    requests = rl.RolloutRequest.from_dataset(ROWS, rollouts_per_example=2, max_tokens=4)
    requests = [requests[index] for index in (0, 2, 1, 3)]
    rollouts = run(Chat(2), requests, base_url)
    assert [(each.prompt, each.reward, each.traces) for each in rollouts] == [(p, 1.0, ()) for p in "abab"]
    assert all("[user] again" in rollout.completion for rollout in rollouts)
    assert run(Chat(2), requests[:1], base_url) == rollouts[:1]


def test_traces_of_several_turns_have_the_logprobs_of_one_forward_pass(base_url, tiny_model):
    import torch
    from transformers import AutoModelForCausalLM

    requests = rl.RolloutRequest.from_dataset(ROWS, temperature=0.7, max_tokens=6)
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    for rollout in run(Chat(3), requests, base_url, tokenizer=tiny_model):
        (trace,) = rollout.traces
        ids, trained = torch.tensor(trace.token_ids), torch.tensor(trace.trainable)
        logprobs = (model(ids[None]).logits[0, :-1] / 0.7).log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        assert rollout.sampled_tokens > 6
        torch.testing.assert_close(logprobs[trained[1:]], torch.tensor(trace.logprobs)[trained])


def test_a_prompt_over_the_servers_limit_is_counted_as_too_long(base_url):
    (rollout,) = run(Chat(), rl.RolloutRequest.from_dataset([{"prompt": "x" * 600}]), base_url)
    assert rollout.error.kind == "prompt_too_long"


def refusing(refusal):
    """Wraps the server so that it answers `refusal(body)`, a status and a message, where that is not None."""

    def wrap(app):
        async def guarded(scope, receive, send):
            if scope.get("method") != "POST":
                return await app(scope, receive, send)
            events = [await receive()]
            while events[-1].get("more_body"):
                events.append(await receive())

            async def replay():
                return events.pop(0) if events else await receive()

            if not (answer := refusal(json.loads(b"".join(event["body"] for event in events)))):
                return await app(scope, replay, send)
            headers = [(b"content-type", b"application/json")]
            await send({"type": "http.response.start", "status": answer[0], "headers": headers})
            await send(
                {"type": "http.response.body", "body": json.dumps({"error": {"message": answer[1]}}).encode()}
            )

        return guarded

    return wrap


def test_a_refused_temperature_is_left_out_and_a_long_rate_limit_is_waited_out(tiny_model, caplog):
    limits = [(429, "Slow down.")] * 3

    def refusal(body):
        if "temperature" in body:
            return 400, "Unsupported parameter: 'temperature'."
        return limits.pop() if limits else None

    with running_server(tiny_model, wrap=refusing(refusal)) as url:
        (rollout,) = run(Chat(), rl.RolloutRequest.from_dataset([{"prompt": "fine"}], max_tokens=3), url)
    assert rollout.reward == 1 and not limits
    assert caplog.text.count("refuses temperature") == caplog.text.count("at its rate limit") == 1


def test_a_hosted_apis_refusals_are_met_counted_or_fatal(tiny_model):
    def refusal(body):
        if "max_tokens" in body:
            return 400, "Use max_completion_tokens instead."
        if "seed" in body:
            return 400, "Unknown name: seed."
        answers = {"busy": (500, "Overloaded."), "locked": (401, "Wrong key test-token.")}
        return answers.get(body["messages"][0]["content"])

    def requests(*prompts):
        return rl.RolloutRequest.from_dataset([{"prompt": prompt} for prompt in prompts], max_tokens=3)

    with running_server(tiny_model, wrap=refusing(refusal)) as url:
        fine, busy = run(Chat(), requests("fine", "busy"), url)
        with pytest.raises(RunError, match="refused the API key") as raised:
            run(Chat(), requests("locked"), url)
    assert (fine.reward, busy.reward, busy.error.kind) == (1.0, None, "request_failed")
    assert "test-token" not in str(raised.value)
