import contextlib
import http.client
import json
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from urllib.parse import urlsplit

import openai
import pytest
import torch
from safetensors.torch import load_file, save_file

from rl.orchestrator.clients.connection import completion_request
from rl.protocol.requests import CompletionRequest
from rl.server.engine.engine import Engine
from rl.server.limits import Limits
from rl.server.orders import orders_for
from tests.support.models import build_model
from tests.support.server import running_server

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

MESSAGES = [{"role": "user", "content": "Hello"}]
IDS = {"return_token_ids": True}


@dataclass
class Served:
    url: str
    name: str
    engine: Engine
    client: openai.OpenAI

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=60))

    def call(self, path, body=None, token=None):
        with self.connect() as connection:
            content = body if isinstance(body, bytes | None) else json.dumps(body)
            headers = {"Authorization": f"Bearer {token}"} if token is not None else {}
            connection.request("GET" if body is None else "POST", path, content, headers)
            response = connection.getresponse()
            return response.status, json.load(response)

    def complete(self, **body):
        defaults = {"prompt": [5] * 150, "seed": 0, "logprobs": 0, "max_tokens": 6, **IDS}
        status, reply = self.call("/v1/completions", {**defaults, **body})
        assert status == 200, reply
        return reply["choices"]

    def update(self, path, version="1", token="test-token"):
        return self.call("/update_weights", {"path": str(path), "version": version}, token)


@contextlib.contextmanager
def serving(path, **options):
    apps = []
    with (
        running_server(path, wrap=lambda app: apps.append(app) or app, **options) as url,
        openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client,
    ):
        yield Served(url, str(path), apps[0].state.engine, client)


@pytest.fixture(scope="module")
def server(tiny_model):
    with serving(tiny_model) as served:
        yield served


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("other"), seed=1)


def test_the_model_and_its_limit_are_listed(server):
    (card,) = server.client.models.list()
    assert (card.id, card.max_model_len) == (server.name, 512)
    health = {"status": "ok", "weight_version": None, "deterministic": True, "dtype": "float32"}
    health["batched"] = True
    assert server.call("/health") == (200, health)


def test_the_stock_client_completes_with_token_ids_and_logprobs(server):
    neutral = {"top_k": -1, "min_p": 0, "repetition_penalty": 1.0, "ignore_eos": True, **IDS}
    reply = server.client.completions.create(
        model=server.name, prompt=[1, 2, 3], n=3, seed=2**63 - 1, logprobs=2, max_tokens=5, extra_body=neutral
    )
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    assert len({tuple(choice.token_ids) for choice in reply.choices}) == 3
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 15)
    for choice in reply.choices:
        assert (choice.prompt_token_ids, choice.finish_reason) == ([1, 2, 3], "length")
        assert len(choice.token_ids) == len(choice.logprobs.token_logprobs) == 5
        assert choice.text == server.engine.tokenizer.decode(choice.token_ids)


def test_chat_is_a_completion_of_the_rendered_messages(server):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    reply = server.client.chat.completions.create(
        model=server.name, messages=parts, seed=0, max_completion_tokens=6, logprobs=True, top_logprobs=2,
        extra_body=IDS,
    )  # fmt: skip
    tokenizer = server.engine.tokenizer
    assert reply.prompt_token_ids == tokenizer.encode(tokenizer.chat.render(MESSAGES))
    (choice,), (plain,) = reply.choices, server.complete(prompt=reply.prompt_token_ids)
    assert (choice.token_ids, choice.message.content) == (plain["token_ids"], plain["text"])
    assert [entry.logprob for entry in choice.logprobs.content] == plain["logprobs"]["token_logprobs"]
    assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {2}


def test_a_chat_stream_adds_up_to_the_whole_reply(server):
    request = {
        "model": server.name,
        "messages": MESSAGES,
        "seed": 3,
        "n": 2,
        "max_tokens": 20,
        "extra_body": IDS,
    }
    whole = server.client.chat.completions.create(**request)
    with server.client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    ) as stream:
        chunks = list(stream)
    assert chunks[-1].usage == whole.usage
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [part.token_ids for part in parts] == [[token] for token in choice.token_ids]
        assert (parts[0].delta.role, parts[-1].finish_reason) == ("assistant", choice.finish_reason)


