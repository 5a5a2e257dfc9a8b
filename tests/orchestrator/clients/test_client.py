"""Several servers as one, and the ways in which they fail."""

import asyncio
from contextlib import ExitStack, asynccontextmanager

import pytest

from rl.core.errors import RunError, UserError
from rl.orchestrator.clients import replica
from rl.orchestrator.clients.client import InferenceClient
from rl.orchestrator.clients.config import ClientConfig
from rl.orchestrator.clients.dialects import Weights
from rl.orchestrator.clients.discovery import Address
from tests.support.stand_ins import Sglang, Vllm, recorded, serving


@pytest.fixture
def start(tiny_model):
    with ExitStack() as stack:
        yield lambda kind=Vllm, **options: stack.enter_context(serving(kind(tiny_model, **options)))


@pytest.fixture
def scenario(tiny_model):
    """Runs `await play(client)` on a client whose servers hold the weights labelled v1."""

    def run(play, *servers, **options):
        async def main():
            async with connected(servers, **options) as client, asyncio.timeout(60):
                client.offer_weights(Weights(tiny_model, "v1"))
                await client.confirm_weights()
                await play(client)

        asyncio.run(main())

    return run


@asynccontextmanager
async def connected(servers, **options):
    addresses = [Address(server.base_url) for server in servers]
    client = InferenceClient(ClientConfig(**options), addresses, model="tiny")
    try:
        await client.connect()
        yield client
    finally:
        await client.close()


def ask(client, prompt=1, seed=0):
    return client.complete([prompt], seed=seed, temperature=1.0, max_tokens=1)


async def group(client, prompt):
    with client.one_server():
        await asyncio.gather(*(ask(client, prompt, seed) for seed in range(3)))
        await ask(client, prompt, 3)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def labels(server):
    return [label for label, _ in server.sampled]


def test_each_group_goes_to_one_server_and_the_servers_share_the_groups(start, scenario):
    servers = start(), start(Sglang)
    scenario(lambda client: asyncio.gather(*(group(client, prompt) for prompt in range(6))), *servers)
    first, second = ({body["prompt"][0] for _, body in server.sampled} for server in servers)
    assert (len(first), len(second), first & second) == (3, 3, set())


def test_a_rate_limit_is_waited_out_whatever_the_number_of_retries(start, scenario):
    server, limits = start(), [(429, {"error": {"message": "Slow down."}})] * 2
    answer = server.complete

    async def play(client):
        server.complete = lambda body: limits.pop() if limits else answer(body)
        assert (await ask(client)).token_ids and not limits

    scenario(play, server, max_retries=0)


def test_a_server_that_restarts_after_its_weights_were_withdrawn_waits_for_the_next(
    start, scenario, tiny_model
):
    server = start()

    async def play(client):
        client.withdraw_weights()
        assert client.folders_in_use() == set()
        await ask(client)
        server.restart()
        server.calls.clear()
        waiting = asyncio.create_task(ask(client))
        await until(lambda: "/weight_info" in server.calls)
        await asyncio.sleep(0.1)
        assert "/collective_rpc" not in server.calls
        client.offer_weights(Weights(tiny_model, "v2"))
        await waiting

    scenario(play, server)
    assert labels(server) == ["v1", "v2"]


def test_weights_that_a_server_is_reading_stay_in_use_when_they_are_withdrawn(start, scenario, tmp_path):
    async def stall(route, body):
        await until(lambda: body.get("new_version") != "v2" or seen)

    seen, server = [], start(hook=stall)

    async def play(client):
        server.calls.clear()
        client.offer_weights(Weights(tmp_path, "v2"))
        await until(lambda: "/update_weight_version" in server.calls)
        client.withdraw_weights()
        seen.append(client.folders_in_use())
        await ask(client)
        seen.append(client.folders_in_use())

    scenario(play, server)
    assert seen == [{tmp_path}, set()]


def test_a_failed_servers_work_moves_and_it_returns_with_the_current_weights(start, scenario, tiny_model):
    failing, steady = start(), start()

    async def play(client):
        failing.is_down = True
        await asyncio.gather(group(client, 1), group(client, 2))
        assert (len(failing.sampled), len(steady.sampled)) == (0, 8)
        client.offer_weights(Weights(tiny_model, "v2"))
        failing.restart()
        failing.is_down = False
        await until(lambda: client.replicas[0].trouble is None)
        await asyncio.gather(group(client, 1), group(client, 2))

    scenario(play, failing, steady, max_retries=0)
    assert labels(failing) == ["v2"] * 4


