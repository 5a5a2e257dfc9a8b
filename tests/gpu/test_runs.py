"""Whole runs on a GPU, as real processes with the embedded server beside them."""

import json
import os

import pytest
import torch

from tests.support.models import build_wide_model
from tests.support.runs import LETTERS, Result, Runner, assert_twins, callbacks, launched, wait_for

pytestmark = pytest.mark.gpu

FLOAT32 = ["--trainer.dtype", "float32"]
VARIANTS = {
    "bfloat16, level 0": ["--async-level", 0],
    "bfloat16, level 1": ["--trainer.loss.kl-coef", 0.1],
    "float32, level 0": [*FLOAT32, "--async-level", 0],
    "float32, level 1": FLOAT32,
    "lora": ["--trainer.lora.rank", 8, "--trainer.activation-checkpointing"],
    "ppo": ["--algorithm", "ppo", "--trainer.ppo", '{"epochs": 2, "minibatches": 2}'],
    "sft": ["--algorithm", "sft"],
}


@pytest.fixture
def wide(wide_model, tmp_path):
    """Prompts so long that attention takes several blocks, whose gradients a GPU would add in any order."""
    config = tmp_path / "wide.toml"
    config.write_text(
        f"model.name = '{wide_model}'\ntrainer.optim.lr = 1e-4\n"
        "[orchestrator]\nbatch_size = 16\nseq_len = 2048\n"
        f"environment = {{ id = '{LETTERS}', args.padding = '{' and so on' * 60}' }}"
    )
    return Runner(config, tmp_path)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_killed_run_resumes_as_its_twin(wide, variant):
    flags = [*VARIANTS[variant], "--max-steps", 5, "--ckpt.interval", 2, "--ckpt.resume-step", "auto"]
    if variant != "sft":
        flags += ["--orchestrator.rollouts-per-example", 4, "--orchestrator.sampling.max-tokens", 8]
    logs, folder = [wide.root / f"{number}.log" for number in range(3)], wide.root / "run"

    def launch(name, log, **pause):
        return launched(wide.args(name, *flags, *callbacks(("PauseAt", pause))), log)

    with launch("twin", logs[0]) as twin:
        with launch("run", logs[1], steps=[3]) as killed:
            waiting = [folder / "paused", folder / "checkpoints/step_2"]
            wait_for(lambda: killed.poll() is not None or all(path.exists() for path in waiting))
            assert killed.poll() is None, logs[1].read_text()
            killed.kill()
        with launch("run", logs[2]) as resumed:
            assert resumed.wait(120) == 0, logs[2].read_text()
        assert twin.wait(120) == 0, logs[0].read_text()
    assert "Resuming from step 2" in logs[2].read_text()
    assert "bit for bit" not in logs[0].read_text()
    assert Result(0, "", folder).saved(5, "manifest.json")["exact"]
    assert_twins(folder, wide.root / "twin", 5)


@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda")], ids=" to ".join)
def test_a_checkpoint_goes_on_on_the_other_device(run, devices):
    flags = [*FLOAT32, "--ckpt", "--trainer.device"]
    twin = run("twin", *flags, devices[0], "--max-steps", 4).succeeded()
    run("run", *flags, devices[0], "--max-steps", 2).succeeded()
    moved = run("run", *flags, devices[1], "--max-steps", 4, "--ckpt.resume-step", 2).succeeded()
    # Step 4's gradient shows step 3's update, and so the optimizer's state.
    norms = [[row["grad_norm"] for row in each.metrics] for each in (moved, twin)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4) and all(norms[0])


def test_a_resume_on_a_host_without_the_gpu_says_so(runner_for):
    run = runner_for(None)
    run("run", "--max-steps", 1, "--ckpt").succeeded()
    args, log = run.args("run", "--max-steps", 2, "--ckpt.resume-step", 1), run.root / "log"
    with launched(args, log, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}) as process:
        assert process.wait(120) == 0, log.read_text()
    assert f"GPU: {torch.cuda.get_device_name()} -> none, so the bits may differ" in log.read_text()


@pytest.fixture
def spare_memory():
    """Leaves this process so many MiB more than it holds."""

    def limit(mebibytes):
        torch.cuda.empty_cache()
        allowed = torch.cuda.memory_reserved() + mebibytes * 2**20
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])

    yield limit
    torch.cuda.set_per_process_memory_fraction(1.0)


def assert_one_message(result, advice):
    assert result.status != 0
    assert result.output.count("out of memory") == 1 and "Traceback" not in result.output, result.output
    assert advice in result.output


def test_a_model_too_large_for_the_gpu_is_one_message(wide, spare_memory):
    model = build_wide_model(wide.root / "large", vocab_size=200_000)
    spare_memory(100)
    result = wide("run", "--algorithm", "sft", "--max-steps", 1, "--model-name", model)
    assert_one_message(result, "--trainer.lora")


def test_a_pass_too_large_for_the_gpu_is_one_message(wide, spare_memory):
    flags = ["--orchestrator.environment.args", json.dumps({"problems": 400, "padding": "x" * 1900})]
    flags += ["--orchestrator.batch-size", 400, "--trainer.micro-batch-tokens", 10**6]
    spare_memory(1000)
    result = wide("run", "--algorithm", "sft", "--max-steps", 1, *flags)
    assert_one_message(result, "--trainer.micro-batch-tokens")


def test_a_cache_too_large_for_the_gpu_is_one_message(wide):
    flags = ["--inference.cache-gb", 1000, "--inference.max-sequences", 10**6]
    result = wide("run", "--max-steps", 1, *flags)
    assert_one_message(result, "cache_gb")
    assert "Restart" not in result.output
