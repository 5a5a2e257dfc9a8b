from typing import Literal

import pytest
from pydantic import Field

from rl.cli.settings.resolve import resolve_settings
from rl.core.config import Config
from rl.orchestrator.config import OrchestratorConfig
from rl.orchestrator.environments.config import QAArgs, QAConfig
from rl.orchestrator.rewards.config import BaseReward
from rl.run.config import RunConfig
from rl.run.trust.keys import demands
from rl.trainer.config import TrainerConfig

ARGS = "orchestrator.environment.args"


def demanded(config):
    return {each.key: each.value for each in demands(config)}


class Teacher(Config):
    name: str = "a/default"


class LaterTrainer(TrainerConfig):
    teacher: Teacher | None = None
    loss_file: str | None = None
    debug_port: int = 0
    allow_network: bool = False


class CodeReward(BaseReward):
    type: Literal["code"] = "code"


class LaterArgs(QAArgs):
    reward: list[CodeReward] = Field([])


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, {}),
        ({"teacher": {}}, {"trainer.teacher": {}}),
        ({"teacher": {"name": "b"}}, {"trainer.teacher": {}, "trainer.teacher.name": "b"}),
        ({"loss_file": "my.py:fn"}, {"trainer.loss_file": "my.py:fn"}),
        ({"debug_port": 22}, {"trainer.debug_port": 22}),
        ({"allow_network": True, "workers": 2}, {"trainer.allow_network": True}),
    ],
)
def test_a_key_that_is_added_later_is_a_demand_unless_it_is_left_at_its_default(keys, expected):
    assert demanded(RunConfig(model={"name": "m"}, trainer=LaterTrainer(**keys))) == expected


def test_a_choice_that_is_added_later_is_a_demand():
    environment = QAConfig(args=LaterArgs(dataset_name="d", reward=[{}]))
    orchestrator = OrchestratorConfig(environment=environment).model_copy(update={"advantage_type": "a.py:f"})
    assert demanded(RunConfig(model={"name": "m"}, orchestrator=orchestrator)) == {
        "orchestrator.advantage_type": "a.py:f",
        f"{ARGS}.dataset_name": "d",
        f"{ARGS}.reward.type": "code",
    }


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "--algorithm ppo --trainer.ppo.epochs 2 --trainer.lora --ckpt.keep 2 --eval --buffer.type replay",
            [],
        ),
        ("--trainer.loss.type sapo --trainer.optim.eps 1e-6 --orchestrator.length-penalty.limit 9", []),
        ("--algorithm dpo --trainer.dpo.beta 0.5", []),
        (
            "--trainer.loss.type my.py:fn --trainer.loss.args.cap 2",
            ["trainer.loss.type", "trainer.loss.args.cap"],
        ),
        (
            "--algorithm distill --trainer.teacher.base-url http://h/v1",
            ["trainer.teacher", "trainer.teacher.base_url"],
        ),
        ("--log.wandb", ["log.wandb"]),
        ("--output-dir elsewhere --ckpt.resume-from other", ["output_dir", "ckpt.resume_from"]),
        ("--orchestrator.client.api-key-var HOME", ["orchestrator.client.api_key_var"]),
        (f"--data d --{ARGS}.eval-split test[:5%]", [f"{ARGS}.dataset_name"]),
        (f"--data d --{ARGS}.dataset-subset ../x", [f"{ARGS}.dataset_name", f"{ARGS}.dataset_subset"]),
        # To the user's own code, a harmless key's name may mean anything.
        (
            f"--orchestrator.environment.id e.py --{ARGS}.unit x",
            ["orchestrator.environment.id", f"{ARGS}.unit"],
        ),
        ("--buffer.type b.py:B --buffer.share x", ["orchestrator.buffer.type", "orchestrator.buffer.share"]),
    ],
)
def test_todays_keys(flags, expected):
    assert list(demanded(resolve_settings(["--model-name", "m", *flags.split()]).config)) == expected