def test_a_stop_string_ends_a_text_stream(server):
    text = server.complete(prompt="Hi", max_tokens=30, ignore_eos=True)[0]["text"]
    stop = next(character for character in text[3:] if character.isascii())
    stream = server.client.completions.create(
        model=server.name, prompt="Hi", seed=0, max_tokens=30, stop=stop, stream=True
    )
    parts = [chunk.choices[0] for chunk in stream]
    assert ("".join(part.text for part in parts), parts[-1].finish_reason) == (text.split(stop)[0], "stop")


def test_concurrent_requests_get_what_they_get_alone(server, tiny_model):
    requests = [{"prompt": [seed % 3] * 60, "seed": seed} for seed in range(12)]
    with ThreadPoolExecutor(12) as pool:
        crowded = list(pool.map(lambda body: server.complete(**body), requests))
    with serving(tiny_model, max_sequences=1) as fresh:
        assert [fresh.complete(**body) for body in requests] == crowded


def test_seeds_do_not_overlap_and_no_seed_means_a_new_sample(server):
    choices = [*server.complete(seed=0, n=2), *server.complete(seed=1, n=2)]
    choices += [*server.complete(seed=None), *server.complete(seed=None)]
    assert len({tuple(choice["token_ids"]) for choice in choices}) == 6


def test_several_prompts_are_answered_in_order(server):
    both = server.complete(prompt=["a", "bc"])
    alone = server.complete(prompt="a") + server.complete(prompt="bc")
    assert [choice["token_ids"] for choice in both] == [choice["token_ids"] for choice in alone]


def test_any_of_several_end_tokens_stops_and_is_reported_once(server, tmp_path):
    ids = server.complete()[0]["token_ids"]
    path = build_model(tmp_path)
    (path / "generation_config.json").write_text(json.dumps({"eos_token_id": [257, ids[2]], "top_k": 1}))
    with serving(path) as served:
        (choice,) = served.complete(max_tokens=3)
    assert (choice["token_ids"], choice["finish_reason"]) == (ids[:3], "stop")
    assert choice["text"] == server.engine.tokenizer.decode(ids[:2])
    assert server.complete(stop_token_ids=[ids[2]])[0]["token_ids"] == ids[:3]


