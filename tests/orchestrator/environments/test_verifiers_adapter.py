import signal

import pytest

from tests.support.episodes import ScriptedModel, chat_tokenizer, play, scripted, trained_text, whole_text
from tests.support.tasks import problems_of, task_of

pytest.importorskip("verifiers")

SOURCE = '''
import verifiers as vf
from datasets import Dataset

def correct(completion, answer):
    said = completion[-1]["content"]
    if said == "crash":
        raise KeyError("grader")
    while said == "spin":
        pass
    return float(said == answer)

def rank(completions) -> list[float]:
    return [float(len(completions))] * len(completions)

def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b

class Nagging(vf.MultiTurnEnv):
    async def env_response(self, messages, state, **kwargs):
        if messages[-1]["content"] == "outage":
            raise vf.InfraError("sandbox down")
        return [{"role": "user", "content": "sure?"}]

def load_environment(kind="single", questions=("2+2", "1+3")):
    rows = Dataset.from_list([{"question": question, "answer": "4"} for question in questions])
    common = {"dataset": rows, "rubric": vf.Rubric([rank if kind == "group" else correct], [0.5])}
    if kind == "tools":
        return vf.ToolEnv(tools=[add], **common)
    if kind == "multi":
        return Nagging(max_turns=2, eval_dataset=rows.select([0]), **common)
    if kind == "several":
        return vf.EnvGroup([vf.SingleTurnEnv(**common)])
    return vf.SingleTurnEnv(system_prompt="Be brief.", **common)
'''


@pytest.fixture
def load(tmp_path):
    (tmp_path / "theirs.py").write_text(SOURCE)

    def load(dataset_name=None, **env_args):
        args = {"env_id": str(tmp_path / "theirs.py"), "env_args": env_args, "dataset_name": dataset_name}
        return task_of({"id": "verifiers", "args": args})

    return load


def rollouts_of(task, model, **options):
    problem = problems_of(task.train)[0]
    return play(task.environment(problem), model, problem=problem, **options)


@pytest.mark.parametrize("kind", ["single", "several"])
def test_a_failing_or_spinning_reward_function_is_not_a_zero(load, kind):
    model = ScriptedModel(chat_tokenizer(), lambda prompt, seed: ["4", "5", "crash", "spin"][seed])
    rollouts = rollouts_of(load(kind=kind), model, count=4, timeout=2)
    assert [rollout.reward for rollout in rollouts] == [0.5, 0.0, None, None]
    assert [rollout.error.kind for rollout in rollouts[2:]] == ["reward_error", "timeout"]
    assert rollouts[0].scores["correct"] == 1.0


def test_their_turns_extend_one_trace_and_their_errors_are_failures(load):
    task, model = load(kind="multi"), scripted("3", "4")
    (rollout,) = rollouts_of(task, model)
    assert [trained_text(model, trace) for trace in rollout.traces] == ["3<|end|>4<|end|>"]
    assert (rollout.completion, rollout.reward) == ("3\n[user] sure?\n[assistant] 4", 0.5)
    assert rollouts_of(task, scripted("outage"))[0].error.kind == "environment_error"
    assert rollouts_of(task, model, seq_len=5)[0].error.kind == "prompt_too_long"
    assert rollouts_of(task, model, seq_len=30)[0].finish_reason == "length"
    assert len(task.held_out) == 1


def test_their_tools_are_called(load):
    model = scripted('<tool_call>{"name": "add", "arguments": {"a": 2, "b": 2}}</tool_call>', "4")
    (rollout,) = rollouts_of(load(kind="tools"), model)
    (trace,) = rollout.traces
    assert "<tool_response>4</tool_response>" in whole_text(model, trace)
    assert (rollout.reward, rollout.scores["add_calls"]) == (0.5, 1)


def test_their_group_rewards_see_the_whole_group(load):
    assert [rollout.reward for rollout in rollouts_of(load(kind="group"), scripted("4"), count=3)] == [
        1.5
    ] * 3


def test_ids_ignore_row_order_and_a_later_stage_adds_no_second_system_prompt(load, tmp_path):
    task = load()
    first, second = problems_of(task.train)
    assert [problem.id for problem in problems_of(load(questions=["1+3", "2+2"]).train)] == [
        second.id,
        first.id,
    ]
    assert task.held_out is None
    task.train.dataset.select([1]).save_to_disk(tmp_path / "kept")
    assert problems_of(load(str(tmp_path / "kept")).train) == [second]


def test_loading_leaves_the_signal_handlers_alone(load):
    before = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    load().close()
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == before
