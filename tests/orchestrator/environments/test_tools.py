import json
import threading
from pathlib import Path

import pytest

import rl
from rl.core.errors import UserError
from rl.orchestrator.environments.tools import Toolbox
from tests.support.episodes import play, scripted, trained_text, whole_text
from tests.support.models import CHAT_TEMPLATE

EXAMPLES = Path(__file__).parents[3] / "examples"


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def divide(a: int, b: "int" = 1) -> float:
    """Divide a by b."""
    if b == 0:
        raise ValueError("b cannot be 0")
    return a / b


async def remember(json: str, episode: "NotImported") -> str:  # noqa: F821
    episode.state.setdefault("notes", []).append(json)
    return f"{len(episode.state['notes'])} noted"


def broken():
    raise ConnectionError("the database is down")


class Desk(rl.Environment):
    tools = (divide, remember, broken)

    def score(self, episode):
        self.results = [message["content"] for message in episode.messages if message["role"] == "tool"]
        return 1.0


def test_a_function_is_described_by_its_hints_and_docstring():
    first, second, _ = (schema["function"] for schema in Toolbox(Desk.tools).schemas)
    assert first == {
        "name": "divide",
        "description": "Divide a by b.",
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "integer"}, "b": {"type": "integer", "default": 1}},
            "required": ["a"],
        },
    }
    assert list(second["parameters"]["properties"]) == ["json"]


@pytest.mark.parametrize(
    ("turn", "results"),
    [
        (call("divide", a=6, b=4), ["1.5"]),
        ('{"name": "divide", "parameters": {"a": 6}}', ["6.0"]),
        ('<tool_call>{"name": "divide", "arguments": "{\\"a\\": 2}"}', ["2.0"]),
        (call("remember", json="a") + call("remember", json="b"), ["1 noted", "2 noted"]),
        (call("divide", a=1, b=0), ["Error: b cannot be 0"]),
        (call("divide", b=2), ["Error: a: Field required."]),
        (call("remember", json="a", episode="x"), ["Error: episode: Extra inputs are not permitted."]),
        (call("__import__"), ["Error: there is no such tool. There are: divide, remember, broken."]),
        ('{"name": "Ada"}', []),
        (f"<think>{call('broken')}</think>No need.", []),
    ],
)
def test_calls_and_the_models_mistakes_get_an_answer(turn, results):
    desk = Desk()
    (rollout,) = play(desk, scripted(turn, "done"))
    assert (desk.results, rollout.reward) == (results, 1.0)


@pytest.mark.parametrize("body", ["divide(1 + 1)", "[]", "[" * 5000, '{"name": "\\ud800"}'], ids=range(4))
def test_a_call_that_is_not_json_is_answered_with_the_format(body):
    desk = Desk()
    play(desk, scripted(f"<tool_call>{body}</tool_call>", "done"), seq_len=9000)
    assert desk.results[0].startswith("Error: Write a call as")


def test_a_tool_that_breaks_fails_the_rollout_instead_of_lowering_its_reward():
    (rollout,) = play(Desk(), scripted(call("broken"), "done"))
    assert (rollout.reward, rollout.error.kind) == (None, "environment_error")


def test_a_spinning_tool_is_stopped():
    stopped = threading.Event()

    def spin():
        try:
            while True:
                pass
        finally:
            stopped.set()

    desk = Desk()
    desk.tools = [spin]
    assert play(desk, scripted(call("spin")), timeout=1)[0].error.kind == "timeout"
    assert stopped.wait(30)


@pytest.mark.parametrize("native", [False, True])
def test_the_model_sees_the_tools_and_their_results_but_trains_on_neither(native):
    listing = "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}" if native else ""
    model = scripted(call("divide", a=7, b=2), "done", template=listing + CHAT_TEMPLATE)
    (trace,) = play(Desk(), model)[0].traces
    assert trained_text(model, trace) == f"{call('divide', a=7, b=2)}<|end|>done<|end|>"
    expected = ["[divide]", "tool\n3.5<|end|>"] if native else ["Divide a by b.", "user\n<tool_response>3.5"]
    assert all(text in whole_text(model, trace) for text in expected)


def needs_a_lock(lock: threading.Event):
    pass


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ([lambda x: x], "function with a name"),
        ([divide, divide], "Two tools are named divide"),
        ([needs_a_lock], "needs_a_lock cannot be described"),
        (divide, "must be a list"),
    ],
)
def test_unusable_tools_are_refused_at_the_start(tools, message):
    with pytest.raises(UserError, match=message):
        Toolbox(tools)


def test_the_calculator_example_rewards_the_result_of_its_tool():
    environment = rl.load_environment(str(EXAMPLES / "calculator.py"), digits=2)
    problem = environment.problem("p", next(environment.dataset()))
    a, _, b, _, c = problem.prompt.removeprefix("What is ").removesuffix("?").split()
    turns = [call("calculate", a=int(a), operator="*", b=int(b)), f"It is {int(a) * int(b) - int(c)}."]
    (right,) = play(environment, scripted(*turns), problem=problem)
    (wrong,) = play(environment, scripted("It is 1."), problem=problem)
    assert f"[tool] {int(a) * int(b)}" in right.completion
    assert (right.reward, right.scores, wrong.reward) == (1.0, {"calls": 1}, 0.0)


def test_the_list_game_example_scores_every_turn():
    environment = rl.load_environment(str(EXAMPLES / "list_game.py"))
    (perfect,) = play(environment, scripted("cup", "cup hat", "cup hat key"), prompt="cup hat key")
    (forgetful,) = play(environment, scripted("cup", "hat", "key"), prompt="cup hat key")
    assert perfect.reward == 1.0
    assert forgetful.scores["first_turn"] == 1.0 > forgetful.reward > forgetful.scores["last_turn"]