def test_a_prompt_is_never_cut(server):
    (choice,) = server.complete(prompt=[7] * 511, ignore_eos=True)
    assert (len(choice["prompt_token_ids"]), len(choice["token_ids"])) == (511, 1)
    for length in (512, 513):
        with pytest.raises(openai.BadRequestError) as caught:
            server.client.completions.create(model=server.name, prompt=[7] * length)
        assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"presence_penalty": 0.5}, 400, "presence_penalty is supported only as 0"),
        ({"logit_bias": {"1": 2}}, 400, "logit_bias"),
        ({"temprature": 1}, 400, "Did you mean temperature?"),
        ({"temperature": -1}, 400, "temperature"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"stop": ""}, 400, "stop"),
        ({"prompt": []}, 400, "empty"),
        ({"prompt": None}, 400, "prompt"),
        ({"prompt": [258]}, 400, "from 0 to 257"),
        ({"prompt": [-1]}, 400, "from 0 to 257"),
        ({"prompt": "\ud83d"}, 400, "not valid JSON"),
        ({"model": "another"}, 404, "not another"),
        ({"weight_version": "7"}, 409, "its starting weights"),
        ({"weight_version": "7", "stream": True}, 409, "its starting weights"),
        (b"{", 400, "not valid JSON"),
        (b"[]", 400, "JSON object"),
    ],
)
def test_a_bad_request_is_refused_with_its_reason(server, body, status, words):
    got, reply = server.call("/v1/completions", body if isinstance(body, bytes) else {"prompt": "a", **body})
    assert got == status
    assert words in reply["error"]["message"]
    assert reply["error"].keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    "options",
    [
        {"messages": []},
        {"messages": [{"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}]},
        {"top_logprobs": 2},
        {"tools": [{"type": "function", "function": {"name": "add"}}], "tool_choice": "required"},
        {"response_format": {"type": "json_object"}},
    ],
)
def test_a_chat_option_that_would_do_nothing_is_refused(server, options):
    with pytest.raises(openai.BadRequestError):
        server.client.chat.completions.create(**{"model": server.name, "messages": MESSAGES, **options})


def test_an_unknown_route_has_the_same_shape_of_error(server):
    status, reply = server.call("/v1/embeddings", {})
    assert (status, reply["error"]["message"]) == (404, "Not Found: POST /v1/embeddings")


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_the_work(server, monkeypatch, stream):
    jobs, passes, started = [], [], threading.Event()
    submit, predict = server.engine.submit, server.engine.model.runner.predict

    def stalled_predict(contexts):
        passes.append(len(contexts))
        started.set()
        jobs[0].cancelled.wait(10 if len(passes) == 1 else 0)
        return predict(contexts)

    monkeypatch.setattr(server.engine, "submit", lambda job: (jobs.append(job), submit(job)))
    monkeypatch.setattr(server.engine.model.runner, "predict", stalled_predict)
    with server.connect() as connection:
        body = {"prompt": [9, int(stream)], "max_tokens": 400, "ignore_eos": True, "stream": stream}
        connection.request("POST", "/v1/completions", json.dumps(body))
        assert started.wait(60)
    assert server.update("missing")[0] == 400  # An update waits for all earlier work.
    assert passes == [1]


def test_the_cache_does_not_outlive_the_weights(tiny_model, other_model):
    with serving(other_model) as served:
        expected = served.complete()
    with serving(tiny_model) as served:
        assert served.complete() != expected
        assert served.update(other_model, "step-1") == (200, {"status": "ok", "weight_version": "step-1"})
        assert served.complete(weight_version="step-1") == expected
        assert served.call("/health")[1]["weight_version"] == "step-1"
        assert served.call("/v1/completions", {"prompt": "a"})[1]["weight_version"] == "step-1"
        assert served.call("/v1/completions", {"prompt": "a", "weight_version": "step-0"})[0] == 409


def test_an_update_in_an_unknown_mode_is_refused(server, other_model):
    body = {"path": str(other_model), "version": "1"}
    status, reply = server.call("/update_weights?mode=abort", body, "test-token")
    assert (status, reply["error"]["param"], server.engine.weight_version) == (400, "mode", None)


def test_an_update_needs_the_token(server, tiny_model, other_model):
    assert [server.update(other_model, token=token)[0] for token in (None, "", "wrong", "é")] == [401] * 4
    with serving(tiny_model, token=None) as served:
        assert [served.update(other_model, token=token)[0] for token in (None, "", "None")] == [401] * 3


def test_a_sleeping_server_wakes_to_the_same_bits_by_an_update_or_a_request(tiny_model, other_model):
    with serving(tiny_model) as served:
        first = served.complete()
        assert served.call("/sleep", {}, "test-token")[0] == 409
        served.update(other_model)
        second = served.complete()
        assert served.call("/sleep", {}, "wrong")[0] == 401
        assert served.call("/sleep", {}, "test-token")[0] == 200
        assert served.engine.model.runner._store.bytes_per_block == 0
        assert served.complete() == second != first
        served.call("/sleep", {}, "test-token")
        assert served.update(tiny_model / "absent")[0] == 400
        assert served.update(tiny_model, "2")[0] == 200
        assert served.complete() == first


def test_a_server_whose_weights_vanish_as_it_sleeps_stops_answering(tiny_model, tmp_path):
    with serving(tiny_model) as served:
        served.update(build_model(tmp_path))
        served.call("/sleep", {}, "test-token")
        (tmp_path / "model.safetensors").unlink()
        assert served.call("/v1/completions", {"prompt": [5]})[0] == served.call("/health")[0] == 503


@pytest.mark.parametrize("damage", ["no folder", "truncated", "missing", "extra", "shape", "nan"])
def test_a_failed_update_leaves_the_old_weights_whole(server, other_model, tmp_path, damage):
    weights, file = load_file(other_model / "model.safetensors"), tmp_path / "model.safetensors"
    last = weights.pop("model.norm.weight")
    if damage != "missing":
        weights["model.norm.weight"] = {"shape": last[:1], "nan": last * torch.nan}.get(damage, last)
    if damage == "extra":
        weights["value_head.weight"] = last.clone()
    save_file(weights, file)
    if damage == "truncated":
        file.write_bytes(file.read_bytes()[:-10])
    with serving(server.name) as served:
        status, reply = served.update(tmp_path / "nothing" if damage == "no folder" else tmp_path)
        assert status == 400
        assert str(tmp_path) in reply["error"]["message"]
        assert served.complete() == server.complete()
        assert served.call("/health")[1]["weight_version"] is None


def test_a_dead_engine_fails_requests_and_the_health_check(tiny_model):
    def crash(contexts):
        raise RuntimeError("the device is lost")

    with serving(tiny_model) as served:
        served.engine.model.runner.predict = crash
        for path, body in [("/v1/completions", {"prompt": "a"})] * 2 + [("/health", None)]:
            status, reply = served.call(path, body)
            assert (status, reply["error"]["message"]) == (503, "The engine failed: the device is lost")


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"prompt": "a" * 8_000_000}, 413, "limit of 4,210,688 bytes"),
        ({"prompt": "a" * 4_000_000}, 400, "maximum context length is 512"),
        ({"messages": [{"role": "user", "content": "a" * 4_000_000}]}, 400, "maximum context length is 512"),
        ({"prompt": ["a"] * 500, "n": 1024}, 400, "512,000 sequences"),
        ({"prompt": "a", "n": 1024, "max_tokens": 500, "logprobs": 20}, 400, "over 4,194,304 tokens"),
    ],
    ids=["body", "text", "chat", "sequences", "reply"],
)
def test_a_request_past_a_limit_is_refused_before_its_work_is_done(server, monkeypatch, body, status, words):
    encoded, encode = [], server.engine.tokenizer.encode
    monkeypatch.setattr(
        server.engine.tokenizer,
        "encode",
        lambda text, **keys: encoded.append(len(text)) or encode(text, **keys),
    )
    monkeypatch.delattr(Engine, "submit")
    got, reply = server.call("/v1/chat/completions" if "messages" in body else "/v1/completions", body)
    assert (got, words in reply["error"]["message"]) == (status, True), reply
    assert sum(encoded) < 20_000


