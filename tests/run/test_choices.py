"""What a launch chooses where the user has set nothing, and what a resume keeps of it."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest

from rl.cli.settings.resolve import read_layers
from rl.cli.settings.resume import make_plan
from rl.model.source import resolve_model
from rl.run.memory.choose import settle
from tests.support.runs import assert_twins, read_rows

RELEASED = Path(__file__).parents[1] / "fixtures/format_1"


def set_bfloat16(monkeypatch, is_fast):
    """In this process alone, so a server that chose for itself would take float32 for the tiny model."""
    monkeypatch.setattr("rl.model.devices.cpu_has_bfloat16", lambda: is_fast)
    monkeypatch.setattr("rl.model.devices.NARROWEST_IN_BFLOAT16", 1)


def settled(*args):
    plan = make_plan(read_layers([str(arg) for arg in args]), trust_code=True)
    return settle(plan, resolve_model(plan.config.model))


def precisions(*args):
    config = settled(*args)
    return config.trainer.dtype, config.inference.dtype


@pytest.mark.parametrize(
    ("is_fast", "flags", "expected"),
    [
        (True, [], ("bfloat16", "bfloat16")),
        (False, [], ("float32", "float32")),
        (True, ["--trainer.dtype", "float32"], ("float32", "float32")),
        (True, ["--trainer.dtype", "float32", "--inference.dtype", "bfloat16"], ("float32", "bfloat16")),
        (True, ["--inference.dtype", "float32"], ("bfloat16", "float32")),
        (False, ["--trainer.dtype", "bfloat16"], ("bfloat16", "float32")),
    ],
)
def test_a_new_run_takes_its_precision_from_the_hardware(tiny_model, monkeypatch, is_fast, flags, expected):
    set_bfloat16(monkeypatch, is_fast)
    assert precisions("--model-name", tiny_model, *flags) == expected


def test_auto_in_a_released_checkpoint_means_float32(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))
    set_bfloat16(monkeypatch, True)
    resume = ["--output-dir", "ppo", "--ckpt.resume-step", 2]
    assert precisions(*resume) == ("float32", "float32")
    assert precisions(*resume, "--trainer.dtype", "bfloat16") == ("bfloat16", "float32")

    # A build of torch for GPUs does not show that there was one.
    record = Path("ppo/checkpoints/step_2/state/launch/state.json")
    assert "+cpu" in json.loads(record.read_text())["machine"]["torch"]
    monkeypatch.setattr("rl.run.resume.plan.Resume.choices", {"inference.dtype": "float32"})
    assert precisions(*resume) == ("float32", "float32")


def test_a_resume_on_other_hardware_keeps_what_the_first_launch_chose(runner_for, monkeypatch):
    run, flags = runner_for(None), ["--max-steps", 3, "--ckpt.interval", 1, "--async-level", 0]
    set_bfloat16(monkeypatch, True)
    twin = run("twin", *flags).succeeded()
    chosen = twin.saved(1, "state/launch/state.json")["choices"]
    assert (chosen["trainer.dtype"], chosen["inference.dtype"]) == ("bfloat16", "bfloat16")
    assert tomllib.loads((twin.folder / "config.toml").read_text())["trainer"]["dtype"] == "auto"

    set_bfloat16(monkeypatch, False)
    resumed = run.resume("resumed", twin, 1, *flags)
    assert_twins(resumed.folder, twin.folder, 3)
    assert resumed.saved(3, "state/launch/state.json")["choices"] == chosen
    assert read_rows(resumed.folder / "history.jsonl")[-1]["changes"] == []
