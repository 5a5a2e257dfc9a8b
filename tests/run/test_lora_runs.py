"""LoRA through whole runs, and an adapter's folder in the commands that take a model."""

import shutil

import torch

from rl.model.files.source import is_adapter
from rl.model.loading import load_model
from rl.model.weights import named_weights
from tests.support.runs import assert_twins, rl

LORA = ["--trainer.lora.rank", 4, "--trainer.loss.kl-coef", 0.1, "--async-level", 0]


def weights_of(folder):
    return named_weights(load_model(folder, "cpu"))


def test_a_resumed_adapter_equals_its_twin_and_the_server_samples_from_it(run):
    flags = [*LORA, "--max-steps", 4, "--ckpt.interval", 2]
    twin = run("twin", *flags).succeeded()
    assert_twins(run.resume("resumed", twin, 2, *flags).folder, twin.folder, 4)
    assert is_adapter(twin.folder / "checkpoints/step_4/model") and is_adapter(twin.folder / "model")
    assert twin.metrics[0]["kl"] == 0 < twin.metrics[-1]["kl"]
    assert twin.metrics[-1]["mismatch_kl"] < 1e-3 * twin.metrics[-1]["kl"]


def test_an_adapter_is_exported_and_trained_further(run, tiny_model):
    first = run("first", *LORA, "--max-steps", 2, "--ckpt").succeeded().folder
    merged, alone, trained = run.root / "merged", run.root / "alone", weights_of(first / "model")
    assert any(not torch.equal(value, trained[name]) for name, value in weights_of(tiny_model).items())
    rl("ckpt", "export", first, merged).succeeded()
    rl("ckpt", "export", first, alone, "--keep-adapter").succeeded()
    assert (is_adapter(merged), is_adapter(alone)) == (False, True)
    for folder in (merged, alone):
        torch.testing.assert_close(weights_of(folder), trained, rtol=0, atol=0)

    further = run("further", *LORA, "--max-steps", 1, "--model-name", alone).succeeded()
    whole = run("whole", "--async-level", 0, "--max-steps", 1, "--ckpt", "--model-name", alone).succeeded()
    assert further.rollouts(1) == whole.rollouts(1)
    assert (is_adapter(further.folder / "model"), is_adapter(whole.folder / "model")) == (True, False)
    refused = rl("ckpt", "export", whole.folder, run.root / "none", "--keep-adapter")
    assert (refused.status, "not an adapter" in refused.output) == (2, True)


def test_a_resume_needs_the_base_and_finds_it_in_a_new_place(run, tiny_model):
    base = shutil.copytree(tiny_model, run.root / "base")
    flags = ["--trainer.lora.rank", 4, "--ckpt"]
    run("run", *flags, "--max-steps", 1, "--model-name", base).succeeded()
    moved = base.rename(run.root / "moved")
    flags += ["--max-steps", 2, "--ckpt.resume-step", 1]
    refused = run("run", *flags, "--model-name", base)
    assert (refused.status, "name its new place" in refused.output) == (2, True)
    assert "can do without it" not in refused.output
    assert run("run", *flags, "--model-name", moved).succeeded().saved_steps == [1, 2]