def test_a_body_of_unstated_length_has_the_same_limit_and_a_deadline(server, monkeypatch):
    with server.connect() as connection:
        connection.request("POST", "/v1/completions", iter([b" " * 1_000_000] * 5))
        assert connection.getresponse().status == 413
    monkeypatch.setattr("rl.protocol.http.BODY_SECONDS", 0.01)
    with server.connect() as connection:
        connection.request("POST", "/v1/completions", b"{", {"Content-Length": "2"})
        assert connection.getresponse().status == 408


def test_health_answers_while_a_large_body_is_read(server, monkeypatch):
    health = []

    def encode(text, **keys):
        health.append(server.call("/health")[0])
        return [1]

    monkeypatch.setattr(server.engine.tokenizer, "encode", encode)
    server.complete(prompt="a" * 20_000)
    assert set(health) == {200}


def test_a_client_with_a_full_queue_is_refused_and_others_are_not(tiny_model, monkeypatch):
    monkeypatch.setattr("rl.server.app.SEQUENCES_PER_CLIENT", 4)
    body, jobs = {"prompt": "a", "n": 3, "max_tokens": 1}, queue.Queue()
    with serving(tiny_model) as server, ThreadPoolExecutor() as pool:
        with monkeypatch.context() as patch:
            patch.setattr(server.engine, "submit", jobs.put)
            waiting = pool.submit(server.call, "/v1/completions", body, "greedy")
            job = jobs.get(timeout=60)
        assert [server.call("/v1/completions", body, key)[0] for key in ("greedy", "other")] == [429, 200]
        # The run presents the token, and is served whatever it and the others hold.
        assert server.call("/v1/completions", body | {"n": 9}, "test-token")[0] == 200
        server.engine.submit(job)
        assert waiting.result(60)[0] == 200
        for _ in range(3):  # A stream gives back what it held.
            list(server.client.completions.create(model=server.name, **body, stream=True))


@pytest.mark.parametrize("length", [2048, 32768, 262144, 2**20])
def test_the_limits_are_clear_of_what_a_run_sends_at_full_length(length):
    limits = Limits(length)
    size = len(json.dumps(completion_request([262143] * length, seed=2**63, temperature=1, max_tokens=1)))
    assert 3 * size < limits.body_bytes
    assert 64 * length <= limits.tokens_per_request


def test_a_text_that_just_fits_is_not_refused_for_being_counted_in_pieces(tmp_path):
    text = "<|start|>" * 8000
    with serving(build_model(tmp_path, max_position_embeddings=8001)) as server:
        body = CompletionRequest(prompt=text)
        (order,) = orders_for(body, [text], server.engine.tokenizer, server.engine.model)
    assert (len(order.prompt), order.max_tokens) == (8000, 1)
