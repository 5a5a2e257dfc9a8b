"""Limits, failures, and what a rollout leaves behind."""

import asyncio
import gc
import json
import socket
import sys
import threading
import time
from contextlib import suppress

import openai
import psutil
import pytest

from rl.core.errors import RunError, UserError
from rl.orchestrator.clients.connection import RequestFailed
from tests.support.agents import environment_of, play
from tests.support.episodes import ScriptedModel, chat_tokenizer
from tests.support.plugins.agents_under_test import five_turns, say
from tests.support.runs import is_gone, wait_for


def saying(text="four"):
    return ScriptedModel(chat_tokenizer(), lambda prompt, seed: text)


@pytest.fixture(autouse=True, scope="module")
def _warm():
    """openai imports much at its first call, which must not count against a test's short timeout."""
    play(five_turns, saying())


async def stubborn(client):
    while True:
        with suppress(openai.BadRequestError):
            await say(client, "hi")


async def backs_off(client):
    while True:
        try:
            await say(client, "hi")
        except openai.BadRequestError:
            await asyncio.sleep(60)


@pytest.mark.parametrize(
    ("agent", "limit", "tokens"),
    [
        (five_turns, {"max_calls": 2}, 10),
        (five_turns, {"max_sampled_tokens": 12}, 12),
        (five_turns, {"seq_len": 70}, 10),
        (stubborn, {"max_calls": 3}, 15),
        (backs_off, {"max_calls": 1, "timeout": 2}, 5),
    ],
)
def test_a_rollout_at_a_limit_is_graded_as_it_stands(agent, limit, tokens):
    (rollout,) = play(agent, saying(), error_reward=-1, races=(races := []), **limit)
    assert (rollout.reward, rollout.finish_reason, rollout.sampled_tokens) == (1.0, "length", tokens)
    assert "four".startswith(rollout.completion) and rollout.completion and not races


@pytest.mark.parametrize("length", [100, 20_000_000])
def test_an_agent_may_shorten_a_history_that_is_too_long(length):
    async def agent(client):
        with pytest.raises(openai.BadRequestError) as refusal:
            await say(client, "x" * length)
        assert refusal.value.code == "context_length_exceeded"
        return await say(client, "x")

    (rollout,) = play(agent, saying(), seq_len=50)
    assert (rollout.reward, rollout.finish_reason) == (1.0, "stop")


def test_timing_that_decides_a_result_is_reported():
    async def in_pairs(prompt, seed):
        arrived.append(prompt)
        while "slow" in prompt and sum("slow" in each for each in arrived) < 2:
            await asyncio.sleep(0.01)
        return "a"

    async def crowding(client):
        await asyncio.gather(*(say(client, f"slow {number}") for number in range(3)), return_exceptions=True)

    async def impatient(client):
        await say(client, "quick")
        call = asyncio.create_task(say(client, "slow"))
        while len(arrived) < 2:
            await asyncio.sleep(0.01)
        call.cancel()

    for agent, max_calls, traces, expected in [
        (crowding, 3, 3, []),
        (crowding, 2, 2, ["an agent with parallel calls met a limit or raised"]),
        (impatient, 3, 1, ["an agent did not wait for one of its calls"]),
    ]:
        arrived, races = [], []
        (rollout,) = play(agent, ScriptedModel(chat_tokenizer(), in_pairs), races=races, max_calls=max_calls)
        assert (len(rollout.traces), races) == (traces, expected)


async def silent(client):
    return "42"


async def raises_early(client):
    raise ValueError("early")


async def raises_late(client):
    await say(client, "hi")
    raise ValueError(f"late, at {client.base_url} with {client.api_key}")


async def hangs(client):
    await say(client, "hi")
    await asyncio.sleep(1000)


def spins(client):
    while True:
        time.sleep(0.01)


async def forces_a_call(client):
    await say(client, "hi")
    await say(client, "hi", tool_choice="required")


async def returns_a_number(client):
    await say(client, "hi")
    return 42