def test_work_leaves_a_server_that_hangs_long_before_the_request_times_out(start, scenario, monkeypatch):
    monkeypatch.setattr(replica, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr("rl.orchestrator.clients.client._PROBE_SECONDS", 1.0)

    async def hang(route, body):
        if "/v1/completions" in hanging.calls:
            await asyncio.sleep(600)

    hanging, steady = start(hook=hang), start()
    scenario(ask, hanging, steady)
    assert ("/v1/completions" in hanging.calls, labels(steady)) == (True, ["v1"])


@pytest.mark.parametrize("kind", [Vllm, Sglang])
def test_an_answer_from_a_server_that_silently_restarted_is_thrown_away(start, scenario, kind):
    async def restart_once(route, body):
        if route == "/v1/completions" and not server.sampled:
            server.restart()

    async def play(client):
        await ask(client)
        server.restart()
        await ask(client)

    server = start(kind, hook=restart_once)
    scenario(play, server)
    assert labels(server) == ["default", "v1", "v1"]


def test_a_server_that_another_run_keeps_taking_is_an_error(start, scenario):
    async def take(route, body):
        if route == "/v1/completions":
            server.label = "theirs"

    server = start(hook=take)
    with pytest.raises(RunError, match="another run"):
        scenario(ask, server)


def test_a_completion_that_was_aborted_under_http_200_is_sampled_again(start, scenario):
    async def abort_once(route, body):
        server.aborts += route == "/v1/completions" and server.calls.count(route) == 1

    server = start(hook=abort_once)
    scenario(ask, server)
    assert (server.calls.count("/v1/completions"), labels(server)) == (2, ["v1"])


@pytest.mark.parametrize(
    ("kind", "update"), [(Vllm, "/collective_rpc"), (Sglang, "/update_weights_from_disk")]
)
def test_a_failed_reload_is_neither_repeated_nor_resumed(start, scenario, tmp_path, kind, update):
    async def play(client):
        client.offer_weights(Weights(tmp_path / "not shared", "v2"))
        for _ in range(2):
            with pytest.raises(RunError, match=r"did not take the weights.*--output-dir"):
                await ask(client)
            with pytest.raises(RunError):
                await client.confirm_weights()

    server = start(kind)
    scenario(play, server)
    assert (server.calls.count(update), server.is_paused, server.sampled) == (2, True, [])


@pytest.mark.parametrize(
    ("route", "answer"),
    [("/collective_rpc", (503, "")), ("/reset_prefix_cache", recorded("reset_prefix_cache", success=False))],
)
def test_a_server_whose_update_is_in_doubt_is_not_used_until_it_has_restarted(
    start, scenario, tiny_model, route, answer
):
    async def fail_the_second(called, body):
        return answer if called == route and doubted.calls.count(route) == 2 else None

    async def play(client):
        client.offer_weights(Weights(tiny_model, "v2"))
        await asyncio.gather(group(client, 1), group(client, 2))
        await until(lambda: isinstance(client.replicas[0].trouble, replica.ServerUnusable))
        assert (doubted.calls.count("/collective_rpc"), doubted.is_paused) == (2, True)
        doubted.restart()
        await until(lambda: client.replicas[0].trouble is None)
        await ask(client)

    doubted, steady = start(hook=fail_the_second), start()
    scenario(play, doubted, steady)
    assert (labels(doubted), labels(steady)) == (["v2"], ["v2"] * 8)


@pytest.mark.parametrize("kind", [Vllm, Sglang])
def test_weights_change_under_a_running_request_without_ending_it(start, scenario, tiny_model, kind):
    async def wait_for_v2(route, body):
        await until(lambda: route != "/v1/completions" or server.label == "v2")

    async def play(client):
        running = asyncio.ensure_future(ask(client))
        await until(lambda: "/v1/completions" in server.calls)
        client.offer_weights(Weights(tiny_model, "v2"))
        await running

    server = start(kind, hook=wait_for_v2)
    scenario(play, server)
    assert (server.calls.count("/v1/completions"), labels(server)) == (1, ["v2"])


def test_closing_in_mid_update_does_not_leave_the_server_paused(start, scenario, tiny_model):
    async def slow(route, body):
        await asyncio.sleep(0.2 if route == "/collective_rpc" else 0)

    async def play(client):
        client.offer_weights(Weights(tiny_model, "v2"))
        await until(lambda: server.is_paused)

    server = start(hook=slow)
    scenario(play, server)
    assert (server.is_paused, server.label) == (False, "v2")


def test_a_server_that_never_comes_up_is_left_out_unless_it_is_the_only_one(start, scenario, caplog):
    absent, steady = start(), start()
    absent.is_down = True
    scenario(ask, absent, steady, connect_timeout=1)
    assert "goes on without it" in caplog.text
    with pytest.raises(RunError, match="connect-timeout"):
        scenario(ask, absent, connect_timeout=0.1)


def test_a_server_that_hides_its_kind_can_be_named(start, scenario):
    async def as_proxy(route, body):
        if route == "/v1/models":
            return 200, {"data": [{"id": str(server.path), "owned_by": "gateway"}]}

    server = start(hook=as_proxy)
    with pytest.raises(UserError, match="server-type"):
        scenario(ask, server)
    scenario(ask, server, server_type="vllm")
    assert labels(server) == ["v1"]
