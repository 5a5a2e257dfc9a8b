"""What a launch chooses where the user has set nothing, and what a resume keeps of it."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest

from rl.cli.settings.resolve import read_layers
from rl.cli.settings.resume import make_plan
from rl.run.memory.check import settle
from rl.run.memory.choose import settle_sizes
from rl.run.memory.machine import GIB, Machine
from rl.run.memory.shape import ModelShape
from tests.support.published import h100s, in_bfloat16
from tests.support.runs import assert_twins, read_rows

RELEASED = Path(__file__).parents[2] / "fixtures/format_1"


def set_bfloat16(monkeypatch, is_fast):
    """In this process alone, so a server that chose for itself would take float32 for the tiny model."""
    monkeypatch.setattr("rl.model.devices.cpu_has_bfloat16", lambda: is_fast)
    monkeypatch.setattr("rl.model.devices.NARROWEST_IN_BFLOAT16", 1)


def settled(*args):
    plan = make_plan(read_layers([str(arg) for arg in args]), trust_code=True)
    return settle(plan, ModelShape.read(Path(plan.config.model.name)), Machine.here())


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


def sizes(config):
    return (
        config.trainer.activation_checkpointing,
        config.trainer.micro_batch_tokens,
        config.inference.cache_gb,
    )


def test_sizes_shrink_with_the_memory_in_coarse_steps_and_never_replace_the_users(shape_of):
    def chosen(gib, *flags):
        machine = Machine(512 * GIB, (int(gib * GIB),))
        return sizes(settle_sizes(in_bfloat16(*flags), shape_of("Qwen3-1.7B"), machine))

    assert chosen(140) == (False, 8192, 8)
    assert chosen(79.1) == chosen(79.3) == (False, 4096, 8)
    assert chosen(56) == (True, 8192, 8)
    assert chosen(16) == (True, 2048, 0.25)  # A smaller pass would not hold less than the longest rollout.
    own = [
        "--no-trainer.activation-checkpointing",
        "--trainer.micro-batch-tokens",
        999,
        "--inference.cache-gb",
        3,
    ]
    assert chosen(16, *own) == chosen(140, *own) == (False, 999, 3)


def test_a_host_that_is_short_does_not_slow_the_gpu(shape_of):
    config, shape = in_bfloat16("--ckpt"), shape_of("Qwen3-1.7B")
    assert sizes(settle_sizes(config, shape, Machine(8 * GIB, h100s().gpus))) == sizes(
        settle_sizes(config, shape, h100s())
    )


def test_a_released_run_keeps_the_old_defaults_also_under_the_users_own_file(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))
    monkeypatch.setattr(Machine, "here", lambda: Machine(GIB // 2))
    Path("own.toml").write_text('algorithm = "ppo"\nmodel.name = "tiny"')
    assert sizes(settled("@own.toml", "--no-check-memory"))[1:] == (512, 0.25)
    for files in [], ["@own.toml"]:
        assert sizes(settled(*files, "--output-dir", "ppo", "--ckpt.resume-step", 2)) == (False, 2048, 2)


def test_a_resume_on_other_hardware_keeps_what_the_first_launch_chose(runner_for, monkeypatch):
    run, flags = runner_for(None), ["--max-steps", 3, "--ckpt.interval", 1, "--async-level", 0]
    set_bfloat16(monkeypatch, True)
    twin = run("twin", *flags).succeeded()
    chosen = twin.saved(1, "state/launch/state.json")["choices"]
    assert (chosen["trainer.dtype"], chosen["inference.dtype"]) == ("bfloat16", "bfloat16")
    assert tomllib.loads((twin.folder / "config.toml").read_text())["trainer"]["dtype"] == "auto"

    set_bfloat16(monkeypatch, False)
    monkeypatch.setattr(Machine, "here", lambda: Machine(GIB))
    resumed = run.resume("resumed", twin, 1, *flags)
    assert_twins(resumed.folder, twin.folder, 3)
    assert resumed.saved(3, "state/launch/state.json")["choices"] == chosen
    assert read_rows(resumed.folder / "history.jsonl")[-1]["changes"] == []