@pytest.mark.parametrize(
    ("agent", "kind", "words"),
    [
        (silent, "agent_error", "never called the model"),
        (raises_early, "agent_error", "ValueError: early"),
        (hangs, "timeout", "more than 1 s"),
        (spins, "timeout", "more than 1 s"),
        (forces_a_call, "agent_error", "a call cannot be forced"),
        (returns_a_number, "agent_error", "text or None, not 42"),
    ],
)
def test_a_fault_of_the_agents_own_is_never_a_reward(agent, kind, words):
    (rollout,) = play(agent, saying(), timeout=1 if kind == "timeout" else 60, error_reward=0)
    assert (rollout.reward, rollout.error.kind) == (None, kind)
    assert words in rollout.error.message


def test_error_reward_is_for_an_agent_that_raises_after_a_call():
    (failed,) = play(raises_late, saying())
    assert failed.reward is None and "late, at URL/ with KEY" in failed.error.message
    (rollout,) = play(raises_late, saying(), error_reward=-0.5)
    assert (rollout.reward, rollout.scores, rollout.sampled_tokens) == (-0.5, {"agent_raised": 1.0}, 5)


@pytest.mark.parametrize(("own", "of_run", "reward"), [(None, 2, 1.0), (2, 2, 1.0), (2, 9, None)])
def test_only_the_runs_own_limit_excuses_raising_after_a_cut_off_reply(own, of_run, reward):
    async def agent(client):
        await say(client, "hi", max_tokens=own)
        raise KeyError("a bug")

    assert play(agent, saying(), max_tokens=of_run)[0].reward == reward


def test_an_agent_that_gives_up_on_a_slow_server_gets_no_error_reward():
    async def script(prompt, seed):
        if "slow" in prompt:
            arrived.set()
            await asyncio.sleep(60)
        return "a"

    async def agent(client):
        await say(client, "hi")
        call = asyncio.create_task(say(client, "slow"))
        await asyncio.to_thread(arrived.wait, 60)
        await asyncio.wait_for(call, 0.01)

    arrived = threading.Event()
    (rollout,) = play(agent, ScriptedModel(chat_tokenizer(), script), error_reward=-1)
    assert (rollout.reward, rollout.error and rollout.error.kind) == (None, "timeout")


def test_a_refusal_that_the_agent_swallows_is_told(caplog):
    async def agent(client):
        await say(client, "hi")
        with suppress(openai.BadRequestError):
            await say(client, "hi", tool_choice="required")

    play(agent, saying(), count=2)
    assert caplog.text.count("a call cannot be forced") == 1


def test_waiting_for_the_model_is_not_the_agents_time():
    async def slow(prompt, seed):
        await asyncio.sleep(2.5)
        return "a"

    async def agent(client):
        await say(client, "hi")

    assert play(agent, ScriptedModel(chat_tokenizer(), slow), timeout=2)[0].reward == 1.0


def test_a_failure_of_the_server_is_not_hidden_by_the_agent():
    async def agent(client):
        with suppress(Exception):
            await say(client, "hi")
        return "42"

    def failing(error):
        def script(prompt, seed):
            raise error

        return ScriptedModel(chat_tokenizer(), script)

    assert play(agent, failing(RequestFailed("gone")), error_reward=0)[0].error.kind == "request_failed"
    with pytest.raises(RunError, match="for good"):
        play(agent, failing(RunError("for good")))
    assert play(five_turns, saying(), seq_len=5)[0].error.kind == "prompt_too_long"


def test_an_async_agent_that_spins_fails_alone(monkeypatch):
    async def agent(client):
        started.append(None)
        while len(started) == 1:
            time.sleep(0.01)
        return await say(client, "hi")

    started = []
    monkeypatch.setattr("rl.orchestrator.agents.function._END_SECONDS", 0.2)
    stuck, later = play(agent, saying(), count=2, max_concurrent=1, timeout=1)
    assert (stuck.error.kind, later.reward) == ("timeout", 1.0)


def test_an_async_agent_may_block_on_a_plain_client():
    async def agent(base_url, api_key):
        with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
            return client.responses.create(model="any", input="hi").output_text

    assert play(agent, saying())[0].completion == "four"


def test_a_url_takes_its_own_key_and_ends_with_its_rollout():
    given = []

    async def agent(client, base_url, api_key):
        if given:
            for url, key in (given[0], (base_url, given[0][1])):
                with pytest.raises(openai.AuthenticationError):
                    await say(client.with_options(base_url=url, api_key=key), "hi")
        given.append((base_url, api_key))
        await say(client, "hi")

    assert [rollout.reward for rollout in play(agent, saying(), count=2, max_concurrent=1)] == [1.0, 1.0]
    assert all(url.startswith("http://127.0.0.1:") for url, _ in given)


