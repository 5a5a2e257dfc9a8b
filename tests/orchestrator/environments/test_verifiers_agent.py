"""verifiers 0.4, from the virtual environment that scripts/test makes for it."""

import asyncio
import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from rl import RolloutRequest
from rl.core.errors import RunError, UserError
from rl.core.records import Origin
from rl.orchestrator.environments import verifiers_agent
from rl.orchestrator.environments.config import VerifiersArgs
from rl.orchestrator.environments.task import EnvironmentSet
from rl.orchestrator.environments.verifiers_agent import VerifiersAgent
from rl.orchestrator.rollouts.sampler import RolloutSampler
from tests.support.episodes import ScriptedModel, chat_tokenizer
from tests.support.runs import PLUGINS, assert_twins, wait_for

VENV = Path(sys.executable).parents[1] / "verifiers-0.4"
TASKS = {"env_id": str(PLUGINS / "letter_tasks.py"), "venv": str(VENV)}


def test_a_task_set_trains_and_resumes_as_its_twin(run):
    flags = ["--orchestrator.environment.id", "verifiers", "--max-steps", 2, "--ckpt.interval", 1]
    flags += ["--orchestrator.environment.args", json.dumps(TASKS), "--orchestrator.seq-len", 256]
    twin = run("twin", *flags).succeeded()
    assert_twins(run.resume("resumed", twin, 1, *flags).folder, twin.folder, 2)
    for row in twin.rollouts(2):
        assert row["scores"]["turns"] == 2 and row["reward"] == 2 * row["scores"]["letters"]


def sleepers():
    return [each for each in psutil.Process().children(recursive=True) if each.name() == "sleep"]


def test_what_goes_wrong_in_an_episode_is_no_reward():
    faults = ["endless", "grader", "hang", "slow grader", "slow harness", "", "crash"]
    args = VerifiersArgs(**TASKS, env_args={"taskset": {"faults": faults}, "agent": {"max_turns": 3}})
    model = ScriptedModel(chat_tokenizer(), lambda prompt, seed: "abcd")
    with closing(VerifiersAgent(args)) as environment:
        problems = dict(zip(faults, map(environment.problem, faults, environment.dataset()), strict=True))
        worker = psutil.Process(environment._worker._child.process.pid)

        def play(fault, timeout=60, count=1):
            sampler = RolloutSampler(
                EnvironmentSet({None: environment}), model, model.tokenizer, seq_len=999, timeout=timeout
            )
            requests = [RolloutRequest(problems[fault], seed) for seed in range(count)]
            return asyncio.run(sampler.sample_group(requests, Origin()))[0]

        endless = play("endless")
        assert (endless.reward, endless.scores["turns"], endless.finish_reason) == (1, 3, "length")
        assert len(endless.traces) == 1
        descriptors = worker.num_fds()
        broken, hung = play("grader"), play("hang", timeout=1)
        assert broken.reward is None and "the grader broke" in broken.error.message
        assert hung.reward is None and "more than 1 s" in hung.error.message
        for late in map(play, ["slow grader", "slow harness"]):
            assert (late.reward, late.error and late.error.kind) == (None, "timeout")
        wait_for(lambda: not sleepers(), 20)
        assert play("", count=4).reward == 1
        wait_for(lambda: worker.num_fds() <= descriptors, 20)
        with pytest.raises(RunError, match="exited with status 3"):
            play("crash")


REFUSED = {
    "bash harness runs the model's commands": {"agent": {"harness": {"id": "bash"}}},
    "env_args.agent.runtime is the hosted runtime modal": {"agent": {"runtime": {"type": "modal"}}},
    "judges.0 would call verifiers' hosted models": {"taskset": {"task": {"judges": [{"id": "reference"}]}}},
    "env_args.retries would put two attempts": {"retries": {"max_retries": 1}},
    "One agent must be left for the model in training, not 2": {"id": "user-sim"},
    "taskset.colour: Extra inputs": {"taskset": {"colour": "red"}},
}
# In one process, since each takes seconds to import verifiers.
TRY_EACH = """
import json, runpy, sys
worker = runpy.run_path(sys.argv[1])
for env_args in json.loads(sys.argv[2]):
    try:
        worker["load"]("letter_tasks", env_args)
    except Exception as error:
        print(worker["_describe"](error))
"""


def test_settings_that_would_leave_this_machine_or_train_the_wrong_thing_are_refused():
    worker = Path(verifiers_agent.__file__).with_name("verifiers_worker.py")
    command = [VENV / "bin/python", "-c", TRY_EACH, worker, json.dumps(list(REFUSED.values()))]
    said = subprocess.check_output(command, cwd=PLUGINS, text=True, timeout=200).splitlines()
    assert len(said) == len(REFUSED)
    for line, expected in zip(said, REFUSED, strict=True):
        assert expected in line


def test_a_folder_without_verifiers_is_refused(tmp_path):
    args = VerifiersArgs(env_id="any", venv=str(tmp_path))
    with pytest.raises(UserError, match="is not a virtual environment"):
        VerifiersAgent(args)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True, timeout=60)
    with pytest.raises(UserError, match=r"No module named .* Install 'verifiers>=0.4"):
        VerifiersAgent(args)


def test_headers_are_refused_since_they_would_be_saved():
    with pytest.raises(ValueError, match="headers_from_env"):
        VerifiersArgs(**TASKS, env_args={"user": {"client": {"headers": {"x-key": "secret"}}}})