@pytest.mark.parametrize(
    ("agent", "words"),
    [
        (lambda promt, client: "", "cannot be given 'promt'. Did you mean prompt?"),
        (lambda prompt: "", "no way to reach the model"),
        (dict, "is not a function"),
        (lambda prompt, client: "", "system_prompt would have no effect"),
        (["no-such-program"], "not a program on PATH"),
    ],
)
def test_an_agent_that_cannot_work_is_refused_at_the_start(agent, words):
    with pytest.raises(UserError, match=words):
        environment_of(agent, system_prompt="Be brief.")


def test_256_agents_in_flight_leave_nothing_behind():
    def holdings():
        gc.collect()
        return threading.active_count(), psutil.Process().num_fds(), psutil.Process().children()

    async def all_at_once(prompt, seed):
        waiting.append(seed)
        if len(waiting) == 256:
            crowd.set()
        await crowd.wait()
        return "a"

    async def agent(client):
        return await say(client, "hi")

    play(agent, saying())
    time.sleep(0.1)
    (threads, files, children), waiting, crowd = holdings(), [], asyncio.Event()
    rollouts = play(agent, ScriptedModel(chat_tokenizer(), all_at_once), count=256)
    assert [rollout.reward for rollout in rollouts] == [1.0] * 256
    wait_for(lambda: (now := holdings())[0] <= threads and now[1] <= files and now[2] == children, 10)


PROGRAM = """
import json, os, subprocess, sys, time, urllib.request
problem = json.load(sys.stdin)
stray = subprocess.Popen(["sleep", "300"], start_new_session=True)
with open(sys.argv[1], "a") as notes:
    print(json.dumps([os.getpid(), stray.pid, time.time()]), file=notes)
request = urllib.request.Request(
    os.environ["OPENAI_BASE_URL"] + "/chat/completions",
    json.dumps({"messages": problem["messages"]}).encode(),
    {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]},
)
reply = json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
exec(sys.argv[2])
"""


def run_program(tmp_path, ending, **options):
    notes = tmp_path / "notes"
    rollouts = play([sys.executable, "-S", "-c", PROGRAM, str(notes), ending], saying(), **options)
    started = [json.loads(line) for line in notes.read_text().splitlines()]
    for pid in (pid for *pids, _ in started for pid in pids):
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            wait_for(lambda process=process: is_gone(process), 10)
    return rollouts, [moment for *_, moment in started]


def test_commands_take_turns_and_their_processes_end_with_them(tmp_path):
    ending = "time.sleep(0.3); print(json.dumps([reply, problem]))"
    rollouts, starts = run_program(tmp_path, ending, count=2, max_concurrent=1)
    problem = {"prompt": "hi", "messages": [{"role": "user", "content": "hi"}], "info": {"level": 2}}
    assert [json.loads(rollout.completion) for rollout in rollouts] == [["four", problem]] * 2
    assert starts[1] - starts[0] > 0.3


@pytest.mark.parametrize(
    ("ending", "reward", "words"),
    [
        ("pass", 1.0, "four"),
        ("sys.exit('no such tool')", -1, "four"),
        ("os.kill(os.getpid(), 9)", None, "killed by signal 9"),
        ("print('x' * 2**21)", None, "printed over"),
        ("time.sleep(300)", None, "more than 3 s"),
    ],
)
def test_how_a_command_ends_decides_its_reward(tmp_path, ending, reward, words):
    (rollout,), _ = run_program(tmp_path, ending, error_reward=-1, timeout=3 if "sleep" in ending else 60)
    assert rollout.reward == reward
    assert words in (rollout.error.message if rollout.error else rollout.completion)


def test_a_function_with_a_client_of_its_own_is_not_sent_to_the_proxy(monkeypatch):
    async def agent(base_url, api_key):
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key, max_retries=0) as client:
            await say(client, "hi")

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in ("HTTP_PROXY", "http_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{closed.getsockname()[1]}")
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.setenv(name, "example.org")
        assert play(agent, saying())[0].reward == 1
